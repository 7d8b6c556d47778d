"""Mexican hats, on the constants of the Gaussians: (x - c[0]) · c[1] is z / √ln 2."""

import math

import triton
import triton.language as tl

from ...bases.wavelet import PEAK, MexicanHat
from ..terms import BasisFunctions
from .rbf import prepare_distance

_PEAK = tl.constexpr(PEAK)
_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def _compute_distance(x: tl.tensor, c: tl.tuple) -> tl.tensor:
    return tl.clamp((x - c[0]) * c[1], -32.0, 32.0, propagate_nan=tl.PropagateNan.ALL)  # no inf · 0


@triton.jit
def _evaluate(x: tl.tensor, c: tl.tuple) -> tl.tensor:
    u = _compute_distance(x, c)
    return (u * u * (-_PEAK * _LN_2) + _PEAK) * tl.exp2(u * u * -0.5)


@triton.jit
def _differentiate(x: tl.tensor, c: tl.tuple) -> tl.tuple:
    u = _compute_distance(x, c)
    weighted = (u * u * (-_PEAK * _LN_2) + 3 * _PEAK) * tl.exp2(u * u * -0.5) * u
    center_derivative = weighted * (c[1] * _LN_2)
    return -center_derivative, center_derivative, weighted * u * (c[2] * 0.5)


def get_functions(basis: MexicanHat) -> BasisFunctions:
    return BasisFunctions(prepare_distance, 3, _evaluate, _differentiate)
