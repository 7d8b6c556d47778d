"""sin(frequency · x + phase), on the hardware's sine and cosine.

Their error grows by about 1e-7 for each radian. Half precision cannot resolve that, so only
float32 reduces the angle first.
"""

import triton
import triton.language as tl

from ...bases import Sine
from ..intrinsics import hardware_cos, hardware_sin
from ..terms import TURN, BasisFunctions, load_parameters, round_to_integer


@triton.jit
def _reduce_angle(x: tl.tensor, c: tl.tuple) -> tl.tensor:
    angle = x * c[0] + c[1]
    return tl.fma(round_to_integer(angle * (1 / TURN)), -TURN, angle)


@triton.jit
def _evaluate(x: tl.tensor, c: tl.tuple) -> tl.tensor:
    return hardware_sin(_reduce_angle(x, c))


@triton.jit
def _differentiate(x: tl.tensor, c: tl.tuple) -> tl.tuple:
    cosine = hardware_cos(_reduce_angle(x, c))
    return cosine * c[0], cosine * x, cosine


@triton.jit
def _evaluate_half(x: tl.tensor, c: tl.tuple) -> tl.tensor:
    return hardware_sin(x * c[0] + c[1])


@triton.jit
def _differentiate_half(x: tl.tensor, c: tl.tuple) -> tl.tuple:
    cosine = hardware_cos(x * c[0] + c[1])
    return cosine * c[0], cosine * x, cosine


FUNCTIONS = BasisFunctions(load_parameters, 2, _evaluate, _differentiate)
HALF_PRECISION_VARIANTS = {_evaluate: (_evaluate_half, _differentiate_half)}


def get_functions(basis: Sine) -> BasisFunctions:
    return FUNCTIONS
