"""Sines with learned frequencies and phases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..utils.validation import MAX_TERMS, check_size
from .base import Basis, Pullback
from .harmonics import TURNS_PER_RADIAN, trace_cosine
from .layout import allocate_terms, sum_rows, sum_terms

_MIN_TANGENT_VALUES = 2**12  # for fewer inputs, the extra calls cost more than a cosine


@dataclass(frozen=True)
class Sine(Basis):
    """The terms sin(frequency · x + phase).

    Args:
        terms: the number of sines.
        fixed, shared: as in `Basis`.

    Shape:
        - `frequency` and `phase`: (terms, in), learned, drawn from U[-1, 1]

    Example:
        >>> kk.KANLinear(20, 30, kk.Sine(terms=4)).basis.frequency.shape
        torch.Size([4, 20])
    """

    terms: int = 8
    learned = ("frequency", "phase")

    def __post_init__(self) -> None:
        check_size("terms", self.terms, MAX_TERMS)

    def initial_parameters(self, in_features: int) -> dict[str, Tensor]:
        return {name: torch.rand(self.terms, in_features) * 2 - 1 for name in self.learned}

    def with_terms(self, terms: int) -> Sine:
        return replace(self, terms=terms)

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        frequency, phase = parameters
        return torch.sin(frequency * x + phase)

    def trace_terms(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        frequency, phase = (tensor * TURNS_PER_RADIAN for tensor in parameters)
        return [trace_cosine(x * frequency + (phase - 0.25))]

    def evaluate_terms(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return self._compute_angles(x, *parameters).sin_()

    def linearize(
        self, required: Sequence[bool], x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Pullback]:
        frequency, phase = parameters
        requires_x, requires_frequency, requires_phase = required
        uses_tangent = x.numel() >= _MIN_TANGENT_VALUES
        if uses_tangent:
            # One tangent is cheaper than a sine and a cosine. With u = tan(θ/2) and
            # d = (1 + u²)/2, sin θ = u/d and cos θ = 1/d - 1.
            half = x.new_full((), 0.5)
            tangents = self._compute_angles(x, frequency * half, phase * half).tan_()
            divisors = torch.addcmul(half, tangents, tangents, value=0.5)
            terms = tangents.div_(divisors)
        else:
            angles = self._compute_angles(x, frequency, phase)
            terms, cosines = angles.sin(), angles.cos_()

        def pullback(grad: Tensor) -> list[Tensor | None]:
            # With the tangent this is the negated gradient of the angles.
            grad = grad.addcdiv_(grad, divisors, value=-1) if uses_tangent else grad.mul_(cosines)
            results = [
                sum_terms(grad, frequency) if requires_x else None,
                sum_rows(grad, x) if requires_frequency else None,
                grad.sum(2, keepdim=True) if requires_phase else None,
            ]
            if uses_tangent:
                return [None if result is None else result.neg_() for result in results]
            return results

        return terms, pullback

    def _compute_angles(self, x: Tensor, frequency: Tensor, phase: Tensor) -> Tensor:
        angles = allocate_terms(x, self.terms)
        if x.stride(0) > 1:
            # On a CPU addcmul is vectorised only if at most one operand has an inner stride of 0.
            return torch.mul(frequency, x, out=angles).add_(phase)
        return torch.addcmul(phase, frequency, x, out=angles)
