"""Bernstein polynomials."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..utils.validation import check_size
from .base import Basis, Pullback
from .layout import allocate_terms, sum_terms
from .recurrence import MAX_DEGREE

MAX_INPUT = 40.0  # the sigmoid is 0 or 1 beyond it in float64
_MIN_LOG_TERM = -64.0  # negligible in any sum; avoids denormals, which are slow on CPUs


@dataclass(frozen=True)
class Bernstein(Basis):
    """The terms C(degree, k) · t^k · (1 - t)^(degree - k) of t = sigmoid(x), for k = 0…degree.

    Args:
        degree: from 0 to 255, which is one less than the number of terms.

    Shape:
        - `power`, `complement_power` and `log_binomial`: (terms, 1), buffers that hold each
          term's two exponents and the logarithm of its factor

    Example:
        >>> kk.KANLinear(20, 30, kk.Bernstein(degree=4)).terms
        5
    """

    degree: int = 7

    def __post_init__(self) -> None:
        check_size("degree", self.degree, MAX_DEGREE, minimum=0)

    @property
    def terms(self) -> int:
        return self.degree + 1

    def initial_parameters(self, in_features: int) -> dict[str, Tensor]:
        power = torch.arange(self.terms, dtype=torch.float64)[:, None]
        logarithms = [[math.log(math.comb(self.degree, k))] for k in range(self.terms)]
        return {
            "power": power,
            "complement_power": self.degree - power,
            "log_binomial": torch.tensor(logarithms, dtype=torch.float64),
        }

    def with_terms(self, terms: int) -> Bernstein:
        return replace(self, degree=terms - 1)

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        power, complement_power, log_binomial = parameters
        x = x.clamp(-MAX_INPUT, MAX_INPUT)
        logarithms = power * x.sigmoid().log() + complement_power * x.neg().sigmoid().log()
        return (logarithms + log_binomial).clamp(min=_MIN_LOG_TERM).exp()

    def evaluate_terms(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return self.linearize([False] * 4, x, *parameters)[0]

    def linearize(
        self, required: Sequence[bool], x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Pullback]:
        if any(required[1:]):
            return super().linearize(required, x, *parameters)
        power, complement_power, log_binomial = parameters
        bounded = x.clamp(-MAX_INPUT, MAX_INPUT)
        t, complement = bounded.sigmoid(), bounded.neg_().sigmoid_()
        terms = torch.mul(power, t.log(), out=allocate_terms(x, self.terms))
        terms.addcmul_(complement_power, complement.log()).add_(log_binomial)
        terms.clamp_(min=_MIN_LOG_TERM).exp_()

        def pullback(grad: Tensor) -> list[Tensor | None]:
            grad_x = sum_terms(grad.mul_(terms), power).mul_(complement)
            grad_x.addcmul_(sum_terms(grad, complement_power), t, value=-1)
            return [grad_x, None, None, None]

        return terms, pullback
