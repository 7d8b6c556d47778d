"""Chebyshev polynomials of the first kind."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..utils.validation import MAX_TERMS, check_size
from .base import Basis, Pullback
from .harmonics import TURNS_PER_RADIAN, add_angles, can_add_angles, trace_cosine, write_harmonics
from .layout import allocate_terms, materialize, sum_terms

_MAX_INPUT = 40.0  # tanh is ±1 beyond it in float64, and exp(2·40) is finite in float32


@dataclass(frozen=True)
class Chebyshev(Basis):
    """The terms T_n(tanh x) = cos(n · acos(tanh x)) for n = 0…degree.

    Args:
        degree: the highest order, which is one less than the number of terms.

    Shape:
        - `order`: (terms, 1), a buffer that holds each n

    Example:
        >>> kk.KANLinear(20, 30, kk.Chebyshev(degree=4)).terms
        5
    """

    degree: int = 7

    def __post_init__(self) -> None:
        check_size("degree", self.degree, MAX_TERMS - 1, minimum=0)

    @property
    def terms(self) -> int:
        return self.degree + 1

    def initial_parameters(self, in_features: int) -> dict[str, Tensor]:
        return {"order": torch.arange(float(self.terms))[:, None]}

    def with_terms(self, terms: int) -> Chebyshev:
        return replace(self, degree=terms - 1)

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        (order,) = parameters
        # This is acos(tanh x), without the infinite derivative of acos where tanh rounds to ±1.
        angle = torch.add(x.new_full((1,), math.pi / 2), (x / 2).tanh().atan(), alpha=-2)
        return torch.cos(order * angle)

    def trace_terms(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        (order,) = parameters
        tangent = x.clamp(-_MAX_INPUT, _MAX_INPUT).neg().exp()  # of half the angle
        return [trace_cosine(order * materialize(tangent.atan() * (2 * TURNS_PER_RADIAN)))]

    def evaluate_terms(self, x: Tensor, *parameters: Tensor) -> Tensor:
        (order,) = parameters
        if self.degree and can_add_angles(x, order, start=0):
            return _evaluate_by_addition(x, self.terms)[0]
        return torch.mul(order, _compute_angle(x), out=allocate_terms(x, self.terms)).cos_()

    def linearize(
        self, required: Sequence[bool], x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Pullback]:
        (order,), (_, requires_order) = parameters, required
        if requires_order:
            return super().linearize(required, x, order)
        if self.degree and can_add_angles(x, order, start=0):
            terms, sines = _evaluate_by_addition(x, self.terms)
            sech = sines[1]
        else:
            angle, terms = _compute_angle(x), allocate_terms(x, self.terms)
            sines, sech = torch.empty_like(terms), angle.sin()
            write_harmonics(angle, order, terms, sines)
        # The derivative of the angle is -sin(angle) = -sech x.
        return terms, lambda grad: [sum_terms(grad.mul_(sines), order).mul_(sech), None]


def _compute_angle(x: Tensor) -> Tensor:
    """acos(tanh x) = 2·atan(exp(-x))"""
    half_angle = x.neg().exp_().atan_()
    return half_angle.add_(half_angle)


def _evaluate_by_addition(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """cos(n·θ) and sin(n·θ) for n < count, from tan(θ/2) = exp(-x)."""
    cos, sin = allocate_terms(x, count), allocate_terms(x, count)
    tangent = x.clamp(-_MAX_INPUT, _MAX_INPUT).neg_().exp_()
    cos[0], sin[0] = 1, 0
    ratio = tangent.square().add_(1).reciprocal_()
    torch.mul(ratio.add_(ratio), tangent, out=sin[1])
    torch.sub(ratio, cos[0], out=cos[1])
    add_angles(cos[1:], sin[1:])
    return cos, sin
