"""The gradients of x and of the basis's parameters, with the derivatives evaluated in registers.

With t = Σ_o W[o, m, i] · grad_y[n, o]:

    grad_x[n, i] = Σ_m t · ∂B/∂x        grad_θ[m, i] = Σ_n t · ∂B/∂θ

Tiles are (features, rows), and a program keeps all outputs of its rows of grad_y in shared memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..utils.problem import KernelConfig, Problem, cdiv
from .activations import evaluate_activation
from .arguments import count_resident_programs, split_rows
from .expand_forward import ScratchLayout
from .fused_forward import get_fused_arguments, get_tile_packing
from .intrinsics import loop, optimization_barrier
from .launch import Launch, cache_launch
from .matmul import create_layout_reference, dot_split, load_parts, match_layout, store_parts
from .memory import check_rows, load_rows, store_parameter_gradients, store_rows
from .packing import load_packed_gradient, locate_table
from .terms import evaluate_term, start_terms


@triton.jit
def _contract(
    pointers: tl.tensor, part_stride: tl.tensor, grad_y: tl.tuple, PRECISION: tl.constexpr
) -> tl.tensor:
    total = tl.full((pointers.shape[0], grad_y[0][0].shape[1]), 0, tl.float32)
    for tile in tl.static_range(len(grad_y)):
        offset = tile * (pointers.shape[0] * pointers.shape[1])
        weights = load_parts(pointers + offset, part_stride, None, PRECISION)
        total = dot_split(weights, grad_y[tile], total, PRECISION)
    return total


@triton.jit
def _store_terms(
    ptr: tl.tensor,
    layout: tl.tuple,
    plane: tl.tensor,
    position: tl.tuple,
    terms: tl.tensor,
    PRECISION: tl.constexpr,
) -> None:
    if ptr is not None:
        row_start, n, i, shape = position
        ptr += row_start * layout.row_stride + plane * layout.plane_stride
        in_bounds = check_rows(row_start, n, shape[0]) & (i < shape[1])
        PARTS: tl.constexpr = "hl" if PRECISION == "float32" else "h"
        pointers = ptr + (n * layout.row_stride + i)
        store_parts(pointers, layout.part_stride, terms, in_bounds, PRECISION, PARTS)


@triton.jit(do_not_specialize=["row_count", "row_tiles", "has_sums"])
def fused_input_gradient_kernel(
    x_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    table_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    partials: tl.tuple,
    scratch_ptr: tl.tensor,
    layout: tl.tuple,
    scratch_layout: tl.tuple,
    has_sums: tl.tensor,
    row_count: tl.tensor,
    row_tiles: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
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
    """Each of `partials` is (splits, terms, in), or None, and holds earlier sums if `has_sums`.

    If there is scratch, it receives the terms.
    """
    in_tiles = tl.cdiv(in_features, BLOCK_I)
    in_tile, split = tl.program_id(0) % in_tiles, tl.program_id(0) // in_tiles
    n, o = tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_O)
    i = in_tile * BLOCK_I + tl.arange(0, BLOCK_I)[:, None]
    w_ptr = packed_ptr + in_tile.to(tl.int64) * layout.tile_stride
    w_offsets = o[None, :] * BLOCK_I + tl.arange(0, BLOCK_I)[:, None]
    table = locate_table(table_ptr, in_features, BASIS)
    reference = create_layout_reference(BLOCK_I, BLOCK_N, PRECISION)
    for tile in loop(split, row_tiles, tl.num_programs(0) // in_tiles, disable_licm=True):
        # Addresses derived from this are recomputed for each tile, rather than kept in registers.
        zero = optimization_barrier(tl.cast(0, tl.int32)) * 16
        row_start, shape = tl.cast(tile, tl.int64) * BLOCK_N, (row_count, in_features + zero)
        x = match_layout(reference, load_rows(x_ptr, row_start, n, i, shape).to(tl.float32))
        grad_y = ()  # type: tuple
        for k in tl.static_range(OUT_TILES):
            outputs, grad_shape = k * BLOCK_O + o[:, None], (row_count, out_features + zero)
            parts = load_packed_gradient(grad_y_ptr, row_start, n, outputs, grad_shape, PRECISION)
            grad_y = grad_y + (parts,)
        grad_x = tl.full(x.shape, 0, tl.float32)
        position = (row_start, n, i, shape)
        if ACTIVATION is not None:
            base, base_slope = evaluate_activation(x, ACTIVATION)
            pointers = w_ptr + (TERM_COUNT + zero) * layout.plane_stride + w_offsets
            grad_base = _contract(pointers, layout.part_stride, grad_y, PRECISION)
            grad_x = grad_base * base_slope
            _store_terms(scratch_ptr, scratch_layout, TERM_COUNT, position, base, PRECISION)
        state = start_terms(x, table, zero, i, BASIS)
        for m in loop(TERM_COUNT, loop_unroll_factor=UNROLL):
            pointers = w_ptr + (m + zero) * layout.plane_stride + w_offsets
            grad_term = _contract(pointers, layout.part_stride, grad_y, PRECISION)
            term, derivatives, state = evaluate_term(x, table, m + zero, i, state, BASIS, True)
            _store_terms(scratch_ptr, scratch_layout, m, position, term, PRECISION)
            grad_x += grad_term * derivatives[0]
            target = (split, i, in_features, (tile > split) | (has_sums != 0))
            store_parameter_gradients(partials, m, TERM_COUNT, grad_term, derivatives, target, 1)
        if grad_x_ptr is not None:
            store_rows(grad_x_ptr, row_start, n, i, shape, grad_x)
        tl.debug_barrier()  # the next tile reads the partial sums back


def count_row_splits(
    problem: Problem, config: KernelConfig, row_count: int, has_partials: bool
) -> int:
    in_tiles = cdiv(problem.in_features, config.block_in)
    return split_rows(
        cdiv(row_count, config.block_rows),
        count_resident_programs(problem, config, 48) // in_tiles,
        has_partials * problem.term_count * problem.in_features,
    )


@cache_launch
def _build_launch(
    problem: Problem,
    config: KernelConfig,
    row_count: int,
    split_count: int,
    has_sums: bool,
    scratch_layout: ScratchLayout | None,
) -> Launch:
    return Launch(
        fused_input_gradient_kernel,
        problem.device,
        (cdiv(problem.in_features, config.block_in) * split_count,),
        config,
        layout=get_tile_packing(problem, config)[0].layout,
        scratch_layout=scratch_layout,
        has_sums=int(has_sums),
        row_tiles=cdiv(row_count, config.block_rows),
        out_features=problem.out_features,
        OUT_TILES=config.out_tiles,
        UNROLL=min(config.unroll, problem.term_count),
        **get_fused_arguments(problem, config) | {"row_count": row_count},
    )


def launch_fused_input_gradient(
    problem: Problem,
    config: KernelConfig,
    x: Tensor,
    packed_weights: Tensor,
    table: Tensor,
    packed_grad_y: Tensor,
    grad_x: Tensor | None,
    partials: tuple[Tensor | None, ...],
    *,
    split_count: int,
    has_sums: bool = False,
    scratch: tuple[Tensor, ScratchLayout] | None = None,
) -> None:
    buffer, layout = scratch or (None, None)
    launch = _build_launch(problem, config, x.shape[0], split_count, has_sums, layout)
    launch(x, packed_weights, table, packed_grad_y, grad_x, partials, buffer)
