"""Gaussians, as 2^(-z²) with z = (x - c[0]) · c[1]."""

import math

import triton
import triton.language as tl

from ...bases.rbf import MIN_WIDTH, RBF
from ..intrinsics import reciprocal
from ..terms import BasisFunctions, load_parameters

_MIN_WIDTH = tl.constexpr(MIN_WIDTH)
_SQRT_LOG2_E = tl.constexpr(math.sqrt(math.log2(math.e)))
_TWO_LN_2 = tl.constexpr(2 * math.log(2))


@triton.jit
def prepare_distance(parameters: tl.tuple, m: tl.tensor, i: tl.tensor) -> tl.tuple:
    offset, width, grid = load_parameters(parameters, m, i)
    inverse = reciprocal(tl.maximum(tl.abs(width), _MIN_WIDTH, propagate_nan=tl.PropagateNan.ALL))
    signed = tl.where(tl.abs(width) < _MIN_WIDTH, 0.0, tl.where(width < 0, -inverse, inverse))
    # With one multiply-add of x, a narrow Gaussian far from zero would lose its accuracy.
    return grid + offset, inverse * _SQRT_LOG2_E, signed * _TWO_LN_2


@triton.jit
def _evaluate(x: tl.tensor, c: tl.tuple) -> tl.tensor:
    z = (x - c[0]) * c[1]
    return tl.exp2(-z * z)


@triton.jit
def _differentiate(x: tl.tensor, c: tl.tuple) -> tl.tuple:
    z = tl.clamp((x - c[0]) * c[1], -16.0, 16.0, propagate_nan=tl.PropagateNan.ALL)  # no inf · 0
    weighted = _evaluate(x, c) * z
    center_derivative = weighted * (c[1] * _TWO_LN_2)
    return -center_derivative, center_derivative, weighted * z * c[2]


def get_functions(basis: RBF) -> BasisFunctions:
    return BasisFunctions(prepare_distance, 3, _evaluate, _differentiate)
