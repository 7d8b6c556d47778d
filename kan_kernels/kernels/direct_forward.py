"""The forward pass of a small layer or of few rows, in one kernel that reads the stored weights.

A matmul is at least 16 deep. With fewer inputs, a tile holds GROUPS copies of them, and each copy
evaluates its own range of the terms rather than padding.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..utils.operands import Operands
from ..utils.problem import KernelConfig, Problem, cdiv
from .activations import evaluate_activation
from .arguments import get_common_arguments, split_inputs
from .intrinsics import loop, optimization_barrier
from .launch import Launch, cache_launch
from .matmul import accumulate_matmul, create_layout_reference, match_layout, split_operand
from .memory import load_edge_mask, load_rows, load_weights, store_outputs
from .reduction import allocate_outputs, sum_outputs
from .terms import evaluate_term, load_parameter, start_terms


def get_direct_arguments(problem: Problem, config: KernelConfig) -> dict[str, Any]:
    group_count = cdiv(16, config.block_in)
    # Rows of a narrow layer are unaligned, so each element needs an address and a predicate of its
    # own. Constant widths make those immediate operands.
    is_narrow = max(problem.in_features, problem.out_features) <= 16
    specialize = tl.constexpr if is_narrow else int
    return get_common_arguments(problem, config) | {
        "row_count": problem.row_count,
        "in_features": specialize(problem.in_features),
        "out_features": specialize(problem.out_features),
        "DIMWISE": problem.is_dimwise,
        "TERM_COUNT": problem.term_count,
        "BLOCK_O": config.block_out,
        "GROUPS": group_count,
        "UNROLL": min(config.unroll, cdiv(problem.term_count, group_count)),
    }


@triton.jit
def split_groups(positions: tl.tensor, BLOCK_I: tl.constexpr, GROUPS: tl.constexpr) -> tl.tuple:
    """The group and the input offset of each position along the depth of a tile."""
    if GROUPS == 1:
        return 0, positions
    else:
        return positions // BLOCK_I, positions % BLOCK_I


@triton.jit
def limit_terms(
    is_valid: tl.tensor, m: tl.tensor, LIMIT: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """With several groups, m is a tensor, and the last group can run past the terms."""
    if GROUPS > 1:
        is_valid &= m < LIMIT
    return is_valid


@triton.jit
def load_amplitudes(
    ptr: tl.tensor, m: tl.tensor, i: tl.tensor, shape: tl.tuple, GROUPS: tl.constexpr
) -> tl.tensor:
    amplitudes = load_parameter((ptr, shape[0], shape[1]), m, i)
    if GROUPS > 1:
        amplitudes = tl.where(m < shape[0], amplitudes, 0.0)
    return amplitudes


@triton.jit
def hide_mask_type(is_active: tl.tensor) -> tl.tensor:
    """Triton lays out a matmul's operands for the narrowest type that they were loaded from.

    The layout for 8 bits differs from the accumulator's, and every term would be shuffled into it.
    """
    return optimization_barrier(is_active.to(tl.int32)) != 0


@triton.jit
def _contract(y: tl.tensor, terms: tl.tensor, w: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    left, right = split_operand(terms, PRECISION), split_operand(w, PRECISION)
    return accumulate_matmul(y, left, right, PRECISION)


@triton.jit(do_not_specialize=["row_count", "tiles_per_split"])
def direct_forward_kernel(
    operands: tl.tuple,
    y_ptr: tl.tensor,
    row_count: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    tiles_per_split: tl.tensor,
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
) -> None:
    """x (rows, in) -> y (splits, rows, out), where the second grid axis splits the inputs."""
    GROUP_SIZE: tl.constexpr = (TERM_COUNT + GROUPS - 1) // GROUPS
    out_tiles, n = tl.cdiv(out_features, BLOCK_O), tl.arange(0, BLOCK_N)[:, None]
    row_start = (tl.program_id(0) // out_tiles).to(tl.int64) * BLOCK_N
    o = tl.program_id(0) % out_tiles * BLOCK_O + tl.arange(0, BLOCK_O)[None, :]
    # The inputs lie along the columns of x and along the rows of the weights.
    group, x_offset = split_groups(tl.arange(0, GROUPS * BLOCK_I)[None, :], BLOCK_I, GROUPS)
    w_group, w_offset = split_groups(tl.arange(0, GROUPS * BLOCK_I)[:, None], BLOCK_I, GROUPS)
    reference = create_layout_reference(BLOCK_N, GROUPS * BLOCK_I, PRECISION)
    y = tl.full((BLOCK_N, BLOCK_O), 0, tl.float32)
    start = tl.program_id(1) * tiles_per_split
    for tile in loop(start, tl.minimum(start + tiles_per_split, tl.cdiv(in_features, BLOCK_I))):
        i, k = tile * BLOCK_I + x_offset, tile * BLOCK_I + w_offset
        x = load_rows(operands.x, row_start, n, i, (row_count, in_features))
        x = match_layout(reference, x.to(tl.float32))
        edges, in_bounds = o * in_features + k, (o < out_features) & (k < in_features)
        is_active = hide_mask_type(load_edge_mask(operands.mask, o, k, in_bounds, in_features))
        features = tl.full(x.shape, 0, tl.float32)
        if ACTIVATION is not None:
            base = evaluate_activation(x, ACTIVATION)[0]
            if DIMWISE:
                shape = (1, in_features)
                features = base * load_amplitudes(operands.base_weight, group, i, shape, GROUPS)
            else:
                is_base = limit_terms(in_bounds, w_group, 1, GROUPS)
                w = load_weights(operands.base_weight + edges, is_base, is_active)
                y = _contract(y, base, w, PRECISION)
        first_term = tl.minimum(group * GROUP_SIZE, TERM_COUNT - 1)
        state = start_terms(x, operands.parameters, first_term, i, BASIS)
        for index in loop(GROUP_SIZE, loop_unroll_factor=UNROLL):
            m = group * GROUP_SIZE + index
            term, _, state = evaluate_term(
                x, operands.parameters, tl.minimum(m, TERM_COUNT - 1), i, state, BASIS, False
            )
            if DIMWISE:
                shape = (TERM_COUNT, in_features)
                features += term * load_amplitudes(operands.amplitude, m, i, shape, GROUPS)
            else:
                plane = w_group * GROUP_SIZE + index
                pointers = operands.weight + ((o * TERM_COUNT + plane) * in_features + k)
                is_term = limit_terms(in_bounds, plane, TERM_COUNT, GROUPS)
                y = _contract(y, term, load_weights(pointers, is_term, is_active), PRECISION)
        if DIMWISE:
            w = load_weights(operands.weight + edges, in_bounds, is_active)
            y = _contract(y, features, w, PRECISION)
    store_outputs(y_ptr, operands.bias, row_start, n, o, (row_count, out_features), y)


@cache_launch
def _build_launch(problem: Problem, config: KernelConfig) -> Launch:
    out_tiles = cdiv(problem.out_features, config.block_out)
    program_count = cdiv(problem.row_count, config.block_rows) * out_tiles
    split_count, tiles_per_split = split_inputs(problem, config, program_count)
    return Launch(
        direct_forward_kernel,
        problem.device,
        (program_count, split_count),
        config,
        tiles_per_split=tiles_per_split,
        **get_direct_arguments(problem, config),
    )


def launch_direct_forward(problem: Problem, config: KernelConfig, operands: Operands) -> Tensor:
    launch = _build_launch(problem, config)
    y = allocate_outputs(problem, launch.grid[1])
    launch(operands, y)
    return sum_outputs(problem, y)
