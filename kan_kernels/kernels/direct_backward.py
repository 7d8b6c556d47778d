"""Every gradient of a small layer or of few rows, in one kernel that reads the stored weights.

Tiles are (features, rows). A thread then has few features, so few constants of the basis, and
sums over rows mostly within its own registers. See direct_forward.py for GROUPS.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..utils.operands import Operands, PerOperand
from ..utils.problem import KernelConfig, Problem, cdiv
from .activations import evaluate_activation
from .arguments import count_resident_programs, split_rows
from .direct_forward import (
    get_direct_arguments,
    hide_mask_type,
    limit_terms,
    load_amplitudes,
    split_groups,
)
from .intrinsics import loop, optimization_barrier
from .launch import Launch, cache_launch
from .matmul import create_layout_reference, match_layout, matmul, split_operand
from .memory import (
    load_edge_mask,
    load_rows,
    load_weights,
    store_parameter_gradients,
    store_partial,
    store_row_sums,
    store_rows,
)
from .reduction import GradientBuffers
from .terms import evaluate_term, start_terms


@triton.jit
def _sum_groups(tile: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    if GROUPS > 1:
        tile = tl.sum(tl.reshape(tile, (GROUPS, tile.shape[0] // GROUPS, tile.shape[1])), 0)
    return tile


@triton.jit
def _store_weight_gradient(
    pointers: tl.tensor,
    terms: tl.tensor,
    grad_y: tl.tuple,
    masks: tl.tuple,
    accumulate: tl.tensor,
    PRECISION: tl.constexpr,
) -> None:
    in_bounds, is_active = masks
    grad_weight = matmul(split_operand(terms, PRECISION), grad_y, PRECISION)
    store_partial(pointers, tl.where(is_active, grad_weight, 0.0), in_bounds, accumulate)


@triton.jit(do_not_specialize=["row_count", "row_tiles"])
def direct_backward_kernel(
    operands: tl.tuple,
    grad_y_ptr: tl.tensor,
    gradients: tl.tuple,
    row_count: tl.tensor,
    row_tiles: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    BASIS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DIMWISE: tl.constexpr,
    TERM_COUNT: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_I: tl.constexpr,
    BLOCK_O: tl.constexpr,
    GROUPS: tl.constexpr,
    UNROLL: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """The first grid axis has the tiles of the weights, and the second splits the rows.

    The results are partial sums: over output tiles for x, over splits for the weights and the
    bias, and over both for the tensors of the curves. ACCUMULATE is whether a split loops.
    """
    GROUP_SIZE: tl.constexpr = (TERM_COUNT + GROUPS - 1) // GROUPS
    in_tiles, split = tl.cdiv(in_features, BLOCK_I), tl.program_id(1)
    in_tile, out_tile = tl.program_id(0) % in_tiles, tl.program_id(0) // in_tiles
    curve_split = split * tl.cdiv(out_features, BLOCK_O) + out_tile
    group, offset = split_groups(tl.arange(0, GROUPS * BLOCK_I)[:, None], BLOCK_I, GROUPS)
    n, i = tl.arange(0, BLOCK_N), in_tile * BLOCK_I + offset
    o = out_tile * BLOCK_O + tl.arange(0, BLOCK_O)[None, :]
    in_bounds = (o < out_features) & (i < in_features)
    is_active = hide_mask_type(load_edge_mask(operands.mask, o, i, in_bounds, in_features))
    edge_count = tl.cast(out_features, tl.int64) * in_features
    reference = create_layout_reference(GROUPS * BLOCK_I, BLOCK_N, PRECISION)
    for tile in loop(split, row_tiles, tl.num_programs(1), disable_licm=True):
        # Addresses derived from this are recomputed for each tile, rather than kept in registers.
        zero = (
            0
            if BLOCK_I <= 16 and BLOCK_O == 16
            else optimization_barrier(tl.cast(0, tl.int32)) * 16
        )
        row_start, width = tl.cast(tile, tl.int64) * BLOCK_N, zero + in_features
        accumulate = (tile > split) & ACCUMULATE
        x = load_rows(operands.x, row_start, n[None, :], i, (row_count, width))
        x = match_layout(reference, x.to(tl.float32))
        grad = load_rows(grad_y_ptr, row_start, n[:, None], o, (row_count, zero + out_features))
        grad_y, grad_y_t = split_operand(grad, PRECISION), split_operand(tl.trans(grad), PRECISION)
        if in_tile == 0:
            target = (split, o, out_features, accumulate)
            store_row_sums(gradients.bias, 0, 1, grad.to(tl.float32), target, 0)
        edges, target = o * width + i, (curve_split, i, width, accumulate)
        grad_x, features = tl.full(x.shape, 0, tl.float32), tl.full(x.shape, 0, tl.float32)
        if DIMWISE:
            w = load_weights(operands.weight + edges, in_bounds, is_active)
            grad_features = matmul(split_operand(w, PRECISION), grad_y_t, PRECISION)
        if ACTIVATION is not None:
            base, base_slope = evaluate_activation(x, ACTIVATION)
            if DIMWISE:
                scale = load_amplitudes(operands.base_weight, group, i, (1, width), GROUPS)
                features, grad_x = base * scale, grad_features * scale * base_slope
                store_row_sums(gradients.base_weight, group, 1, grad_features * base, target, 1)
            else:
                is_base = limit_terms(in_bounds, group, 1, GROUPS)
                w = load_weights(operands.base_weight + edges, is_base, is_active)
                grad_x = matmul(split_operand(w, PRECISION), grad_y_t, PRECISION) * base_slope
                if gradients.base_weight is not None:
                    _store_weight_gradient(
                        gradients.base_weight + split * edge_count + edges,
                        base, grad_y, (is_base, is_active), accumulate, PRECISION,
                    )  # fmt: skip
        first_term = tl.minimum(group * GROUP_SIZE, TERM_COUNT - 1) + zero
        state = start_terms(x, operands.parameters, first_term, i, BASIS)
        for index in loop(GROUP_SIZE, loop_unroll_factor=UNROLL):
            m = group * GROUP_SIZE + index + zero
            term, derivatives, state = evaluate_term(
                x, operands.parameters, tl.minimum(m, TERM_COUNT - 1), i, state, BASIS, True
            )
            if DIMWISE:
                amplitude = load_amplitudes(operands.amplitude, m, i, (TERM_COUNT, width), GROUPS)
                features += term * amplitude
                grad_term = grad_features * amplitude
                store_row_sums(gradients.amplitude, m, TERM_COUNT, grad_features * term, target, 1)
            else:
                offsets = (o * TERM_COUNT + m) * width + i
                is_term = limit_terms(in_bounds, m, TERM_COUNT, GROUPS)
                w = load_weights(operands.weight + offsets, is_term, is_active)
                grad_term = matmul(split_operand(w, PRECISION), grad_y_t, PRECISION)
                if gradients.weight is not None:
                    _store_weight_gradient(
                        gradients.weight + split * edge_count * TERM_COUNT + offsets,
                        term, grad_y, (is_term, is_active), accumulate, PRECISION,
                    )  # fmt: skip
            grad_x += grad_term * derivatives[0]
            store_parameter_gradients(
                gradients.parameters, m, TERM_COUNT, grad_term, derivatives, target, 1
            )
        if DIMWISE and gradients.weight is not None:
            _store_weight_gradient(
                gradients.weight + (split * GROUPS + group) * edge_count + edges,
                features, grad_y, (in_bounds, is_active), accumulate, PRECISION,
            )  # fmt: skip
        if gradients.x is not None:
            store_rows(
                gradients.x + tl.cast(out_tile, tl.int64) * row_count * width,
                row_start, n[None, :], in_tile * BLOCK_I + tl.arange(0, BLOCK_I)[:, None],
                (row_count, width), _sum_groups(grad_x, GROUPS),
            )  # fmt: skip
        tl.debug_barrier()  # the next tile reads the partial sums back


@cache_launch
def _build_launch(problem: Problem, config: KernelConfig) -> Launch:
    row_tiles = cdiv(problem.row_count, config.block_rows)
    out_tiles = cdiv(problem.out_features, config.block_out)
    program_count = cdiv(problem.in_features, config.block_in) * out_tiles
    partial_size = problem.plane_count * problem.out_features * problem.in_features
    target_count = count_resident_programs(problem, config, 16) // program_count
    split_count = split_rows(row_tiles, target_count, partial_size)
    return Launch(
        direct_backward_kernel,
        problem.device,
        (program_count, split_count),
        config,
        row_tiles=row_tiles,
        ACCUMULATE=row_tiles > split_count,
        **get_direct_arguments(problem, config),
    )


def launch_direct_backward(
    problem: Problem,
    config: KernelConfig,
    operands: Operands,
    grad_y: Tensor,
    buffers: GradientBuffers,
) -> None:
    launch, gradients = _build_launch(problem, config), buffers.gradients
    split_count, out_tiles = launch.grid[1], cdiv(problem.out_features, config.block_out)

    def count_partials(factor: int) -> int:
        is_complete = split_count * factor == 1 and not launch.keywords["ACCUMULATE"]
        return 0 if is_complete else split_count * factor

    curve_splits = count_partials(out_tiles)
    weight_splits = count_partials(launch.keywords["GROUPS"] if problem.is_dimwise else 1)
    base_splits = curve_splits if problem.is_dimwise else weight_splits
    targets = PerOperand(
        x=buffers.get_target(gradients.x, 0 if out_tiles == 1 else out_tiles),
        weight=buffers.get_target(gradients.weight, weight_splits),
        amplitude=buffers.get_target(gradients.amplitude, curve_splits),
        base_weight=buffers.get_target(gradients.base_weight, base_splits),
        bias=buffers.get_target(gradients.bias, count_partials(1)),
        mask=None,
        parameters=buffers.get_parameter_targets(curve_splits),
    )
    launch(operands, grad_y, targets)
