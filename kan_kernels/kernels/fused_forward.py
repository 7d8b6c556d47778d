"""y[n, o] = Σ_m Σ_i W[o, m, i] · B_m(x[n, i]), with the terms evaluated in registers."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..utils.operands import Operands
from ..utils.problem import KernelConfig, Problem, cdiv, round_up
from .activations import evaluate_activation
from .arguments import allocate_parts, get_common_arguments, get_part_order, split_inputs
from .intrinsics import loop
from .launch import Launch, cache_launch
from .matmul import (
    create_layout_reference,
    dot_split,
    load_parts,
    match_layout,
    split_operand,
    wait_for_matmuls,
)
from .memory import load_rows, store_outputs
from .packing import (
    WeightLayout,
    WeightPacking,
    allocate_table,
    launch_pack,
    load_constants,
    locate_table,
)
from .reduction import allocate_outputs, sum_outputs
from .terms import create_tiles, evaluate_term, start_terms


def get_fused_arguments(
    problem: Problem, config: KernelConfig, prepare: Any = load_constants
) -> dict[str, Any]:
    return get_common_arguments(problem, config) | {
        "row_count": problem.row_count,
        "BASIS": problem.kernel_basis.functions._replace(prepare=prepare),
        "TERM_COUNT": problem.term_count,
        "BLOCK_O": config.block_out,
    }


@cache_launch
def get_tile_packing(problem: Problem, config: KernelConfig) -> tuple[WeightPacking, int]:
    """Weights as (in tiles, planes, parts, padded out, block_in), and their number."""
    part_order, block_in = get_part_order(problem, "hl"), config.block_in
    padded_out = round_up(problem.out_features, config.block_out * config.out_tiles)
    in_tiles, part_stride = cdiv(problem.in_features, block_in), padded_out * block_in
    plane_stride = len(part_order) * part_stride
    tile_stride = problem.plane_count * plane_stride
    layout = WeightLayout(
        padded_out, in_tiles * block_in, block_in, plane_stride, tile_stride, part_stride, 0
    )
    return WeightPacking(layout, block_in, part_order), in_tiles * tile_stride


@triton.jit
def _contract(
    totals: tl.tuple,
    terms: tl.tensor,
    pointers: tl.tensor,
    part_stride: tl.tensor,
    PRECISION: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tuple:
    """Adds terms @ W to each output tile."""
    left, results = split_operand(terms, PRECISION), ()  # type: tuple, tuple
    for tile in tl.static_range(len(totals)):
        offset = tile * (pointers.shape[0] * pointers.shape[1])
        weights = load_parts(pointers + offset, part_stride, None, PRECISION)
        total = dot_split(left, weights, totals[tile], PRECISION)
        if WAIT and tile == len(totals) - 1:
            total = wait_for_matmuls(total)
        results = results + (total,)
    return results


@triton.jit(do_not_specialize=["row_count", "tiles_per_split"])
def fused_forward_kernel(
    x_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    table_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    layout: tl.tuple,
    row_count: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    tiles_per_split: tl.tensor,
    BASIS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TERM_COUNT: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_I: tl.constexpr,
    BLOCK_O: tl.constexpr,
    OUT_TILES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """x (rows, in) -> y (splits, rows, out), where the second grid axis splits the inputs."""
    out_groups = tl.cdiv(out_features, OUT_TILES * BLOCK_O)
    row_start = (tl.program_id(0) // out_groups).to(tl.int64) * BLOCK_N
    o = tl.program_id(0) % out_groups * (OUT_TILES * BLOCK_O) + tl.arange(0, BLOCK_O)[None, :]
    n, offset = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_I)
    table = locate_table(table_ptr, in_features, BASIS)
    reference = create_layout_reference(BLOCK_N, BLOCK_I, PRECISION)
    y = create_tiles(OUT_TILES, BLOCK_N, BLOCK_O)
    start = tl.program_id(1) * tiles_per_split
    for tile in loop(start, tl.minimum(start + tiles_per_split, tl.cdiv(in_features, BLOCK_I))):
        i = tile * BLOCK_I + offset[None, :]
        x = load_rows(x_ptr, row_start, n, i, (row_count, in_features))
        x = match_layout(reference, x.to(tl.float32))
        w_ptr = packed_ptr + tl.cast(tile, tl.int64) * layout.tile_stride
        w_offsets = o * BLOCK_I + offset[:, None]
        # Tensor cores truncate as they accumulate, so in float32 each input tile starts from zero.
        totals = create_tiles(OUT_TILES, BLOCK_N, BLOCK_O) if PRECISION == "float32" else y
        state = start_terms(x, table, 0, i, BASIS)
        for m in loop(TERM_COUNT, loop_unroll_factor=UNROLL):
            term, _, state = evaluate_term(x, table, m, i, state, BASIS, False)
            totals = _contract(
                totals, term, w_ptr + m * layout.plane_stride + w_offsets, layout.part_stride,
                PRECISION, UNROLL < TERM_COUNT or ACTIVATION is None,
            )  # fmt: skip
        if ACTIVATION is not None:
            base = evaluate_activation(x, ACTIVATION)[0]
            pointers = w_ptr + TERM_COUNT * layout.plane_stride + w_offsets
            totals = _contract(totals, base, pointers, layout.part_stride, PRECISION, True)
        if PRECISION == "float32":
            sums = ()  # type: tuple
            for k in tl.static_range(OUT_TILES):
                sums = sums + (y[k] + totals[k],)
            totals = sums
        y = totals
    shape = (row_count, out_features)
    for k in tl.static_range(OUT_TILES):
        store_outputs(y_ptr, bias_ptr, row_start, n, o + k * BLOCK_O, shape, y[k])


@cache_launch
def _build_launch(problem: Problem, config: KernelConfig) -> Launch:
    out_groups = cdiv(problem.out_features, config.block_out * config.out_tiles)
    program_count = cdiv(problem.row_count, config.block_rows) * out_groups
    split_count, tiles_per_split = split_inputs(problem, config, program_count)
    return Launch(
        fused_forward_kernel,
        problem.device,
        (program_count, split_count),
        config,
        layout=get_tile_packing(problem, config)[0].layout,
        out_features=problem.out_features,
        tiles_per_split=tiles_per_split,
        OUT_TILES=config.out_tiles,
        UNROLL=min(config.unroll, problem.term_count),
        **get_fused_arguments(problem, config),
    )


def launch_fused_forward(problem: Problem, config: KernelConfig, operands: Operands) -> Tensor:
    packing, size = get_tile_packing(problem, config)
    packed, table = allocate_parts(problem, size), allocate_table(problem)
    launch_pack(problem, operands, weights=(packing, packed), table=table)
    launch = _build_launch(problem, config)
    y = allocate_outputs(problem, launch.grid[1])
    launch(operands.x, packed, table, operands.bias, y)
    return sum_outputs(problem, y)
