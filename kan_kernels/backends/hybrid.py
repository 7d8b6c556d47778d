"""A backward pass between the fused and the expanded ones.

The fused input gradient also writes the terms to scratch, and cuBLAS computes the weight gradient.
That evaluates the basis once and passes over the scratch twice, where the expanded path takes four.
"""

from torch import Tensor

from ..bases import Basis
from ..kernels.arguments import allocate_parts
from ..kernels.fused_forward import get_tile_packing
from ..kernels.fused_input_gradient import count_row_splits, launch_fused_input_gradient
from ..kernels.packing import allocate_table
from ..utils.operands import Gradients, Operands, Required
from .plan import Plan
from .row_blocks import BlockedBackward


def backward(
    plan: Plan, basis: Basis, operands: Operands, grad_y: Tensor, required: Required
) -> Gradients:
    problem, (config,) = plan.problem, plan.backward_configs
    blocked = BlockedBackward(plan, operands, grad_y, required, "hl")
    packing, size = get_tile_packing(problem, config)
    packed, table = allocate_parts(problem, size), allocate_table(problem)
    split_count = count_row_splits(problem, config, blocked.block_rows, any(required.parameters))
    partials = blocked.buffers.get_parameter_targets(split_count)
    scratch = (blocked.scratch, blocked.layout) if blocked.requires_terms else None
    for is_first, block, grad, grad_x in blocked.iterate_blocks((packing, packed), table):
        launch_fused_input_gradient(
            problem, config, block.x, packed, table, grad, grad_x, partials,
            split_count=split_count, has_sums=not is_first, scratch=scratch,
        )  # fmt: skip
    return blocked.finalize()
