"""Legendre polynomials of t = tanh x, and the three-term recurrence that Jacobi's share.

With c = (slope, intercept, decay, seed), step n gives
P_n = (slope·t + intercept)·P_{n-1} - decay·P_{n-2} + seed. The seed is 1 at n = 0, and then 0.
"""

from typing import Any

import triton
import triton.language as tl

from ...bases import Legendre
from ..intrinsics import reciprocal, tanh
from ..terms import BasisFunctions


@triton.jit
def get_order(step: tl.tensor, i: tl.tensor) -> tl.tuple:
    """max(n, 1) in float32 and the seed, in the shape of the other constants."""
    order = (step + i * 0).to(tl.float32)
    return tl.maximum(order, 1.0), tl.where(order == 0, 1.0, 0.0)


@triton.jit
def _prepare(parameters: tl.tuple, step: tl.tensor, i: tl.tensor) -> tl.tuple:
    n, seed = get_order(step, i)
    decay = 1 - reciprocal(n)
    return decay + 1, n * 0, decay, seed


@triton.jit
def _step(x: tl.tensor, c: tl.tuple, state: tl.tuple) -> tl.tuple:
    """The state is P_{n-1} and P_{n-2}, then their derivatives with respect to t."""
    slope, intercept, decay, seed = c
    t = tanh(x)
    factor = slope * t + intercept
    term = factor * state[0] + (seed - decay * state[1])
    derivative = factor * state[2] + (slope * state[0] - decay * state[3])
    return term, (derivative * (1 - t * t),), (term, state[0], derivative, state[2])


def make_recurrence(prepare: Any) -> BasisFunctions:
    return BasisFunctions(prepare, 4, step=_step, state_size=4, is_local=False)


def get_functions(basis: Legendre) -> BasisFunctions:
    return make_recurrence(_prepare)
