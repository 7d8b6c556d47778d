"""The interface of a basis."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .identity import ContentKeyed

# Maps the gradient of the terms, which it may overwrite, to the gradients of x and of each
# parameter. A parameter's gradient may be larger than the parameter along its broadcast dimensions.
Pullback = Callable[[Tensor], Sequence[Tensor | None]]
_FORMULA_VARIANTS = ("evaluate_terms", "linearize", "record_terms", "trace_terms")


class KernelTerms(NamedTuple):
    """A basis as `@triton.jit` functions of one term.

    Args:
        value: `(x, c)` -> the term. `c` is a tuple of constants that broadcast against `x`.
        derivatives: `(x, c)` -> a tuple of the term's derivatives with respect to `x`, then to each
            parameter up to the last learned one.
        prepare: `(parameters, m, i)` -> `c` for term `m` and feature `i`. By default `c` holds
            element `[m, i]` of each parameter.
        constants: the length of the tuple that `prepare` returns.

    Example:
        >>> class FusedLorentz(Lorentz):
        ...     def kernel_terms(self):
        ...         return kk.KernelTerms(value, derivatives)
    """

    value: Any
    derivatives: Any
    prepare: Any = None
    constants: int = 0


@dataclass(frozen=True)
class Basis(ContentKeyed):
    """The configuration and formula of a family of terms. The layer owns the parameter tensors.

    A subclass defines `terms` and `formula`; every other member has a default. Methods take the
    parameters in the order of `initial_parameters`.

    Args:
        fixed: names of learned parameters to store as buffers instead.
        shared: names of parameters that have one value for all features.

    Shape:
        - x: (in, rows)
        - each parameter, in `formula`: (its rows, in or 1, 1), which broadcasts against x
        - terms: (terms, in, rows)

    Attributes:
        terms: the number of terms.
        learned: names of the parameters that are trained.

    Example:
        >>> class Powers(kk.Basis):
        ...     terms = 2
        ...     def formula(self, x):
        ...         return torch.stack([x, x * x])
        >>> kk.KANLinear(20, 30, Powers())(torch.randn(128, 20)).shape
        torch.Size([128, 30])
    """

    fixed: tuple[str, ...] = field(default=(), kw_only=True, repr=False)
    shared: tuple[str, ...] = field(default=(), kw_only=True, repr=False)
    learned: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _FORMULA_VARIANTS:
            # A variant from before the last override of `formula` would compute another function.
            owner = next(base for base in cls.__mro__ if {name, "formula"} & set(vars(base)))
            if name not in vars(owner):
                setattr(cls, name, vars(Basis)[name])

    @property
    @abstractmethod
    def terms(self) -> int: ...

    @abstractmethod
    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        """All terms, (terms, in, rows), in differentiable operators."""

    def initial_parameters(self, in_features: int) -> dict[str, Tensor]:
        """Tensors of shape (rows, in or 1). A learned one has `terms` rows, or 1 for all terms."""
        return {}

    def initial_scales(self) -> Tensor:
        """The relative magnitude of each term's initial weights, (terms,)."""
        return torch.ones(self.terms)

    def usual_range(self, *parameters: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The interval on which each feature's curves are plotted and scored without a sample."""
        return -math.pi, math.pi

    def kernel_terms(self) -> KernelTerms | None:
        """The Triton functions of a user's basis. It is called only where Triton is installed."""
        return None

    def with_terms(self, terms: int) -> Basis:
        """A copy of this basis with another number of terms."""
        raise ValueError(f"{self} cannot change to {terms} terms: it does not define with_terms")

    def select(self, keep: Tensor, *parameters: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """The boolean mask `keep`, extended to a valid set of terms, and their parameters."""
        return keep, [tensor[keep] if len(tensor) == len(keep) else tensor for tensor in parameters]

    def check_parameters(self, *parameters: Tensor) -> None:
        """Raises a ValueError if the values of `parameters` are invalid."""

    def evaluate_terms(self, x: Tensor, *parameters: Tensor) -> Tensor:
        """`formula` on real tensors without autograd, so it may use in-place operators."""
        return self.formula(x, *parameters)

    def record_terms(self, x: Tensor, *parameters: Tensor) -> Tensor:
        """`formula` on real tensors in reverse-mode autograd, which permits custom Functions."""
        return self.formula(x, *parameters)

    def trace_terms(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        """`formula` for torch.compile, which fuses operators and takes one derivative.

        Features are innermost: x is (rows, 1, in), each parameter is (its rows, in or 1), and the
        results are consecutive groups of terms, each (rows, its terms, in).
        """
        columns = [tensor.unsqueeze(2) for tensor in parameters]
        return [self.formula(x.squeeze(1).T, *columns).permute(2, 0, 1)]

    def linearize(
        self, required: Sequence[bool], x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Pullback]:
        """The terms and their pullback. `required` has a flag for x and for each parameter."""
        # Inside an operator autograd's dispatch keys are excluded, which enable_grad does not undo.
        with torch.inference_mode(False):
            pairs = zip((x, *parameters), required, strict=True)
            inputs = [tensor.detach().requires_grad_(flag) for tensor, flag in pairs]
            terms = self.formula(*inputs)

        def pullback(grad_terms: Tensor) -> list[Tensor | None]:
            leaves = [tensor for tensor in inputs if tensor.requires_grad]
            if terms.requires_grad:
                with torch.inference_mode(False):
                    results = torch.autograd.grad(terms, leaves, grad_terms, materialize_grads=True)
            else:  # a piecewise constant formula records no graph
                results = tuple(map(torch.zeros_like, leaves))
            gradients = iter(results)
            grad_x, *others = (next(gradients) if flag else None for flag in required)
            # Autograd can return one tensor for two parameters, or an expanded tensor.
            return [grad_x, *(None if grad is None else grad.clone() for grad in others)]

        return terms.detach(), pullback
