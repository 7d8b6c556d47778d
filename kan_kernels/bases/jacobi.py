"""Jacobi polynomials."""

import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from .recurrence import Recurrence, RecurrentPolynomials

_MAX_EXPONENT = 16  # at the highest degree, the terms and their derivatives stay finite in float32


@dataclass(frozen=True)
class Jacobi(RecurrentPolynomials):
    """The terms P_n^(alpha, beta)(tanh x) for n = 0…degree, normalised as in SciPy.

    Args:
        degree: the highest order, from 0 to 255, which is one less than the number of terms.
        alpha, beta: the exponents of the weight function (1 - t)^alpha · (1 + t)^beta, above -1
            and at most 16.

    Shape:
        - `alpha` and `beta`: (1, 1), buffers

    Example:
        >>> kk.KANLinear(20, 30, kk.Jacobi(degree=4, alpha=0.5)).basis.alpha
        tensor([[0.5000]])
    """

    alpha: float = 1.0
    beta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("alpha", "beta"):
            object.__setattr__(self, name, _check_exponent(name, getattr(self, name)))

    def initial_parameters(self, in_features: int) -> dict[str, Tensor]:
        alpha, beta = torch.tensor([self.alpha, self.beta], dtype=torch.float64).view(2, 1, 1)
        return {"alpha": alpha, "beta": beta}

    def initial_scales(self) -> Tensor:
        # The inverse of each term's maximum, which is at t = ±1 and grows as n^exponent.
        exponent = max(self.alpha, self.beta, 0)
        maxima = [math.prod(1 + exponent / k for k in range(1, n + 1)) for n in range(self.terms)]
        return torch.tensor(maxima, dtype=torch.float64).reciprocal()

    def check_parameters(self, *parameters: Tensor) -> None:
        for name, tensor in zip(("alpha", "beta"), parameters, strict=True):
            _check_exponent(name, tensor.item())

    def get_recurrence(self, n: Tensor, *parameters: Tensor) -> Recurrence:
        alpha, beta = parameters
        total = 2 * n + (alpha + beta)
        # At n = 1 these factors cancel, and can be 0.
        factors = (total - 1, total - 2, total - n, alpha + beta)
        middle, low, shifted, both = (torch.where(n > 1, factor, 1) for factor in factors)
        scale = 1 / (2 * n * shifted)
        return Recurrence(
            slope=scale * middle * total,
            intercept=scale * middle * (alpha - beta) * both / low,
            decay=scale * 2 * (n + alpha - 1) * (n + beta - 1) * total / low,
        )


def _check_exponent(name: str, value: object) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not -1 < float(value) <= _MAX_EXPONENT
    ):
        raise ValueError(f"expected {name} above -1 and at most {_MAX_EXPONENT}, got {value!r}")
    return float(value)
