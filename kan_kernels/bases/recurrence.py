"""The base class of polynomials in tanh x that a three-term recurrence defines."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.validation import check_size
from .base import Basis, Pullback
from .layout import allocate_terms, sum_terms

MAX_DEGREE = 255


class Recurrence(NamedTuple):
    """P_0 = 1 and P_n = (slope·t + intercept)·P_{n-1} - decay·P_{n-2}; a row for each n from 1."""

    slope: Tensor
    intercept: Tensor
    decay: Tensor


@dataclass(frozen=True)
class RecurrentPolynomials(Basis):
    """The terms P_n(tanh x) for n = 0…degree."""

    degree: int = 7

    def __post_init__(self) -> None:
        check_size("degree", self.degree, MAX_DEGREE, minimum=0)

    @property
    def terms(self) -> int:
        return self.degree + 1

    @abstractmethod
    def get_recurrence(self, n: Tensor, *parameters: Tensor) -> Recurrence:
        """The coefficients for the orders n = 1…degree, (degree, 1, 1)."""

    def with_terms(self, terms: int) -> RecurrentPolynomials:
        return replace(self, degree=terms - 1)

    def select(self, keep: Tensor, *parameters: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        # Each order needs those below it, so only the highest can be removed.
        return keep.flip(0).cumsum(0).flip(0) > 0, parameters

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        t = x.tanh()
        terms = [torch.zeros_like(t), t * 0 + 1]  # P_-1, and a P_0 that propagates NaN
        for slope, intercept, decay in zip(*self._get_coefficients(x, parameters), strict=True):
            terms.append((slope * t + intercept) * terms[-1] - decay * terms[-2])
        return torch.stack(terms[1:])

    def evaluate_terms(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return self.linearize([False] * (1 + len(parameters)), x, *parameters)[0]

    def linearize(
        self, required: Sequence[bool], x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Pullback]:
        if any(required[1:]):
            return super().linearize(required, x, *parameters)
        t, terms = x.tanh(), allocate_terms(x, self.terms)
        slope, intercept, decay = self._get_coefficients(x, parameters)
        factors = torch.mul(slope, t, out=allocate_terms(x, self.degree)).add_(intercept).unbind()
        rows, decays = terms.unbind(), decay.unbind()
        torch.mul(t, 0, out=rows[0]).add_(1)
        for n in range(1, self.terms):
            torch.mul(factors[n - 1], rows[n - 1], out=rows[n])
            if n > 1:
                rows[n].addcmul_(decays[n - 1], rows[n - 2], value=-1)

        def pullback(grad: Tensor) -> list[Tensor | None]:
            grads = grad.unbind()
            for n in range(self.degree, 1, -1):  # the recurrence, transposed
                grads[n - 1].addcmul_(factors[n - 1], grads[n])
                grads[n - 2].addcmul_(decays[n - 1], grads[n], value=-1)
            grad_t = sum_terms(grad[1:].mul_(terms[:-1]), slope)
            return [grad_t.addcmul_(grad_t, t.square(), value=-1), *[None] * len(parameters)]

        return terms, pullback

    def _get_coefficients(self, x: Tensor, parameters: Sequence[Tensor]) -> Recurrence:
        n = torch.arange(1, self.terms, dtype=x.dtype, device=x.device)
        return self.get_recurrence(n[:, None, None], *parameters)
