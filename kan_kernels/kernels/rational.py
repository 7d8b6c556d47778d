"""The group-rational activation. A program stays in one group, so its coefficients are scalars.

The elements of a group, row after row, form vectors of VECTOR contiguous features. A tile is BLOCK
consecutive vectors, so no lane is idle when the size of a group is not a power of two.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.problem import cdiv
from .arguments import split_rows
from .device import get_device_properties
from .intrinsics import loop, reciprocal, round_to
from .launch import Launch, cache_launch
from .memory import check_rows
from .reduction import build_reduction
from .terms import create_tiles

_FLOAT16_MAX = tl.constexpr(torch.finfo(torch.float16).max)
_FORWARD_BLOCK, _BACKWARD_BLOCK = 256, 128
_PROGRAMS_PER_SM = 8  # of the backward kernel, all resident at once


@triton.jit
def _locate_tile(
    tile: tl.tensor,
    group: tl.tensor,
    row_count: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The 64-bit offset of a tile, the offsets within it, and which of them are in bounds."""
    WIDTH: tl.constexpr = GROUP_SIZE // VECTOR
    start = tl.cast(tile, tl.int64) * BLOCK
    row_start, j = start // WIDTH, (start % WIDTH).to(tl.int32) + tl.arange(0, BLOCK)[:, None]
    n = j // WIDTH
    offsets = (j + n * ((GROUPS - 1) * WIDTH)) * VECTOR + tl.arange(0, VECTOR)[None, :]
    return (row_start * GROUPS + group) * GROUP_SIZE, offsets, check_rows(row_start, n, row_count)


@triton.jit
def _load_coefficients(
    numerator_ptr: tl.tensor, denominator_ptr: tl.tensor, group: tl.tensor, SHARED: tl.constexpr
) -> tl.tuple:
    """The coefficients of P(x) and of the denominator in |x|, from degree 0."""
    a, b = (), (1.0,)  # type: tuple, tuple
    for k in tl.static_range(6):
        a = a + (tl.load(numerator_ptr + (0 if SHARED else group * 6) + k).to(tl.float32),)
    for k in tl.static_range(4):
        b = b + (tl.abs(tl.load(denominator_ptr + group * 4 + k).to(tl.float32)),)
    return a, b


@triton.jit
def _evaluate_polynomial(
    c: tl.tuple, x: tl.tensor, DEGREE: tl.constexpr, DERIVATIVE: tl.constexpr
) -> tl.tensor:
    result = c[DEGREE] * (DEGREE if DERIVATIVE else 1)
    for k in tl.static_range(DEGREE - 1, 0 if DERIVATIVE else -1, -1):
        result = result * x + c[k] * (k if DERIVATIVE else 1)
    return result


