"""The activations of the base term."""

import math

import triton
import triton.language as tl

from .intrinsics import reciprocal, tanh

LOG2_E = tl.constexpr(math.log2(math.e))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))


@triton.jit
def evaluate_activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The value and the derivative."""
    if ACTIVATION == "silu":
        sigmoid = reciprocal(1 + tl.exp2(x * -LOG2_E))
        return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))
    elif ACTIVATION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
        return x * cdf, cdf + x * tl.exp2(x * x * (-0.5 * LOG2_E)) * _NORMAL_PEAK
    elif ACTIVATION == "relu":
        return tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "tanh":
        value = tanh(x)
        return value, 1 - value * value
    else:
        return x, tl.full(x.shape, 1, tl.float32)
