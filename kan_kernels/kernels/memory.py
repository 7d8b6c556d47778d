"""Loads and stores that the kernels share. Indices broadcast, so a tile can be transposed.

The first row of a tile has a 64-bit offset. The size limits keep offsets within a tile in 32 bits.
"""

import triton
import triton.language as tl

from .intrinsics import round_to


@triton.jit
def check_rows(row_start: tl.tensor, n: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    return n < tl.minimum(row_count - tl.cast(row_start, tl.int64), 1 << 20).to(tl.int32)


@triton.jit
def locate_rows(
    ptr: tl.tensor, row_start: tl.tensor, n: tl.tensor, column: tl.tensor, shape: tl.tuple
) -> tl.tuple:
    """Pointers to rows row_start + n of a contiguous matrix, and which of them are in bounds."""
    row_count, width = shape
    pointers = ptr + tl.cast(row_start, tl.int64) * width + (n * width + column)
    return pointers, check_rows(row_start, n, row_count) & (column < width)


@triton.jit
def load_rows(
    ptr: tl.tensor, row_start: tl.tensor, n: tl.tensor, column: tl.tensor, shape: tl.tuple
) -> tl.tensor:
    pointers, in_bounds = locate_rows(ptr, row_start, n, column, shape)
    return tl.load(pointers, in_bounds, other=0.0)


@triton.jit
def store_rows(
    ptr: tl.tensor,
    row_start: tl.tensor,
    n: tl.tensor,
    column: tl.tensor,
    shape: tl.tuple,
    values: tl.tensor,
) -> None:
    pointers, in_bounds = locate_rows(ptr, row_start, n, column, shape)
    tl.store(pointers, round_to(values, ptr.dtype.element_ty), in_bounds)


@triton.jit
def store_outputs(
    y_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    row_start: tl.tensor,
    n: tl.tensor,
    o: tl.tensor,
    shape: tl.tuple,
    y: tl.tensor,
) -> None:
    """Into y[split], where the split is the second grid axis. The first split adds the bias."""
    split = tl.program_id(1)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + o, (o < shape[1]) & (split == 0), other=0.0).to(tl.float32)
    store_rows(y_ptr + split.to(tl.int64) * shape[0] * shape[1], row_start, n, o, shape, y)


@triton.jit
def load_edge_mask(
    mask_ptr: tl.tensor, o: tl.tensor, i: tl.tensor, in_bounds: tl.tensor, in_features: tl.tensor
) -> tl.tensor:
    """Which edges are in bounds and not pruned."""
    if mask_ptr is not None:
        in_bounds &= tl.load(mask_ptr + (o * in_features + i), in_bounds, other=0) != 0
    return in_bounds


@triton.jit
def load_weights(pointers: tl.tensor, in_bounds: tl.tensor, is_active: tl.tensor) -> tl.tensor:
    # A load predicated on `is_active` would not be vectorised.
    weights = tl.load(pointers, in_bounds, other=0.0)
    return tl.where(is_active, weights, tl.zeros_like(weights))


@triton.jit
def store_partial(
    pointers: tl.tensor, values: tl.tensor, in_bounds: tl.tensor, accumulate: tl.tensor
) -> None:
    """Into this program's own partial sums."""
    values += tl.load(pointers, in_bounds & accumulate, other=0.0).to(tl.float32)
    tl.store(pointers, round_to(values, pointers.dtype.element_ty), in_bounds)


@triton.jit
def store_row_sums(
    ptr: tl.tensor,
    m: tl.tensor,
    term_count: tl.tensor,
    values: tl.tensor,
    target: tl.tuple,
    AXIS: tl.constexpr,
) -> None:
    """Sums a tile over its rows, which lie along AXIS, into partials[split, m, i] if required."""
    if ptr is not None:
        split, i, width, accumulate = target
        pointers = ptr + (tl.cast(split, tl.int64) * term_count + m) * width + i
        in_bounds = (i < width) & (m < term_count)
        store_partial(pointers, tl.sum(values, AXIS, keep_dims=True), in_bounds, accumulate)


@triton.jit
def store_parameter_gradients(
    partials: tl.tuple,
    m: tl.tensor,
    term_count: tl.tensor,
    grad_term: tl.tensor,
    derivatives: tl.tuple,
    target: tl.tuple,
    AXIS: tl.constexpr,
) -> None:
    # Not len(), which fails in Triton 3.6 on a tuple that holds None.
    for p in tl.static_range(tl.constexpr(partials.__len__())):
        store_row_sums(partials[p], m, term_count, grad_term * derivatives[p + 1], target, AXIS)
