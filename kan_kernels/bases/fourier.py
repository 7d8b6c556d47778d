"""Cosines and sines of integer frequencies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..utils.validation import MAX_TERMS, check_size
from .base import Basis, Pullback
from .harmonics import TURNS_PER_RADIAN, add_angles, can_add_angles, trace_cosine, write_harmonics
from .layout import allocate_terms, sum_terms


@dataclass(frozen=True)
class Fourier(Basis):
    """The terms cos(kx) for k = 1…harmonics, then sin(kx) for the same k.

    Args:
        harmonics: the number of frequencies, which is half the number of terms.

    Shape:
        - `frequency`: (harmonics, 1), a buffer that holds each k

    Example:
        >>> kk.KANLinear(20, 30, kk.Fourier(harmonics=3)).terms
        6
    """

    harmonics: int = 8

    def __post_init__(self) -> None:
        check_size("harmonics", self.harmonics, MAX_TERMS // 2)

    @property
    def terms(self) -> int:
        return 2 * self.harmonics

    def initial_parameters(self, in_features: int) -> dict[str, Tensor]:
        return {"frequency": torch.arange(1.0, self.harmonics + 1)[:, None]}

    def initial_scales(self) -> Tensor:
        # With equal scales, the initial derivative would grow with `harmonics`.
        return torch.arange(1.0, self.harmonics + 1).pow(-2).repeat(2)

    def with_terms(self, terms: int) -> Fourier:
        return replace(self, harmonics=terms // 2)

    def select(self, keep: Tensor, *parameters: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        (frequency,), keep_harmonics = parameters, keep.view(2, -1).any(0)
        return keep_harmonics.repeat(2), [frequency[keep_harmonics]]

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        (frequency,) = parameters
        angles = frequency * x
        return torch.cat([angles.cos(), angles.sin()])

    def trace_terms(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        (frequency,) = parameters
        phase = torch.cat([torch.zeros_like(frequency), torch.full_like(frequency, -0.25)])
        return [trace_cosine(x * (frequency.repeat(2, 1) * TURNS_PER_RADIAN) + phase)]

    def evaluate_terms(self, x: Tensor, *parameters: Tensor) -> Tensor:
        (frequency,), terms = parameters, allocate_terms(x, self.terms)
        cos, sin = terms.chunk(2)
        if can_add_angles(x, frequency, start=1):
            cos[0], sin[0] = x.cos(), x.sin()
            add_angles(cos, sin)
        else:
            write_harmonics(x, frequency, cos, sin)
        return terms

    def linearize(
        self, required: Sequence[bool], x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Pullback]:
        (frequency,), (_, requires_frequency) = parameters, required
        if requires_frequency:
            return super().linearize(required, x, frequency)
        terms = self.evaluate_terms(x, frequency)

        def pullback(grad_terms: Tensor) -> list[Tensor | None]:
            (cos, sin), (grad_cos, grad_sin) = terms.chunk(2), grad_terms.chunk(2)
            grad_angles = grad_sin.mul_(cos).addcmul_(grad_cos, sin, value=-1)
            return [sum_terms(grad_angles, frequency), None]

        return terms, pullback
