"""Cosines and sines of multiples of an angle, for the sine, Fourier and Chebyshev bases."""

import math

import torch
from torch import Tensor

from .derivatives import attach_derivatives

TURNS_PER_RADIAN = 1 / (2 * math.pi)
# Of r, r³, …, r⁹ in a least-squares fit of sin(2π·r) at Chebyshev nodes of [-1/4, 1/4].
_SINE_COEFFICIENTS = (6.28318516, -41.34165491, 81.60099705, -76.54962907, 39.5355917)
_MIN_VALUES = 2**13  # for fewer angles, the calls of the addition formulas cost more than they save


def can_add_angles(x: Tensor, multiples: Tensor, start: int) -> bool:
    """Whether `multiples` is start, start + 1, …, and `add_angles` is faster than sines."""
    if not x.is_cpu or x.numel() < _MIN_VALUES:  # an accelerator would have to synchronise
        return False
    return multiples.flatten().tolist() == list(range(start, start + len(multiples)))


def add_angles(cos: Tensor, sin: Tensor) -> None:
    """Given cos θ and sin θ in row 0, writes cos((k + 1)·θ) and sin((k + 1)·θ) to each row k."""
    done = 1
    while done < len(cos):
        count = min(done, len(cos) - done)
        low_cos, low_sin, last_cos, last_sin = (
            cos[:count],
            sin[:count],
            cos[done - 1],
            sin[done - 1],
        )
        high = slice(done, done + count)
        torch.mul(low_cos, last_cos, out=cos[high]).addcmul_(low_sin, last_sin, value=-1)
        torch.mul(low_sin, last_cos, out=sin[high]).addcmul_(low_cos, last_sin)
        done += count


def write_harmonics(angle: Tensor, multiples: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Writes cos(multiples · angle) and sin(multiples · angle), one by one."""
    torch.cos(torch.mul(multiples, angle, out=sin), out=cos)
    sin.sin_()


def trace_cosine(turns: Tensor) -> Tensor:
    """cos(2π·turns). In float32 it is a polynomial, which compiles to faster code than `cos`."""
    if turns.dtype == torch.float64:
        return torch.cos(turns * (2 * math.pi))
    fraction = turns.detach() - turns.detach().round()
    cosine = _approximate_sine(0.25 - fraction.abs())
    sine = _approximate_sine(((fraction - 0.25).abs() - 0.5).abs() - 0.25)
    return attach_derivatives(turns, cosine, [sine * (-2 * math.pi)])


def _approximate_sine(turns: Tensor) -> Tensor:
    square = turns * turns
    total = square * _SINE_COEFFICIENTS[-1]
    for coefficient in _SINE_COEFFICIENTS[-2:0:-1]:
        total = (total + coefficient) * square
    return (total + _SINE_COEFFICIENTS[0]) * turns
