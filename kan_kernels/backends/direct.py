"""The direct path: one kernel for each pass, on the weights as they are stored."""

from torch import Tensor

from ..bases import Basis
from ..kernels.arguments import get_kernel_operands
from ..kernels.direct_backward import launch_direct_backward
from ..kernels.direct_forward import launch_direct_forward
from ..kernels.reduction import GradientBuffers
from ..utils.operands import Gradients, Operands, Required
from .plan import Plan


def forward(plan: Plan, basis: Basis, operands: Operands) -> Tensor:
    assert plan.forward_config is not None
    return launch_direct_forward(plan.problem, plan.forward_config, get_kernel_operands(operands))


def backward(
    plan: Plan, basis: Basis, operands: Operands, grad_y: Tensor, required: Required
) -> Gradients:
    problem, (config,) = plan.problem, plan.backward_configs
    buffers = GradientBuffers(problem, operands, required)
    operands = get_kernel_operands(operands)
    launch_direct_backward(problem, config, operands, grad_y.contiguous(), buffers)
    return buffers.finalize()
