"""Bernstein polynomials of t = sigmoid(x), as exp(c[0]·log t + c[1]·log(1 - t) + c[2])."""

import triton
import triton.language as tl

from ...bases.bernstein import MAX_INPUT, Bernstein
from ..intrinsics import reciprocal
from ..terms import BasisFunctions, load_parameters

_MAX_INPUT = tl.constexpr(MAX_INPUT)


@triton.jit
def _invert_sigmoids(x: tl.tensor) -> tl.tuple:
    """1 / t and 1 / (1 - t)"""
    x = tl.clamp(x, -_MAX_INPUT, _MAX_INPUT, propagate_nan=tl.PropagateNan.ALL)
    return 1 + tl.exp(-x), 1 + tl.exp(x)


@triton.jit
def _evaluate(x: tl.tensor, c: tl.tuple) -> tl.tensor:
    inverse, inverse_complement = _invert_sigmoids(x)
    return tl.exp(c[2] - c[0] * tl.log(inverse) - c[1] * tl.log(inverse_complement))


@triton.jit
def _differentiate(x: tl.tensor, c: tl.tuple) -> tl.tuple:
    inverse, inverse_complement = _invert_sigmoids(x)
    return (_evaluate(x, c) * (c[0] * reciprocal(inverse_complement) - c[1] * reciprocal(inverse)),)


def get_functions(basis: Bernstein) -> BasisFunctions:
    return BasisFunctions(load_parameters, 3, _evaluate, _differentiate)
