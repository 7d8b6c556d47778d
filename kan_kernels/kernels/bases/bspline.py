"""B-splines on any knots t: one Cox-de Boor recursion, shared among the terms.

Step j takes knot t[j + 1], and gives the spline of each degree whose support ends there:

    B[k][j - k] = (t[j + 1] - x) · q + carry[k]
    q = B[k - 1][j - k + 1] / (t[j + 1] - t[j + 1 - k])

where carry[k] is what the previous step left of its B[k - 1]. Every value stays within [0, 1] and
is exactly 0 outside its support, so close knots and distant inputs cost no accuracy.
"""

import triton
import triton.language as tl

from ...bases import BSpline
from ..intrinsics import reciprocal, saturate
from ..terms import BasisFunctions, load_parameter


@triton.jit
def _prepare(knots: tl.tuple, step: tl.tensor, i: tl.tensor, DEGREE: tl.constexpr) -> tl.tuple:
    knot = load_parameter(knots, step + 1, i)
    c = (knot,)  # type: tuple
    for k in tl.static_range(1, DEGREE + 1):
        # A clamped index only affects the results of warm-up steps, which are discarded.
        c = c + (reciprocal(knot - load_parameter(knots, tl.maximum(step + 1 - k, 0), i)),)
    return c


@triton.jit
def _prepare_2(parameters: tl.tuple, step: tl.tensor, i: tl.tensor) -> tl.tuple:
    return _prepare(parameters[0], step, i, 2)


@triton.jit
def _prepare_3(parameters: tl.tuple, step: tl.tensor, i: tl.tensor) -> tl.tuple:
    return _prepare(parameters[0], step, i, 3)


@triton.jit
def _prepare_4(parameters: tl.tuple, step: tl.tensor, i: tl.tensor) -> tl.tuple:
    return _prepare(parameters[0], step, i, 4)


@triton.jit
def _prepare_5(parameters: tl.tuple, step: tl.tensor, i: tl.tensor) -> tl.tuple:
    return _prepare(parameters[0], step, i, 5)


@triton.jit
def _step(x: tl.tensor, c: tl.tuple, state: tl.tuple) -> tl.tuple:
    """The state is the previous ramp, the carry of each degree from 2, and the previous q."""
    DEGREE: tl.constexpr = len(c) - 1
    x = tl.clamp(x, -1e38, 1e38, propagate_nan=tl.PropagateNan.ALL)  # avoids inf · 0
    distance = c[0] - x
    ramp = saturate(distance * c[1])
    term, new_state = ramp - state[0], (ramp,)  # type: tl.tensor, tuple
    for k in tl.static_range(2, DEGREE + 1):
        q = term * c[k]
        new_state = new_state + (term - distance * q,)
        term = distance * q + state[k - 1]
    return term, (DEGREE * (state[DEGREE] - q),), new_state + (q,)


# The derivative of degree 1 jumps at a knot, so it compares x with the knots themselves.


@triton.jit
def _prepare_linear(parameters: tl.tuple, m: tl.tensor, i: tl.tensor) -> tl.tuple:
    peak, rise = _prepare(parameters[0], m, i, 1)
    end, fall = _prepare(parameters[0], m + 1, i, 1)
    return load_parameter(parameters[0], m, i), peak, end, rise, fall


@triton.jit
def _evaluate_linear(x: tl.tensor, c: tl.tuple) -> tl.tensor:
    start, _, end, rise, fall = c
    height = tl.minimum((x - start) * rise, (end - x) * fall, propagate_nan=tl.PropagateNan.ALL)
    return tl.maximum(height, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _differentiate_linear(x: tl.tensor, c: tl.tuple) -> tl.tuple:
    start, peak, end, rise, fall = c
    return (tl.where((x >= start) & (x < end), tl.where(x < peak, rise, -fall), 0.0),)


def get_functions(basis: BSpline) -> BasisFunctions:
    degree = basis.degree
    if degree == 1:
        return BasisFunctions(_prepare_linear, 5, _evaluate_linear, _differentiate_linear)
    prepare = (_prepare_2, _prepare_3, _prepare_4, _prepare_5)[degree - 2]
    return BasisFunctions(prepare, degree + 1, step=_step, state_size=degree + 1, warm_up=degree)
