"""The base class of the layers: their tensors, stored state, and grid and pruning methods."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..bases import Basis, BSpline, as_basis
from ..bases.activations import ACTIVATIONS
from ..numerics import grids
from ..numerics.curves import (
    Curves,
    compute_edge_strengths,
    compute_l1_and_entropy,
    compute_term_strengths,
    evaluate_curves,
)
from ..numerics.initialization import initialize_weights
from ..utils.parameters import assign_parameter
from ..utils.validation import (
    FLOAT_DTYPES,
    MAX_FEATURES,
    MAX_TERMS,
    check_input,
    check_sample,
    check_size,
    check_threshold,
    check_weight_count,
)
from . import loading, migration
from .basis_state import BasisState
from .huggingface import InitializedByTransformers, is_loaded_by_transformers
from .mask import MaskedModule
from .ownership import check_writable, get_stored_tensors, register_layer

PARAMETER_NAMES = ("weight", "amplitude", "base_weight", "bias")


class KANLayer(InitializedByTransformers, MaskedModule):
    """The base class of `KANLinear`, `DimwiseKANLinear` and the convolutions.

    Attributes:
        basis: a module with the tensors of the basis. `basis.description` is the basis object.
        base_activation: the name of the base term's activation, or None without a base term.
        mask: boolean, with one element for each edge, False where the edge is pruned.
        terms: the number of basis terms.
        coefficients: the parameter that multiplies the terms.
    """

    weight: nn.Parameter
    amplitude: nn.Parameter | None
    base_weight: nn.Parameter | None
    bias: nn.Parameter | None
    version: Tensor
    base_activation: str | None

    _coefficients_name = "weight"
    _terms_dim = 1  # of the coefficients
    _optional_in_format_1: tuple[str, ...] = ("mask",)
    _is_load_strict = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        basis: Basis | str,
        base: bool | str,
        bias: bool,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        description = as_basis(basis)
        check_size("in_features", in_features, MAX_FEATURES)
        check_size("out_features", out_features, MAX_FEATURES)
        check_size("the number of terms", description.terms, MAX_TERMS)
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise ValueError(f"expected dtype to be one of {FLOAT_DTYPES}, got {dtype}")
        self.in_features, self.out_features = int(in_features), int(out_features)
        self.base_activation = parse_base(base)
        shapes = self._check_shapes(description.terms) | {"bias": (out_features,)}
        omitted = {"base_weight": not base, "bias": not bias}
        for name in PARAMETER_NAMES:
            parameter = None
            if name in shapes and not omitted.get(name):
                parameter = nn.Parameter(torch.empty(shapes[name], device=device, dtype=dtype))
            self.register_parameter(name, parameter)
        self.register_buffer("mask", torch.empty(shapes["mask"], device=device, dtype=torch.bool))
        self.register_buffer("version", torch.empty((), device=device, dtype=torch.int64))
        self.basis = BasisState(
            description, self.in_features, self.weight.device, self.weight.dtype
        )
        self.fast_path_guard = FastPathGuard()
        self._built_on_meta = self.weight.is_meta
        self._reset_weights()
        register_layer(self)

    # What a subclass defines. The defaults are those of an edge-wise linear layer.

    def _get_shapes(self, terms: int) -> dict[str, tuple[int, ...]]:
        """The shapes of weight, base_weight, mask and, if the layer has one, amplitude."""
        raise NotImplementedError

    def _to_curve_layout(self, tensor: Tensor) -> Tensor:
        """From the layout of `coefficients` to (curves per input, any terms, in_features)."""
        return tensor

    def _from_curve_layout(self, tensor: Tensor) -> Tensor:
        """The inverse of `_to_curve_layout`."""
        return tensor

    def _to_rows(self, x: Tensor) -> Tensor:
        """Validates an input of the layer, and returns its values as (rows, in_features)."""
        if isinstance(x, Tensor) and x.is_nested:
            return torch.cat([self._to_rows(item) for item in x.unbind()])
        check_input(x, self.weight)
        return x.reshape(-1, self.in_features)

    def _to_edge_layout(self, values: Tensor) -> Tensor:
        """(P, curves per input, in_features) -> (P, *mask.shape)"""
        return self._from_curve_layout(values.movedim(0, 1)).movedim(1, 0)

    def _build_curves(self) -> Curves:
        def convert(edges: Tensor) -> Tensor:
            return self._to_curve_layout(edges.unsqueeze(1)).squeeze(1)

        return Curves(
            basis=self.basis.description,
            parameters=self.basis.tensors(),
            coefficients=self._to_curve_layout(self.weight),
            base_weight=None if self.base_weight is None else convert(self.base_weight),
            activation=self.base_activation,
            scale=None,
            mask=convert(self.mask),
        )

    # Parameters

    @property
    def coefficients(self) -> nn.Parameter:
        return getattr(self, self._coefficients_name)

    @property
    def terms(self) -> int:
        return self.basis.description.terms

    def reset_parameters(self) -> None:
        """Draws new parameters and undoes pruning. The number of terms stays."""
        self.basis.reset_parameters()
        self._reset_weights()

    def _reset_weights(self) -> None:
        def get_target(name: str) -> Any:
            tensor: Any = self._buffers[name] if name == "mask" else getattr(self, name)
            return torch.empty_like(tensor) if is_loaded_by_transformers(tensor) else tensor

        get_target("mask").fill_(True)
        if is_loaded_by_transformers(self.version):
            migration.check_version(self.version, "")
        self.version.fill_(migration.VERSION)
        parameters = map(get_target, PARAMETER_NAMES)
        initialize_weights(self.basis.description, self.base_activation, *parameters)

    def _check_shapes(self, terms: int) -> dict[str, tuple[int, ...]]:
        shapes = self._get_shapes(terms)
        for shape in shapes.values():
            check_weight_count(*shape)
        return shapes

    # Curves and pruning

    def edge_functions(self, points: Tensor) -> Tensor:
        """Evaluates the curve of every edge, with its base term and without the bias.

        Shape:
            - points: (P,) for the same points on all inputs, or (P, in_features)
            - output: (P, *mask.shape), which is (P, out_features, in_features) in a linear layer
        """
        curves, width = self._get_curves(), self.in_features
        x = torch.as_tensor(points, device=curves.mask.device, dtype=curves.dtype)
        if x.dim() == 0 or x.shape[1:] not in ((), (width,)):
            raise ValueError(f"expected points of shape (P,) or (P, {width}), got {tuple(x.shape)}")
        values = evaluate_curves(curves, x if x.dim() == 2 else x[:, None].expand(-1, width))
        return self._to_edge_layout(values).to(curves.coefficients.dtype)

    def regularization_loss(
        self, regularize_activation: float = 1.0, regularize_entropy: float = 1.0
    ) -> Tensor:
        """A sparsity penalty on a, the mean absolute term weight of each edge.

        Args:
            regularize_activation: the factor of Σa.
            regularize_entropy: the factor of -Σ p·log p, where p = a / Σa.
        """
        l1, entropy = compute_l1_and_entropy(self._get_regularized_curves())
        return regularize_activation * l1 + regularize_entropy * entropy

    def edge_strengths(self, x: Tensor | None = None) -> Tensor:
        """The root mean square of each edge, in the shape of `mask`.

        Args:
            x: an input of the layer. None uses the `usual_range` of the basis.
        """
        strengths = compute_edge_strengths(self._get_curves(), self._get_optional_sample(x))
        return self._to_edge_layout(strengths[None])[0]

    def term_strengths(self, x: Tensor | None = None) -> Tensor:
        """The root mean square of each term on the edge where it is largest, (terms,).

        Args:
            x: as in `edge_strengths`.
        """
        return compute_term_strengths(self._get_curves(), self._get_optional_sample(x))

    def prune_edges(self, threshold: float = 0.01, x: Tensor | None = None) -> int:
        """Masks the edges with `edge_strengths(x)` below `threshold`.

        Returns:
            The number of newly pruned edges.
        """
        check_threshold(threshold)
        check_writable(self, ["mask"])
        pruned = self.mask & (self.edge_strengths(x) < threshold)
        self.mask.masked_fill_(pruned, False)
        return int(pruned.sum())

    @torch.no_grad()
    def drop_terms(self, threshold: float = 0.01, x: Tensor | None = None) -> int:
        """Removes the terms with `term_strengths(x)` below `threshold`. Build a new optimizer then.

        Returns:
            The number of removed terms.
        """
        check_threshold(threshold)
        self._check_terms_writable()
        strengths = self.term_strengths(x)
        keep = ~(strengths < threshold)
        keep[strengths.argmax()] = True
        keep, parameters = self.basis.description.select(keep, *self.basis.tensors())
        dropped_count = int((~keep).sum())
        if dropped_count:
            coefficients = self.coefficients.index_select(self._terms_dim, keep.nonzero()[:, 0])
            self._assign_terms(parameters, coefficients)
        return dropped_count

    def _get_curves(self) -> Curves:
        for module in (self, self.basis):
            for hook in module._forward_pre_hooks.values():
                # These hooks compute a tensor, which is stale between calls of the layer.
                if isinstance(hook, BasePruningMethod | WeightNorm | SpectralNorm):
                    hook(module, ())
        return self._build_curves()

    def _get_regularized_curves(self) -> Curves:
        return self._get_curves()

    def _get_sample(self, x: Tensor) -> Tensor:
        rows = self._to_rows(x).detach()
        check_sample(rows)
        return rows

    def _get_optional_sample(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else self._get_sample(x)

    # Grids

    def update_grid(self, x: Tensor, margin: float = grids.MARGIN) -> None:
        """Moves the knots to the quantiles of x, and refits each curve to its old values there.

        Args:
            x: an input of the layer, without NaN or inf.
            margin: how far the uniform component of the grid extends beyond the data.
        """
        self._assign_terms(*self._fit_grid(self._to_rows(x).detach(), margin))

    def refine(self, grid_size: int) -> None:
        """Changes the number of intervals. Build a new optimizer then.

        Args:
            grid_size: a multiple of the current size keeps the function. Any other size is a
                least-squares fit.
        """
        spline = self._get_spline()[0]
        check_size("grid_size", grid_size, MAX_TERMS - spline.degree)
        self._check_shapes(grid_size + spline.degree)
        if grid_size != spline.grid_size:
            self._assign_terms(*self._transfer_curves(grids.refine_grid, grid_size))

    def share_outside_grid(self, x: Tensor) -> Tensor:
        """The fraction of the values in x that are outside the grid's range, (in_features,)."""
        spline, knots = self._get_spline()
        rows, (low, high) = self._get_sample(x), spline.usual_range(knots)
        return ((rows < low) | (rows > high)).sum(0) / len(rows)

    def _get_spline(self) -> tuple[BSpline, Tensor]:
        description = self.basis.description
        if not isinstance(description, BSpline):
            raise ValueError(f"expected a BSpline basis, which has a grid, got {description}")
        return description, self.basis.tensors()[0].detach()

    def _fit_grid(self, rows: Tensor, margin: float = grids.MARGIN) -> tuple[list[Tensor], Tensor]:
        """The arguments of `_assign_terms` for knots at the quantiles of `rows`."""
        check_sample(rows)
        return self._transfer_curves(grids.fit_grid, rows, margin)

    def _transfer_curves(self, fit: Callable, *args: Any) -> tuple[list[Tensor], Tensor]:
        spline, knots = self._get_spline()
        self._check_terms_writable()
        knots, coefficients = fit(self._to_curve_layout(self.coefficients), knots, spline, *args)
        return [knots], self._from_curve_layout(coefficients)

    def _get_term_names(self) -> list[str]:
        """The state keys of the tensors that depend on the number of terms."""
        return [*(f"basis.{name}" for name in self.basis.names), self._coefficients_name]

    def _check_terms_writable(self) -> None:
        check_writable(self, self._get_term_names())

    def _assign_terms(self, parameters: Sequence[Tensor], coefficients: Tensor) -> None:
        """Writes all tensors in place or all to new storage, so a state_dict stays consistent."""
        terms = coefficients.shape[self._terms_dim]
        is_resized = terms != self.terms
        if is_resized:
            self.basis.description = self.basis.description.with_terms(terms)
        targets = (*self.basis.tensors(), self.coefficients)
        for target, value in zip(targets, (*parameters, coefficients), strict=True):
            assign_parameter(target, value.detach(), reallocate=is_resized)

    # Stored state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As `nn.Module.load_state_dict`, but a failure leaves the layer unchanged."""
        # PyTorch does not pass `strict` on, and reports wrong keys only after it has written.
        self._is_load_strict = strict and not self._load_state_dict_post_hooks
        try:
            return super().load_state_dict(state_dict, strict, assign)
        finally:
            del self._is_load_strict

    def _load_from_state_dict(self, *args: Any) -> None:
        hooks = self._load_state_dict_pre_hooks  # these may edit the state, so they run first
        self._load_state_dict_pre_hooks = {**hooks, -1: self._prepare_load}
        try:
            super()._load_from_state_dict(*args)
        finally:
            self._load_state_dict_pre_hooks = hooks

    def _prepare_load(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """Upgrades and validates the layer's entries of `state`, then resizes the layer."""
        assign, current = metadata.get("assign_to_params_buffers", False), get_stored_tensors(self)
        defaults = {name: getattr(self, name) for name in self._optional_in_format_1}
        migration.upgrade_state(state, prefix, defaults)
        if self._is_load_strict and not self.basis._load_state_dict_pre_hooks:
            loading.check_keys(state, self.state_dict())
        shapes = self._get_stored_shapes(state, prefix)
        if errors := loading.find_load_errors(state, prefix, current, shapes, assign):
            args[-1].extend(errors)  # PyTorch raises them after it has loaded the other modules
            state |= {prefix + n: tensor for n, tensor in current.items() if prefix + n in state}
            return
        loading.convert_basis_tensors(self.basis, state, prefix, assign)
        if prefix + "mask" in state:
            state[prefix + "mask"] = state[prefix + "mask"].bool()
        if shapes and shapes[self._coefficients_name] != self.coefficients.shape:
            self._resize_for_state_dict([state[prefix + name] for name in self._get_term_names()])

    def _get_stored_shapes(self, state: dict[str, Any], prefix: str) -> dict[str, tuple[int, ...]]:
        """The shapes for the number of terms in `state`, if it has each tensor that needs it."""
        stored: list[Any] = [state.get(prefix + name) for name in self._get_term_names()]
        if not all(isinstance(tensor, Tensor) and tensor.dim() > 1 for tensor in stored):
            return {}
        terms = stored[-1].shape[self._terms_dim]
        shapes = self._get_shapes(terms)
        if stored[-1].shape != shapes[self._coefficients_name]:
            return {}
        return shapes | loading.check_basis_shapes(self.basis, terms, state, prefix)

    def _resize_for_state_dict(self, stored: list[Tensor]) -> None:
        if not self.coefficients.is_meta:
            self._check_terms_writable()
        self._assign_terms(stored[:-1], stored[-1])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if migration.upgrade_pickled_layer(self):
            self.fast_path_guard = FastPathGuard()
        register_layer(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        # `Module.type` casts integer and boolean buffers too.
        self.register_buffer("mask", self._buffers["mask"])
        self.version = self.version.long()
        return self

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"base={self.base_activation or False!r}, bias={self.bias is not None}"
        )


class FastPathGuard(nn.Module):
    """Disables the fused path of `nn.TransformerEncoderLayer`, which would skip a KAN layer.

    That path reads `linear1.weight` and `linear2.weight` unless a submodule has a forward hook.
    This module is never called, so its hook costs no time.
    """

    def __init__(self) -> None:
        super().__init__()
        self.register_forward_pre_hook(_ignore_call)


def _ignore_call(*_: object) -> None:
    pass


def parse_base(base: object) -> str | None:
    if isinstance(base, str) and base in ACTIVATIONS:
        return base
    if base in (True, False, None):
        return "silu" if base else None
    raise ValueError(f"expected base to be True, False or one of {list(ACTIVATIONS)}, got {base!r}")
