"""The expanded path: a kernel writes the terms of a block of rows to scratch for cuBLAS.

    forward    terms = expand(x);  y = terms @ W.T
    backward   grad_terms = grad_y @ W;  grad_x, terms = kernel(x, grad_terms)
               grad_W += grad_y.T @ terms

In float32 each operand is split into high and low bfloat16 parts, in an order that pairs them as
(high, low), (low, high), (high, high).
"""

import torch
from torch import Tensor

from ..bases import Basis
from ..kernels.arguments import allocate_parts, get_kernel_operands, get_part_order
from ..kernels.expand_backward import allocate_curve_partials, launch_expand_backward
from ..kernels.expand_forward import ScratchLayout, launch_expand_forward
from ..kernels.launch import cache_launch
from ..kernels.packing import (
    TILE_IN,
    WeightLayout,
    WeightPacking,
)
from ..kernels.reduction import allocate_outputs
from ..utils.operands import Gradients, Operands, Required, cast
from ..utils.problem import ALIGNMENT, Problem, round_up
from .cublas import matmul, matmul_concatenated
from .plan import Plan
from .row_blocks import BlockedBackward, split_blocks, take_rows


@cache_launch
def _get_layouts(problem: Problem, is_forward: bool) -> tuple[ScratchLayout, WeightPacking]:
    """Forward, the parts of a row lie side by side. Backward, each part is a matrix of its own."""
    depth, in_features = problem.padded_depth, problem.in_features
    tail_size, part_order = (
        depth - problem.plane_count * in_features,
        get_part_order(problem, "lhh"),
    )
    if is_forward:
        padded_out, row_stride, part_stride = problem.out_features, len(part_order) * depth, depth
    else:
        padded_out = round_up(problem.out_features, ALIGNMENT)
        row_stride, part_stride = depth, padded_out * depth
    weight_layout = WeightLayout(
        padded_out, in_features, row_stride, in_features, TILE_IN.value, part_stride, tail_size
    )
    scratch_layout = ScratchLayout(row_stride, in_features, 1, depth, tail_size)
    return scratch_layout, WeightPacking(weight_layout, TILE_IN.value, part_order)


def forward(plan: Plan, basis: Basis, operands: Operands) -> Tensor:
    problem, config = plan.problem, plan.forward_config
    assert config is not None and plan.block_rows is not None
    layout, packing = _get_layouts(problem, True)
    bias = None if operands.bias is None else cast(operands.bias, problem.dtype)
    operands, part_order = get_kernel_operands(operands), get_part_order(problem, "hlh")
    y, scratch = (
        allocate_outputs(problem),
        allocate_parts(problem, plan.block_rows, layout.row_stride),
    )
    packed = allocate_parts(problem, problem.out_features, layout.row_stride)
    contract = matmul_concatenated if problem.precision == "float32" else matmul
    for is_first, block, y_block in split_blocks(plan.block_rows, operands, y):
        weights = (packing, packed) if is_first else None
        launch_expand_forward(problem, config, block, scratch, layout, part_order, weights)
        contract(y_block, take_rows(scratch, y_block.shape[0]), packed.t(), bias)
    return y


def backward(
    plan: Plan, basis: Basis, operands: Operands, grad_y: Tensor, required: Required
) -> Gradients:
    problem, (config,) = plan.problem, plan.backward_configs
    blocked = BlockedBackward(plan, operands, grad_y, required, "hlh")
    scratch, layout, part_order = blocked.scratch, blocked.layout, blocked.term_order
    requires_curves = required.amplitude or (required.base_weight and problem.is_dimwise)
    if not (required.x or requires_curves or any(required.parameters)):
        for _, block, _, _ in blocked.iterate_blocks(None):
            if blocked.requires_terms:
                launch_expand_forward(problem, config, block, scratch, layout, part_order)
        return blocked.finalize()

    block_rows, depth = blocked.block_rows, problem.padded_depth
    partials, split_count = allocate_curve_partials(problem, config, block_rows, blocked.buffers)
    packing = _get_layouts(problem, False)[1]
    packed = allocate_parts(problem, len(packing.part_order) * blocked.width, depth)
    contract, grad_scratch = matmul, scratch  # the terms overwrite their gradient
    if problem.precision == "float32":
        contract = matmul_concatenated
        grad_scratch = scratch.new_empty(block_rows, depth, dtype=torch.float32)
    for is_first, block, grad, grad_x in blocked.iterate_blocks((packing, packed)):
        contract(take_rows(grad_scratch, grad.shape[0]), grad, packed)
        launch_expand_backward(
            problem, config, block, grad_scratch, scratch if blocked.requires_terms else None,
            layout, partials._replace(x=grad_x),
            split_count=split_count, has_sums=not is_first, part_order=part_order,
        )  # fmt: skip
    return blocked.finalize()
