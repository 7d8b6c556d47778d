"""grad_W[o, m, i] = Σ_n B_m(x[n, i]) · grad_y[n, o], with the terms evaluated in registers.

A program has one accumulator for each of GROUP_SIZE consecutive terms, which share their loads
and their recurrence. The base weight and the bias form one more group.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..utils.operands import Operands
from ..utils.problem import KernelConfig, Problem, cdiv
from .activations import evaluate_activation
from .arguments import count_resident_programs, split_rows
from .fused_forward import get_fused_arguments
from .intrinsics import loop
from .launch import Launch, cache_launch
from .matmul import (
    accumulate_matmul,
    create_layout_reference,
    dot_split,
    match_layout,
    split_operand,
)
from .memory import load_edge_mask, load_rows
from .packing import load_constants, load_packed_gradient, locate_table
from .reduction import GradientBuffers
from .terms import create_tiles, evaluate_term, start_terms


@triton.jit
def _select_constants(constants: tl.tuple, step: tl.constexpr, i: tl.tensor) -> tl.tuple:
    """Replaces the `prepare` function of the basis, for constants that stay in registers."""
    return constants[step]


@triton.jit
def _sum_rows(
    sources: tl.tuple,
    sizes: tl.tuple,
    first_term: tl.tensor,
    i: tl.tensor,
    o: tl.tensor,
    BASIS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COUNT: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """For COUNT terms of BASIS, or without one for the activation, if any, and the constant 1."""
    x_ptr, table, grad_y_ptr = sources
    row_count, row_tiles, in_features, out_features = sizes
    n = tl.arange(0, BLOCK_N)
    reference = create_layout_reference(i.shape[0], BLOCK_N, PRECISION)
    totals, constants = create_tiles(COUNT, i.shape[0], o.shape[1]), ()  # type: tuple, tuple
    if BASIS is not None:
        for step in tl.static_range(tl.constexpr(BASIS.warm_up + COUNT)):
            constants = constants + (load_constants(table, first_term + step, i),)
    for tile in loop(tl.program_id(1), row_tiles, tl.num_programs(1)):
        row_start, shape = tl.cast(tile, tl.int64) * BLOCK_N, (row_count, out_features)
        grad_y = load_packed_gradient(grad_y_ptr, row_start, n[:, None], o, shape, PRECISION)
        x = load_rows(x_ptr, row_start, n[None, :], i, (row_count, in_features))
        x = match_layout(reference, x.to(tl.float32))
        if BASIS is not None:
            state = start_terms(x, constants, 0, i, BASIS)
            if not BASIS.is_local:
                for m in loop(first_term):
                    state = BASIS.step(x, load_constants(table, m, i), state)[2]
        updated = ()  # type: tuple
        for k in tl.static_range(COUNT):
            if BASIS is not None:
                term, _, state = evaluate_term(x, constants, k, i, state, BASIS, False)
            elif k < COUNT - 1:
                term = evaluate_activation(x, ACTIVATION)[0]
            else:
                term = tl.full(x.shape, 1, tl.float32)
            left = split_operand(term, PRECISION)
            if PRECISION == "float32" or k == COUNT - 1:
                total = accumulate_matmul(totals[k], left, grad_y, PRECISION)
            else:  # the wait for the last matmul covers this one
                total = dot_split(left, grad_y, totals[k], PRECISION)
            updated = updated + (total,)
        totals = updated
    return totals


@triton.jit(do_not_specialize=["row_count", "row_tiles"])
def fused_weight_gradient_kernel(
    x_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    table_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_base_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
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
    GROUP_SIZE: tl.constexpr,
) -> None:
    """The results are partial sums over the rows of each split, which is the second grid axis."""
    TERM_GROUPS: tl.constexpr = (TERM_COUNT + GROUP_SIZE - 1) // GROUP_SIZE
    group, tile = tl.program_id(0) % (TERM_GROUPS + 1), tl.program_id(0) // (TERM_GROUPS + 1)
    in_tiles, split = tl.cdiv(in_features, BLOCK_I), tl.program_id(1).to(tl.int64)
    i = tile % in_tiles * BLOCK_I + tl.arange(0, BLOCK_I)[:, None]
    o = tile // in_tiles * BLOCK_O + tl.arange(0, BLOCK_O)[None, :]
    sources = (x_ptr, locate_table(table_ptr, in_features, BASIS), grad_y_ptr)
    sizes = (row_count, row_tiles, in_features, out_features)
    in_bounds, edge_count = (o < out_features) & (i < in_features), out_features * in_features
    if group < TERM_GROUPS:
        if grad_weight_ptr is not None:
            m = group * GROUP_SIZE
            totals = _sum_rows(sources, sizes, m, i, o, BASIS, None, GROUP_SIZE, PRECISION, BLOCK_N)
            is_active = load_edge_mask(mask_ptr, o, i, in_bounds, in_features)
            pointers = grad_weight_ptr + split * edge_count * TERM_COUNT
            pointers += (o * TERM_COUNT + m) * in_features + i
            for k in tl.static_range(GROUP_SIZE):
                values = tl.where(is_active, totals[k], 0.0)
                tl.store(pointers + k * in_features, values, in_bounds & (m + k < TERM_COUNT))
    elif grad_base_ptr is not None or grad_bias_ptr is not None:
        COUNT: tl.constexpr = 1 if grad_base_ptr is None else 2
        sums = _sum_rows(sources, sizes, 0, i, o, None, ACTIVATION, COUNT, PRECISION, BLOCK_N)
        if grad_base_ptr is not None:
            grad_base = tl.where(
                load_edge_mask(mask_ptr, o, i, in_bounds, in_features), sums[0], 0.0
            )
            tl.store(
                grad_base_ptr + split * edge_count + (o * in_features + i), grad_base, in_bounds
            )
        if grad_bias_ptr is not None:  # every row of that tile holds the same sums
            bias_pointers = grad_bias_ptr + split * out_features + (o + 0 * i)
            tl.store(bias_pointers, sums[COUNT - 1], (o < out_features) & (i == 0))


@cache_launch
def _build_launch(problem: Problem, config: KernelConfig) -> Launch:
    group_size = min(config.unroll, problem.term_count)
    row_tiles = cdiv(problem.row_count, config.block_rows)
    tile_count = cdiv(problem.in_features, config.block_in)
    tile_count *= cdiv(problem.out_features, config.block_out)
    program_count = tile_count * (cdiv(problem.term_count, group_size) + 1)
    target_count = count_resident_programs(problem, config, 8 * config.out_tiles) // program_count
    partial_size = problem.plane_count * problem.out_features * problem.in_features // 4
    return Launch(
        fused_weight_gradient_kernel,
        problem.device,
        (program_count, split_rows(row_tiles, target_count, partial_size + 1)),
        config,
        row_tiles=row_tiles,
        out_features=problem.out_features,
        GROUP_SIZE=group_size,
        **get_fused_arguments(problem, config, _select_constants),
    )


def launch_fused_weight_gradient(
    problem: Problem,
    config: KernelConfig,
    operands: Operands,
    table: Tensor,
    packed_grad_y: Tensor,
    buffers: GradientBuffers,
) -> None:
    launch, gradients = _build_launch(problem, config), buffers.gradients
    targets = [
        buffers.get_target(gradient, launch.grid[1])
        for gradient in (gradients.weight, gradients.base_weight, gradients.bias)
    ]
    launch(operands.x, operands.mask, table, packed_grad_y, *targets)
