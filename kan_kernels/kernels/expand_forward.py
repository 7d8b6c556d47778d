"""Writes the terms of a block of rows to scratch, for cuBLAS or cuDNN to contract.

A dimension-wise layer has one plane there: the sum of its terms.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..utils.operands import Operands
from ..utils.problem import KernelConfig, Problem, cdiv
from .activations import evaluate_activation
from .arguments import get_common_arguments
from .intrinsics import loop
from .launch import Launch, cache_launch
from .matmul import store_parts
from .memory import check_rows, load_rows
from .packing import WeightPacking, get_weight_arguments, pack_weight_tile
from .terms import evaluate_term, load_parameter, start_terms


class ScratchLayout(NamedTuple):
    """The offset of a value is row · row_stride + plane · plane_stride + i · feature_stride."""

    row_stride: int
    plane_stride: int
    feature_stride: int
    part_stride: int
    tail_size: int  # zeros after the last plane, under 16


def get_expansion_arguments(problem: Problem, config: KernelConfig) -> dict[str, Any]:
    return get_common_arguments(problem, config) | {
        "term_count": problem.term_count,
        "DIMWISE": problem.is_dimwise,
        "VECTOR": config.block_out,
        "UNROLL": config.unroll,
    }


@triton.jit
def locate_features(in_tile: tl.tensor, BLOCK_I: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """Short vectors give a thread many rows of few features, which amortises the constants."""
    i = in_tile * BLOCK_I + tl.arange(0, BLOCK_I)
    return tl.max_contiguous(tl.multiple_of(i, VECTOR), VECTOR)[None, :]


@triton.jit(do_not_specialize=["row_count", "weight_programs"])
def expand_forward_kernel(
    operands: tl.tuple,
    scratch_ptr: tl.tensor,
    packed_weights_ptr: tl.tensor,
    layout: tl.tuple,
    weight_layout: tl.tuple,
    row_count: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    term_count: tl.tensor,
    weight_programs: tl.tensor,
    BASIS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DIMWISE: tl.constexpr,
    PRECISION: tl.constexpr,
    PARTS: tl.constexpr,
    WEIGHT_PARTS: tl.constexpr,
    PACKED_BLOCK_I: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_I: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """The first `weight_programs` programs pack the weights, which saves a launch."""
    if packed_weights_ptr is not None:
        if tl.program_id(0) < weight_programs:
            pack_weight_tile(
                operands, packed_weights_ptr, tl.program_id(0),
                (out_features, term_count, in_features), weight_layout,
                DIMWISE, PRECISION, PACKED_BLOCK_I, WEIGHT_PARTS,
            )  # fmt: skip
            return
    program, in_tiles = tl.program_id(0) - weight_programs, tl.cdiv(in_features, BLOCK_I)
    row_start, n = (program // in_tiles).to(tl.int64) * BLOCK_N, tl.arange(0, BLOCK_N)[:, None]
    i = locate_features(program % in_tiles, BLOCK_I, VECTOR)
    x = load_rows(operands.x, row_start, n, i, (row_count, in_features)).to(tl.float32)
    scratch_ptr += row_start * layout.row_stride
    offsets = n * layout.row_stride + i * layout.feature_stride
    in_bounds = check_rows(row_start, n, row_count) & (i < in_features)
    features = tl.full(x.shape, 0, tl.float32)
    if ACTIVATION is not None:
        base = evaluate_activation(x, ACTIVATION)[0]
        if DIMWISE:
            features = base * load_parameter((operands.base_weight, 1, in_features), 0, i)
        else:
            base_pointers = scratch_ptr + term_count * layout.plane_stride + offsets
            store_parts(base_pointers, layout.part_stride, base, in_bounds, PRECISION, PARTS)
    state = start_terms(x, operands.parameters, 0, i, BASIS)
    for m in loop(term_count, loop_unroll_factor=UNROLL):
        term, _, state = evaluate_term(x, operands.parameters, m, i, state, BASIS, False)
        if DIMWISE:
            features += term * load_parameter((operands.amplitude, term_count, in_features), m, i)
        else:
            pointers = scratch_ptr + m * layout.plane_stride + offsets
            store_parts(pointers, layout.part_stride, term, in_bounds, PRECISION, PARTS)
    if DIMWISE:
        store_parts(
            scratch_ptr + offsets, layout.part_stride, features, in_bounds, PRECISION, PARTS
        )
    if (layout.tail_size > 0) & (program % in_tiles == 0):
        plane_count = 1 if DIMWISE else term_count + (0 if ACTIVATION is None else 1)
        column, zeros = tl.arange(0, 16)[None, :], tl.full((BLOCK_N, 16), 0, tl.float32)
        tail = scratch_ptr + plane_count * in_features + (n * layout.row_stride + column)
        is_tail = check_rows(row_start, n, row_count) & (column < layout.tail_size)
        store_parts(tail, layout.part_stride, zeros, is_tail, PRECISION, PARTS)


@cache_launch
def _build_launch(
    problem: Problem,
    config: KernelConfig,
    row_count: int,
    layout: ScratchLayout,
    part_order: str,
    packing: WeightPacking | None,
) -> Launch:
    weight_programs, weight_arguments = get_weight_arguments(problem, packing)
    tile_count = cdiv(row_count, config.block_rows) * cdiv(problem.in_features, config.block_in)
    return Launch(
        expand_forward_kernel,
        problem.device,
        (weight_programs + tile_count,),
        config,
        layout=layout,
        row_count=row_count,
        out_features=problem.out_features,
        weight_programs=weight_programs,
        PARTS=part_order,
        **weight_arguments,
        **get_expansion_arguments(problem, config),
    )


def launch_expand_forward(
    problem: Problem,
    config: KernelConfig,
    operands: Operands,
    scratch: Tensor,
    layout: ScratchLayout,
    part_order: str = "h",
    weights: tuple[WeightPacking, Tensor] | None = None,
) -> None:
    """Expands the rows of operands.x, and packs the weights if given a buffer for them."""
    row_count, packing = operands.x.shape[0], weights and weights[0]
    launch = _build_launch(problem, config, row_count, layout, part_order, packing)
    launch(operands, scratch, weights and weights[1])