@triton.jit
def _evaluate_rational(x: tl.tensor, a: tl.tuple, b: tl.tuple, LIMIT: tl.constexpr) -> tl.tuple:
    """x within ±LIMIT, the ratio there, 1 / denominator, and the factor that extends the ratio."""
    clamped, scale = x.to(tl.float32), 1.0
    if x.dtype != tl.float16:
        scale = tl.maximum(tl.abs(clamped) * (1 / LIMIT), 1.0)
        clamped = tl.clamp(clamped, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    inverse = reciprocal(_evaluate_polynomial(b, tl.abs(clamped), 4, False))
    return clamped, _evaluate_polynomial(a, clamped, 5, False) * inverse, inverse, scale


@triton.jit(do_not_specialize=["row_count"])
def rational_forward_kernel(
    x_ptr: tl.tensor,
    numerator_ptr: tl.tensor,
    denominator_ptr: tl.tensor,
    y_ptr: tl.tensor,
    row_count: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SHARED: tl.constexpr,
    LIMIT: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    start, offsets, in_bounds = _locate_tile(
        tile, group, row_count, GROUPS, GROUP_SIZE, VECTOR, BLOCK
    )
    x = tl.load(x_ptr + start + offsets, in_bounds, other=0.0)
    a, b = _load_coefficients(numerator_ptr, denominator_ptr, group, SHARED)
    _, ratio, _, scale = _evaluate_rational(x, a, b, LIMIT)
    y = ratio * scale
    if x.dtype == tl.float16:
        y = tl.clamp(y, -_FLOAT16_MAX, _FLOAT16_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(y_ptr + start + offsets, round_to(y, x.dtype), in_bounds)


@triton.jit
def _add_moments(sums: tl.tuple, weight: tl.tensor, powers: tl.tuple) -> tl.tuple:
    """Each vector belongs to one thread, so these sums stay in its registers."""
    updated = ()  # type: tuple
    for k in tl.static_range(len(sums)):
        updated = updated + (sums[k] + tl.sum(weight * powers[k], 1, keep_dims=True),)
    return updated


@triton.jit(do_not_specialize=["row_count", "tile_count"])
def rational_backward_kernel(
    x_ptr: tl.tensor,
    numerator_ptr: tl.tensor,
    denominator_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    numerator_partials_ptr: tl.tensor,
    denominator_partials_ptr: tl.tensor,
    row_count: tl.tensor,
    tile_count: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SHARED: tl.constexpr,
    LIMIT: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes one row of each matrix of partial sums. Any output may be None."""
    program = tl.program_id(0)
    group = program % GROUPS
    a, b = _load_coefficients(numerator_ptr, denominator_ptr, group, SHARED)
    grad_a, grad_b = create_tiles(6, BLOCK, 1), create_tiles(4, BLOCK, 1)
    for tile in loop(program // GROUPS, tile_count, tl.num_programs(0) // GROUPS, num_stages=3):
        start, offsets, in_bounds = _locate_tile(
            tile, group, row_count, GROUPS, GROUP_SIZE, VECTOR, BLOCK
        )
        x = tl.load(x_ptr + start + offsets, in_bounds, other=0.0)
        grad = tl.load(grad_y_ptr + start + offsets, in_bounds, other=0.0).to(tl.float32)
        u, ratio, inverse, scale = _evaluate_rational(x, a, b, LIMIT)
        if x.dtype == tl.float16:
            grad = tl.where(tl.abs(ratio) > _FLOAT16_MAX, 0.0, grad)
        if grad_x_ptr is not None:
            signed_ratio = tl.where(u < 0, -ratio, ratio)
            slope = _evaluate_polynomial(a, u, 5, True)
            slope = (slope - signed_ratio * _evaluate_polynomial(b, tl.abs(u), 4, True)) * inverse
            if x.dtype != tl.float16:
                slope = tl.where(scale > 1, signed_ratio * (1 / LIMIT), slope)
            tl.store(grad_x_ptr + start + offsets, round_to(grad * slope, x.dtype), in_bounds)
        weight, u2 = grad * scale * inverse, u * u
        u3, u4 = u2 * u, u2 * u2
        if numerator_partials_ptr is not None:
            grad_a = _add_moments(grad_a, weight, (1.0, u, u2, u3, u4, u4 * u))
        if denominator_partials_ptr is not None:
            grad_b = _add_moments(grad_b, weight * ratio, (tl.abs(u), u2, tl.abs(u3), u4))
    if numerator_partials_ptr is not None:
        for k in tl.static_range(6):
            tl.store(numerator_partials_ptr + program * 6 + k, tl.sum(grad_a[k]))
    if denominator_partials_ptr is not None:
        for k in tl.static_range(4):
            sign = tl.where(tl.load(denominator_ptr + group * 4 + k).to(tl.float32) < 0, 1.0, -1.0)
            tl.store(denominator_partials_ptr + program * 4 + k, sign * tl.sum(grad_b[k]))


@cache_launch
def _build_launches(
    device: torch.device,
    shape: tuple[int, int],
    item_size: int,
    groups: int,
    is_shared: bool,
    limit: float,
) -> tuple[Launch, Launch]:
    row_count, group_size = shape[0], shape[1] // groups
    vector_size = math.gcd(group_size, 16 // item_size)
    vector_count = row_count * group_size // vector_size
    arguments = {
        "row_count": row_count,
        "GROUPS": groups,
        "GROUP_SIZE": group_size,
        "SHARED": is_shared,
        "LIMIT": limit,
        "VECTOR": vector_size,
    }
    grid = (groups * cdiv(vector_count, _FORWARD_BLOCK),)
    forward = Launch(rational_forward_kernel, device, grid, None, BLOCK=_FORWARD_BLOCK, **arguments)
    tile_count = cdiv(vector_count, _BACKWARD_BLOCK)
    program_count = _PROGRAMS_PER_SM * get_device_properties(device).sm_count
    grid = (groups * split_rows(tile_count, program_count // groups, 10 * groups),)
    arguments |= {"tile_count": tile_count, "BLOCK": _BACKWARD_BLOCK}
    return forward, Launch(rational_backward_kernel, device, grid, None, **arguments)


def _get_launches(
    x: Tensor, numerator: Tensor, denominator: Tensor, limit: float
) -> tuple[Launch, Launch]:
    groups, is_shared = denominator.shape[0], numerator.shape[0] == 1
    shape = (x.numel() // x.shape[-1], x.shape[-1])
    return _build_launches(x.device, shape, x.itemsize, groups, is_shared, limit)


def launch_rational_forward(
    x: Tensor, numerator: Tensor, denominator: Tensor, limit: float
) -> Tensor:
    """The tensors are contiguous, and x is not empty. Beyond ±limit, y is proportional to x."""
    y = torch.empty_like(x)
    _get_launches(x, numerator, denominator, limit)[0](x, numerator, denominator, y)
    return y


def launch_rational_backward(
    tensors: list[Tensor], grad_y: Tensor, flags: list[bool], limit: float
) -> list[Tensor | None]:
    """The gradient of each of x, numerator and denominator whose flag is set."""
    x, numerator, denominator = tensors
    launch = _get_launches(x, numerator, denominator, limit)[1]
    gradients = [
        torch.empty_like(t) if flag else None for t, flag in zip(tensors, flags, strict=True)
    ]
    partials = [
        t if t is None else t.new_empty(launch.grid[0], t.shape[1], dtype=torch.float32)
        for t in gradients[1:]
    ]
    launch(*tensors, grad_y, gradients[0], *partials)
    pairs = zip(partials, gradients[1:], strict=True)
    jobs = tuple([(rows, total) for rows, total in pairs if rows is not None and total is not None])
    if jobs:
        shapes = tuple([(rows.numel() // total.numel(), total.numel()) for rows, total in jobs])
        build_reduction(x.device, shapes, None)(jobs, None)
    return gradients
