"""Prepares the operands of the matmuls: the weights, the basis's constants and grad_y."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.operands import Operands
from ..utils.problem import ALIGNMENT, Problem, cdiv, round_up
from .intrinsics import loop
from .launch import Launch, cache_launch
from .matmul import load_parts, store_parts
from .memory import check_rows, load_edge_mask, load_weights, store_row_sums

TILE_OUT, TILE_IN = tl.constexpr(16), tl.constexpr(128)
GRAD_TILE_ROWS, GRAD_TILE_OUT = tl.constexpr(64), tl.constexpr(64)


class WeightLayout(NamedTuple):
    """The offset of weight (o, plane, i) in a packed buffer is

    o · out_stride + plane · plane_stride + i // block_in · tile_stride + i % block_in
    """

    padded_out: int
    padded_in: int
    out_stride: int
    plane_stride: int
    tile_stride: int
    part_stride: int
    tail_size: int  # zeros after the last plane


class WeightPacking(NamedTuple):
    layout: WeightLayout
    block_in: int
    part_order: str


class GradientPacking(NamedTuple):
    row_count: int
    strides: tuple[int, ...]  # of grad_y
    part_order: str  # the parts of a row lie side by side, each padded to ALIGNMENT
    split_count: int  # of the bias gradient
    accumulate: bool


def count_weight_tiles(plane_count: int, out_features: int, in_features: int) -> int:
    return plane_count * cdiv(out_features, TILE_OUT.value) * cdiv(in_features, TILE_IN.value)


def get_weight_arguments(problem: Problem, packing: WeightPacking | None) -> tuple[int, dict]:
    """The number of programs and the static arguments for `pack_weight_tile`."""
    if packing is None:
        return 0, {"weight_layout": None, "PACKED_BLOCK_I": None, "WEIGHT_PARTS": None}
    layout = packing.layout
    plane_count = problem.plane_count + (layout.tail_size > 0)
    return count_weight_tiles(plane_count, layout.padded_out, layout.padded_in), {
        "weight_layout": layout,
        "PACKED_BLOCK_I": packing.block_in,
        "WEIGHT_PARTS": packing.part_order,
    }


@triton.jit
def locate_weight_tile(
    program: tl.tensor, out_features: tl.tensor, in_features: tl.tensor
) -> tl.tuple:
    """The plane, outputs and inputs of one of the tiles that `count_weight_tiles` counts."""
    in_tiles, out_tiles = tl.cdiv(in_features, TILE_IN), tl.cdiv(out_features, TILE_OUT)
    i = program % in_tiles * TILE_IN + tl.arange(0, TILE_IN)[None, :]
    o = program // in_tiles % out_tiles * TILE_OUT + tl.arange(0, TILE_OUT)[:, None]
    return program // in_tiles // out_tiles, o, i


@triton.jit
def pack_weight_tile(
    operands: tl.tuple,
    packed_ptr: tl.tensor,
    program: tl.tensor,
    shape: tl.tuple,
    layout: tl.tuple,
    DIMWISE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_I: tl.constexpr,
    PART_ORDER: tl.constexpr,
) -> None:
    """Casts, pads and masks the weights. An edge-wise base weight becomes the last plane."""
    out_features, term_count, in_features = shape
    plane_count = 1 if DIMWISE else term_count
    m, o, i = locate_weight_tile(program, layout.padded_out, layout.padded_in)
    in_bounds = (o < out_features) & (i < in_features)
    is_active = load_edge_mask(operands.mask, o, i, in_bounds, in_features)
    pointers = operands.weight + ((o * plane_count + m) * in_features + i)
    weights = load_weights(pointers, in_bounds & (m < plane_count), is_active).to(tl.float32)
    if not DIMWISE and operands.base_weight is not None:
        if m == plane_count:
            base_pointers = operands.base_weight + (o * in_features + i)
            weights = load_weights(base_pointers, in_bounds, is_active).to(tl.float32)
        plane_count += 1
    is_stored = (o < layout.padded_out) & (i < layout.padded_in) & (m < plane_count)
    is_stored |= (o < layout.padded_out) & (i < layout.tail_size) & (m == plane_count)
    packed_ptr += o.to(tl.int64) * layout.out_stride + m.to(tl.int64) * layout.plane_stride
    packed_ptr += (i // BLOCK_I).to(tl.int64) * layout.tile_stride + i % BLOCK_I
    store_parts(packed_ptr, layout.part_stride, weights, is_stored, PRECISION, PART_ORDER)


@triton.jit
def _pack_constants(
    parameters: tl.tuple,
    table_ptr: tl.tensor,
    program: tl.tensor,
    shape: tl.tuple,
    BASIS: tl.constexpr,
) -> None:
    """table is (steps, groups of 4 constants, in padded to TILE_IN, 4)."""
    _, term_count, in_features = shape
    in_tiles = tl.cdiv(in_features, TILE_IN)
    step, i = program // in_tiles, program % in_tiles * TILE_IN + tl.arange(0, TILE_IN)[None, :]
    c = BASIS.prepare(parameters, tl.minimum(step, term_count + BASIS.warm_up - 1), i)
    tl.static_assert(len(c) == BASIS.constant_count, "expected `constants` values from `prepare`")
    for k in tl.static_range(len(c)):
        row = step * ((len(c) + 3) // 4) + k // 4
        tl.store(table_ptr + (row * (in_tiles * TILE_IN) + i) * 4 + k % 4, c[k])


@triton.jit
def locate_table(table_ptr: tl.tensor, in_features: tl.tensor, BASIS: tl.constexpr) -> tl.tuple:
    """The table as the `parameters` of `load_constants`: (pointer, stride) for each constant."""
    row_size = tl.cdiv(in_features, TILE_IN) * (TILE_IN * 4)
    table = ()  # type: tuple
    for k in tl.static_range(tl.constexpr(BASIS.constant_count)):
        stride = (BASIS.constant_count + 3) // 4 * row_size
        table = table + ((table_ptr + k // 4 * row_size, stride),)
    return table


@triton.jit
def _load_group(ptr: tl.tensor, i: tl.tensor) -> tl.tuple:
    """Four constants of each feature in one vector load, each with the shape of i."""
    group = tl.load(ptr + (tl.reshape(i, (i.numel,))[:, None] * 4 + tl.arange(0, 4)[None, :]))
    even, odd = tl.split(tl.reshape(group, (i.shape[0], i.shape[1], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def load_constants(table: tl.tuple, step: tl.tensor, i: tl.tensor) -> tl.tuple:
    """Replaces the `prepare` function of a basis whose constants are in a table."""
    c = ()  # type: tuple
    for k in tl.static_range(len(table)):
        if k % 4 == 0:
            group = _load_group(table[k][0] + step * table[k][1], i)
        c = c + (group[k % 4],)
    return c


@triton.jit
def _pack_gradient(
    pointers: tl.tuple,
    program: tl.tensor,
    sizes: tl.tuple,
    out_features: tl.tensor,
    PRECISION: tl.constexpr,
    PART_ORDER: tl.constexpr,
) -> None:
    grad_y_ptr, packed_ptr, grad_bias_ptr = pointers
    row_count, row_stride, column_stride, split_count, accumulate = sizes
    out_tiles, width = tl.cdiv(out_features, GRAD_TILE_OUT), tl.cdiv(out_features, 16) * 16
    split, n = program // out_tiles, tl.arange(0, GRAD_TILE_ROWS)[:, None]
    o = program % out_tiles * GRAD_TILE_OUT + tl.arange(0, GRAD_TILE_OUT)[None, :]
    sums = tl.full((GRAD_TILE_ROWS, GRAD_TILE_OUT), 0, tl.float32)
    tile_count = tl.cdiv(tl.cast(row_count, tl.int64), GRAD_TILE_ROWS).to(tl.int32)
    for tile in loop(split, tile_count, split_count):
        row_start = tl.cast(tile, tl.int64) * GRAD_TILE_ROWS
        is_row = check_rows(row_start, n, row_count)
        source = grad_y_ptr + (row_start + n) * row_stride + o.to(tl.int64) * column_stride
        grad_y = tl.load(source, is_row & (o < out_features), other=0.0).to(tl.float32)
        sums += grad_y
        if packed_ptr is not None:
            destination = packed_ptr + (row_start + n) * (len(PART_ORDER) * width) + o
            store_parts(destination, width, grad_y, is_row & (o < width), PRECISION, PART_ORDER)
    store_row_sums(grad_bias_ptr, 0, 1, sums, (split, o, out_features, accumulate != 0), 0)


@triton.jit
def load_packed_gradient(
    ptr: tl.tensor,
    row_start: tl.tensor,
    n: tl.tensor,
    o: tl.tensor,
    shape: tl.tuple,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The high and low parts of a tile of grad_y, which has `shape` before packing."""
    width = tl.cdiv(shape[1], 16) * 16
    row_stride = 2 * width if PRECISION == "float32" else width
    pointers = ptr + row_start * row_stride + (n * row_stride + o)
    return load_parts(pointers, width, check_rows(row_start, n, shape[0]) & (o < width), PRECISION)


