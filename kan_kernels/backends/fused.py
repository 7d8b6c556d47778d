"""The fused path: an edge-wise layer's terms go from registers straight into the tensor cores."""

from torch import Tensor

from ..bases import Basis
from ..kernels.arguments import allocate_parts, get_kernel_operands, get_part_order
from ..kernels.fused_forward import get_tile_packing, launch_fused_forward
from ..kernels.fused_input_gradient import count_row_splits, launch_fused_input_gradient
from ..kernels.fused_weight_gradient import launch_fused_weight_gradient
from ..kernels.packing import (
    GradientPacking,
    allocate_table,
    count_gradient_splits,
    is_packed,
    launch_pack,
)
from ..kernels.reduction import GradientBuffers
from ..utils.operands import Gradients, Operands, Required
from ..utils.problem import ALIGNMENT, round_up
from .plan import Plan


def forward(plan: Plan, basis: Basis, operands: Operands) -> Tensor:
    assert plan.forward_config is not None
    return launch_fused_forward(plan.problem, plan.forward_config, get_kernel_operands(operands))


def backward(
    plan: Plan, basis: Basis, operands: Operands, grad_y: Tensor, required: Required
) -> Gradients:
    problem, (input_config, weight_config) = plan.problem, plan.backward_configs
    buffers = GradientBuffers(problem, operands, required)
    operands, row_count = get_kernel_operands(operands), problem.row_count
    weights = grad = None
    if required.x or buffers.has_parameters:
        packing, size = get_tile_packing(problem, input_config)
        weights = (packing, allocate_parts(problem, size))
    if not is_packed(problem, grad_y):
        part_order, split_count = (
            get_part_order(problem, "hl"),
            count_gradient_splits(problem, row_count),
        )
        width = len(part_order) * round_up(problem.out_features, ALIGNMENT)
        description = GradientPacking(row_count, grad_y.stride(), part_order, split_count, False)
        source, grad_y = grad_y, allocate_parts(problem, row_count, width)
        grad = (description, source, grad_y, None)
    table = allocate_table(problem, term_multiple=weight_config.unroll)
    launch_pack(problem, operands, weights=weights, table=table, grad=grad)
    if weights is not None:
        split_count = count_row_splits(problem, input_config, row_count, buffers.has_parameters)
        launch_fused_input_gradient(
            problem, input_config, operands.x, weights[1], table, grad_y, buffers.gradients.x,
            buffers.get_parameter_targets(split_count), split_count=split_count,
        )  # fmt: skip
    if required.weight or required.base_weight or required.bias:
        launch_fused_weight_gradient(problem, weight_config, operands, table, grad_y, buffers)
    return buffers.finalize()
