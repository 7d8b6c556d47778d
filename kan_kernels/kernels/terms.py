"""How a kernel evaluates a basis, and the helpers that the functions of a basis can use."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .intrinsics import hardware_cos, hardware_sin

TURN = tl.constexpr(2 * math.pi)
_ROUNDING_OFFSET = tl.constexpr(1.5 * 2**23)  # adding it leaves no bits for a fraction


class BasisFunctions(NamedTuple):
    """A basis as a constexpr: either `term` and `derivatives`, or the recurrence `step`.

    A recurrence runs over steps 0 … warm_up + terms - 1 from a state of zeros, and step
    warm_up + m gives term m.
    """

    prepare: Any  # (parameters, step, i) -> c, a tuple of constants that broadcast against x
    constant_count: int  # the length of c
    term: Any = None  # (x, c) -> the term
    derivatives: Any = None  # (x, c) -> by x, then by each parameter up to the last learned one
    step: Any = None  # (x, c, state) -> (term, derivatives, state)
    state_size: int = 0  # the length of the state, a tuple of tiles
    warm_up: int = 0
    is_local: bool = True  # whether `warm_up` steps determine the state, wherever they start

    def __repr__(self) -> str:
        """Triton keys its disk cache on this string, so it must follow the functions' code."""
        return "_".join(str(getattr(field, "cache_key", field)) for field in self)


@dataclass(frozen=True, eq=False)  # hashing a jit function is slow, so these are interned
class KernelBasis:
    functions: BasisFunctions
    family: str  # the built-in basis whose tuned configurations apply


@triton.jit
def load_parameter(parameter: tl.tuple, m: tl.tensor, i: tl.tensor) -> tl.tensor:
    """parameter[m, i] in float32. Any index is in bounds, so rows and columns broadcast."""
    ptr, row_count, width = parameter
    # Unlike a minimum, a remainder keeps the load vectorised.
    return tl.load(ptr + tl.minimum(m, row_count - 1) * width + i % width).to(tl.float32)


@triton.jit
def load_parameters(parameters: tl.tuple, m: tl.tensor, i: tl.tensor) -> tl.tuple:
    values = ()  # type: tuple
    for p in tl.static_range(len(parameters)):
        values = values + (load_parameter(parameters[p], m, i),)
    return values


@triton.jit
def create_tiles(COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    tiles = ()  # type: tuple
    for _ in tl.static_range(COUNT):
        tiles = tiles + (tl.full((ROWS, COLUMNS), 0, tl.float32),)
    return tiles


@triton.jit
def start_terms(
    x: tl.tensor, parameters: tl.tuple, m: tl.tensor, i: tl.tensor, BASIS: tl.constexpr
) -> tl.tuple:
    """The state from which `evaluate_term` gives term m. Only a local basis can start after 0."""
    state = create_tiles(BASIS.state_size, x.shape[0], x.shape[1])
    for step in tl.static_range(tl.constexpr(BASIS.warm_up)):
        state = BASIS.step(x, BASIS.prepare(parameters, m + step, i), state)[2]
    return state


@triton.jit
def evaluate_term(
    x: tl.tensor,
    parameters: tl.tuple,
    m: tl.tensor,
    i: tl.tensor,
    state: tl.tuple,
    BASIS: tl.constexpr,
    DERIVATIVES: tl.constexpr,
) -> tl.tuple:
    """Term m, its derivatives if they are required, and the state for term m + 1."""
    c = BASIS.prepare(parameters, m + BASIS.warm_up, i)
    if BASIS.state_size > 0:
        return BASIS.step(x, c, state)
    elif DERIVATIVES:
        return BASIS.term(x, c), BASIS.derivatives(x, c), state
    else:
        return BASIS.term(x, c), (), state


@triton.jit
def round_to_integer(x: tl.tensor) -> tl.tensor:
    """For |x| < 2²². The rounding instruction would compete with the sine for its unit."""
    return (x + _ROUNDING_OFFSET) - _ROUNDING_OFFSET


@triton.jit
def _reduce_turns(turns: tl.tensor) -> tl.tensor:
    return turns - round_to_integer(turns)


@triton.jit
def sin_turns(turns: tl.tensor) -> tl.tensor:
    """sin(2π · turns)"""
    return hardware_sin(_reduce_turns(turns) * TURN)


@triton.jit
def cos_turns(turns: tl.tensor) -> tl.tensor:
    """cos(2π · turns)"""
    return hardware_cos(_reduce_turns(turns) * TURN)