@triton.jit(
    do_not_specialize=["row_count", "split_count", "accumulate", "grad_programs", "weight_programs"]
)
def pack_kernel(
    operands: tl.tuple,
    packed_weights_ptr: tl.tensor,
    table_ptr: tl.tensor,
    grad_pointers: tl.tuple,
    shape: tl.tuple,
    weight_layout: tl.tuple,
    row_count: tl.tensor,
    grad_strides: tl.tuple,
    split_count: tl.tensor,
    accumulate: tl.tensor,
    grad_programs: tl.tensor,
    weight_programs: tl.tensor,
    BASIS: tl.constexpr,
    DIMWISE: tl.constexpr,
    PRECISION: tl.constexpr,
    PACKED_BLOCK_I: tl.constexpr,
    WEIGHT_PARTS: tl.constexpr,
    GRAD_PARTS: tl.constexpr,
) -> None:
    """Three optional jobs on consecutive ranges of programs: grad_y, the weights, the table."""
    program = tl.program_id(0)
    if program < grad_programs:
        if GRAD_PARTS is not None:
            sizes = (row_count, grad_strides[0], grad_strides[1], split_count, accumulate)
            _pack_gradient(grad_pointers, program, sizes, shape[0], PRECISION, GRAD_PARTS)
    elif program < grad_programs + weight_programs:
        if packed_weights_ptr is not None:
            pack_weight_tile(
                operands, packed_weights_ptr, program - grad_programs, shape, weight_layout,
                DIMWISE, PRECISION, PACKED_BLOCK_I, WEIGHT_PARTS,
            )  # fmt: skip
    elif table_ptr is not None:
        program -= grad_programs + weight_programs
        _pack_constants(operands.parameters, table_ptr, program, shape, BASIS)


