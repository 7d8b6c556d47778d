"""Legendre polynomials."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .recurrence import Recurrence, RecurrentPolynomials


@dataclass(frozen=True)
class Legendre(RecurrentPolynomials):
    """The terms P_n(tanh x) for n = 0…degree. It stores no tensor.

    Args:
        degree: the highest order, from 0 to 255, which is one less than the number of terms.

    Example:
        >>> kk.KANLinear(20, 30, kk.Legendre(degree=4)).terms
        5
    """

    def get_recurrence(self, n: Tensor, *parameters: Tensor) -> Recurrence:
        decay = 1 - n.reciprocal()
        return Recurrence(decay + 1, torch.zeros_like(n), decay)
