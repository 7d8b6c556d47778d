"""T_n(tanh x) = cos(n·θ), where θ = acos(tanh x) = 2·atan(exp(-x)). The constant c[0] is n."""

import math

import triton
import triton.language as tl

from ...bases import Chebyshev
from ..intrinsics import atan
from ..terms import BasisFunctions, cos_turns, load_parameters, sin_turns

_PI = tl.constexpr(math.pi)


@triton.jit
def _evaluate(x: tl.tensor, c: tl.tuple) -> tl.tensor:
    return cos_turns(c[0] * (atan(tl.exp(-x)) * (1 / _PI)))


@triton.jit
def _differentiate(x: tl.tensor, c: tl.tuple) -> tl.tuple:
    turns = atan(tl.exp(-x)) * (1 / _PI)
    return (c[0] * sin_turns(c[0] * turns) * sin_turns(turns),)  # dθ/dx = -sin θ


def get_functions(basis: Chebyshev) -> BasisFunctions:
    return BasisFunctions(load_parameters, 1, _evaluate, _differentiate)