@cache_launch
def _build_launch(
    problem: Problem, weights: WeightPacking | None, step_count: int, grad: GradientPacking | None
) -> Launch:
    weight_programs, weight_arguments = get_weight_arguments(problem, weights)
    grad_programs = (
        grad.split_count * cdiv(problem.out_features, GRAD_TILE_OUT.value) if grad else 0
    )
    table_programs = step_count * cdiv(problem.in_features, TILE_IN.value)
    return Launch(
        pack_kernel,
        problem.device,
        (grad_programs + weight_programs + table_programs,),
        shape=(problem.out_features, problem.term_count, problem.in_features),
        row_count=grad.row_count if grad else 0,
        grad_strides=grad and grad.strides,
        split_count=grad.split_count if grad else 0,
        accumulate=int(grad.accumulate) if grad else 0,
        grad_programs=grad_programs,
        weight_programs=weight_programs,
        BASIS=problem.kernel_basis.functions if step_count else None,
        DIMWISE=problem.is_dimwise,
        PRECISION=problem.precision,
        GRAD_PARTS=grad and grad.part_order,
        **weight_arguments,
    )


def launch_pack(
    problem: Problem,
    operands: Operands,
    *,
    weights: tuple[WeightPacking, Tensor] | None = None,
    table: Tensor | None = None,
    grad: tuple[GradientPacking, Tensor, Tensor | None, Tensor | None] | None = None,
) -> None:
    """`grad` is (its description, grad_y, the packed copy, the partial sums of grad_bias)."""
    step_count = 0 if table is None else table.shape[0]
    launch = _build_launch(problem, weights and weights[0], step_count, grad and grad[0])
    launch(operands, weights and weights[1], table, grad and grad[1:])


def allocate_table(problem: Problem, term_multiple: int = 1) -> Tensor:
    functions = problem.kernel_basis.functions
    step_count = functions.warm_up + round_up(problem.term_count, term_multiple)
    width = round_up(problem.in_features, TILE_IN.value)
    shape = (step_count, cdiv(max(functions.constant_count, 1), 4), width, 4)
    return torch.empty(shape, dtype=torch.float32, device=problem.device)


def count_gradient_splits(problem: Problem, row_count: int) -> int:
    assert problem.properties is not None
    out_tiles = cdiv(problem.out_features, GRAD_TILE_OUT.value)
    target_count = cdiv(6 * problem.properties.sm_count, out_tiles)
    return min(cdiv(row_count, GRAD_TILE_ROWS.value), target_count)


def is_packed(problem: Problem, grad_y: Tensor) -> bool:
    """Whether grad_y can be a matmul operand as it is."""
    is_half = problem.precision in ("bfloat16", "float16")
    return is_half and problem.out_features % ALIGNMENT == 0 and grad_y.is_contiguous()
