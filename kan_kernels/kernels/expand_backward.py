"""Reduces the gradient of the expansion to those of x and the curves, and expands x again."""

import triton
import triton.language as tl
from torch import Tensor

from ..utils.operands import Gradients, Operands, PerOperand
from ..utils.problem import KernelConfig, Problem, cdiv
from .activations import evaluate_activation
from .arguments import count_resident_programs, split_rows
from .expand_forward import ScratchLayout, get_expansion_arguments, locate_features
from .intrinsics import loop, optimization_barrier
from .launch import Launch, cache_launch
from .matmul import match_layout, store_parts
from .memory import check_rows, load_rows, store_parameter_gradients, store_row_sums, store_rows
from .reduction import GradientBuffers
from .terms import evaluate_term, load_parameter, start_terms


@triton.jit
def _store_plane(
    scratch: tl.tuple,
    offset: tl.tensor,
    values: tl.tensor,
    grad: tl.tensor,
    PRECISION: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    ptr, row_offset, offsets, part_stride, in_bounds = scratch
    if ptr is not None:
        values = match_layout(grad, values)  # orders this store after the load that it overwrites
        pointers = ptr + row_offset + offset + offsets
        store_parts(pointers, part_stride, values, in_bounds, PRECISION, PARTS)


@triton.jit(do_not_specialize=["row_count", "row_tiles", "has_sums"])
def expand_backward_kernel(
    operands: tl.tuple,
    grad_scratch_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    gradients: tl.tuple,
    layout: tl.tuple,
    row_count: tl.tensor,
    row_tiles: tl.tensor,
    in_features: tl.tensor,
    term_count: tl.tensor,
    has_sums: tl.tensor,
    BASIS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DIMWISE: tl.constexpr,
    PRECISION: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_I: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Both scratch buffers have `layout`, and they may be the same buffer.

    All gradients but that of x are partial sums, which an earlier block has begun if `has_sums`.
    """
    in_tiles = tl.cdiv(in_features, BLOCK_I)
    i = locate_features(tl.program_id(0) % in_tiles, BLOCK_I, VECTOR)
    split, n = tl.program_id(0) // in_tiles, tl.arange(0, BLOCK_N)[:, None]
    for tile in loop(split, row_tiles, tl.num_programs(0) // in_tiles, disable_licm=True):
        # Addresses derived from this are recomputed for each tile, rather than kept in registers.
        zero = optimization_barrier(tl.cast(0, tl.int32)) * 16
        row_start, shape = tl.cast(tile, tl.int64) * BLOCK_N, (row_count, in_features + zero)
        x = load_rows(operands.x, row_start, n, i, shape).to(tl.float32)
        offsets = n * (layout.row_stride + zero) + i * layout.feature_stride
        in_bounds = check_rows(row_start, n, row_count) & (i < in_features)
        grad_ptr = grad_scratch_ptr + row_start * layout.row_stride
        scratch = (
            scratch_ptr,
            row_start * layout.row_stride,
            offsets,
            layout.part_stride,
            in_bounds,
        )
        target = (split, i, in_features, (tile > split) | (has_sums != 0))
        grad_x, features = tl.full(x.shape, 0, tl.float32), tl.full(x.shape, 0, tl.float32)
        if DIMWISE:
            grad_features = tl.load(grad_ptr + offsets, in_bounds, other=0.0).to(tl.float32)
        if ACTIVATION is not None:
            base, base_slope = evaluate_activation(x, ACTIVATION)
            if DIMWISE:
                scale = load_parameter((operands.base_weight, 1, in_features), zero, i)
                features, grad_x = base * scale, grad_features * scale * base_slope
                store_row_sums(gradients.base_weight, 0, 1, grad_features * base, target, 0)
            else:
                offset = term_count * layout.plane_stride
                grad_base = tl.load(grad_ptr + offset + offsets, in_bounds, other=0.0).to(
                    tl.float32
                )
                grad_x = grad_base * base_slope
                _store_plane(scratch, offset, base, grad_base, PRECISION, PARTS)
        state = start_terms(x, operands.parameters, zero, i, BASIS)
        for m in loop(term_count, loop_unroll_factor=UNROLL, num_stages=STAGES):
            term, derivatives, state = evaluate_term(
                x, operands.parameters, m, i, state, BASIS, True
            )
            if DIMWISE:
                amplitude = load_parameter((operands.amplitude, term_count, in_features), m, i)
                features += term * amplitude
                grad_term = grad_features * amplitude
                store_row_sums(gradients.amplitude, m, term_count, grad_features * term, target, 0)
            else:
                pointers = grad_ptr + m * layout.plane_stride + offsets
                grad_term = tl.load(pointers, in_bounds, other=0.0).to(tl.float32)
                _store_plane(scratch, m * layout.plane_stride, term, grad_term, PRECISION, PARTS)
            grad_x += grad_term * derivatives[0]
            store_parameter_gradients(
                gradients.parameters, m, term_count, grad_term, derivatives, target, 0
            )
        if DIMWISE:
            _store_plane(scratch, 0, features, grad_features, PRECISION, PARTS)
        if gradients.x is not None:
            store_rows(gradients.x, row_start, n, i, shape, grad_x)
        tl.debug_barrier()  # the next tile reads the partial sums back


def allocate_curve_partials(
    problem: Problem, config: KernelConfig, block_rows: int, buffers: GradientBuffers
) -> tuple[Gradients, int]:
    """The kernel's `gradients`, without x, and the splits of a block of at most `block_rows`."""
    gradients = buffers.gradients
    grad_base = gradients.base_weight if problem.is_dimwise else None
    has_partials = (
        buffers.has_parameters or gradients.amplitude is not None or grad_base is not None
    )
    in_tiles = cdiv(problem.in_features, config.block_in)
    split_count = split_rows(
        cdiv(block_rows, config.block_rows),
        count_resident_programs(problem, config, 64) // in_tiles,
        has_partials * problem.term_count * problem.in_features,
    )
    partials = PerOperand(
        x=None,
        weight=None,
        amplitude=buffers.get_target(gradients.amplitude, split_count),
        base_weight=buffers.get_target(grad_base, split_count),
        bias=None,
        mask=None,
        parameters=buffers.get_parameter_targets(split_count),
    )
    return partials, split_count


@cache_launch
def _build_launch(
    problem: Problem,
    config: KernelConfig,
    row_count: int,
    layout: ScratchLayout,
    part_order: str,
    split_count: int,
    has_sums: bool,
) -> Launch:
    return Launch(
        expand_backward_kernel,
        problem.device,
        (cdiv(problem.in_features, config.block_in) * split_count,),
        config,
        layout=layout,
        row_count=row_count,
        row_tiles=cdiv(row_count, config.block_rows),
        has_sums=int(has_sums),
        PARTS=part_order,
        STAGES=config.num_stages,
        **get_expansion_arguments(problem, config),
    )


def launch_expand_backward(
    problem: Problem,
    config: KernelConfig,
    operands: Operands,
    grad_scratch: Tensor,
    scratch: Tensor | None,
    layout: ScratchLayout,
    gradients: Gradients,
    *,
    split_count: int,
    has_sums: bool,
    part_order: str = "h",
) -> None:
    """For the rows of operands.x. The first block, where `has_sums` is false, is the largest."""
    row_count = operands.x.shape[0]
    launch = _build_launch(problem, config, row_count, layout, part_order, split_count, has_sums)
    launch(operands, grad_scratch, scratch, gradients)
