"""The expansion of a convolution's blocks in Triton kernels, whose rows are pixels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..bases import Basis
from ..kernels.arguments import get_kernel_operands
from ..kernels.conv_copies import launch_copy_pixels, launch_copy_weights
from ..kernels.expand_backward import allocate_curve_partials, launch_expand_backward
from ..kernels.expand_forward import ScratchLayout, launch_expand_forward
from ..kernels.packing import GradientPacking, count_gradient_splits, launch_pack
from ..kernels.reduction import GradientBuffers
from ..utils.conv_geometry import get_channels_last_strides, make_channels_last
from ..utils.operands import Gradients, Operands, Required
from .conv_blocks import Expansion
from .conv_planner import Block, ConvPlan


class BlockExpansion(Expansion):
    def __init__(
        self, plan: ConvPlan, basis: Basis, operands: Operands, required: Required | None
    ) -> None:
        super().__init__(plan, basis, operands, required)
        problem, depth = plan.problem, plan.depth
        assert plan.expansion is not None and plan.expansion.forward_config is not None
        self.forward_config = plan.expansion.forward_config
        self.is_grouped = plan.geometry.groups > 1
        if self.is_grouped:  # the channels of a group have to be contiguous
            self.layout = ScratchLayout(depth, 1, problem.plane_count, 0, 0)
        else:
            tail_size = depth - problem.plane_count * problem.in_features
            self.layout = ScratchLayout(depth, problem.in_features, 1, 0, tail_size)
        self.kernel_operands = get_kernel_operands(
            Operands(operands.x, operands.weight, None, None, None, None, operands.parameters)
        )
        if required is not None:
            self.requires_terms = required.weight or required.base_weight
            self.backward_config = config = plan.expansion.backward_configs[0]
            self.buffers = buffers = GradientBuffers(problem, operands, required._replace(x=False))
            self.partials, self.split_count = allocate_curve_partials(
                problem, config, problem.row_count, buffers
            )
            self.bias_splits = count_gradient_splits(problem, problem.row_count)
            self.bias_partials = buffers.get_target(buffers.gradients.bias, self.bias_splits)

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        strides = get_channels_last_strides(tuple(shape))
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.plan.problem.device)

    def pack_weights(self) -> Tensor:
        shape, plan = self.operands.weight.shape, self.plan
        depth = plan.depth // plan.geometry.groups
        packed = self._allocate((shape[0], depth, *shape[3:]), plan.problem.dtype)
        launch_copy_weights(packed, self.operands, self.is_grouped)
        return packed

    def _load_pixels(self, block: Block, x: Tensor) -> tuple[Tensor, Operands]:
        """The padded, channels-last x, and the operands whose x has its pixels as rows."""
        shape = (block.shape[0], x.shape[1], *block.shape[1:])
        if any(map(any, block.padding)) or x.stride() != get_channels_last_strides(shape):
            source, x = x, self._allocate(shape, x.dtype)
            launch_copy_pixels(source, x, block.padding)
        rows = x.as_strided((x.numel() // shape[1], shape[1]), (shape[1], 1))
        return x, Operands(rows, *self.kernel_operands[1:])

    def expand(self, block: Block, x: Tensor) -> Tensor:
        problem, operands = self.plan.problem, self._load_pixels(block, x)[1]
        scratch = self._allocate((block.shape[0], self.plan.depth, *block.shape[1:]), problem.dtype)
        launch_expand_forward(problem, self.forward_config, operands, scratch, self.layout)
        return scratch

    def store_output(self, result: Tensor, y: Tensor) -> None:
        bias = self.operands.bias
        launch_copy_pixels(result, y, bias=bias if bias is None else bias.contiguous())

    def load_gradient(self, block: Block, grad_y: Tensor) -> Tensor:
        problem = self.plan.problem
        if grad_y.stride() != get_channels_last_strides(grad_y.shape):
            source, grad_y = grad_y, self._allocate(grad_y.shape, problem.dtype)
            launch_copy_pixels(source, grad_y)
        if self.bias_partials is not None:
            width, accumulate = problem.out_features, block is not self.plan.blocks[0]
            row_count = grad_y.numel() // width
            job = GradientPacking(row_count, (width, 1), "h", self.bias_splits, accumulate)
            launch_pack(problem, self.kernel_operands, grad=(job, grad_y, None, self.bias_partials))
        return grad_y

    def backpropagate(self, block: Block, x: Tensor, grad: Tensor, grad_x: Tensor | None) -> Tensor:
        (padded, operands), grad = self._load_pixels(block, x), make_channels_last(grad)
        is_direct = grad_x is None or (padded is x and grad_x.stride() == x.stride())
        grad_padded = grad_x if is_direct else torch.empty_like(padded)
        launch_expand_backward(
            self.plan.problem, self.backward_config, operands,
            grad, grad if self.requires_terms else None, self.layout,
            self.partials._replace(x=grad_padded),
            split_count=self.split_count, has_sums=block is not self.plan.blocks[0],
        )  # fmt: skip
        if grad_x is not None and grad_padded is not None and not is_direct:
            launch_copy_pixels(grad_padded, grad_x, block.padding, is_cropping=True)
        return grad

    def finalize(self, grad_weights: Tensor | None) -> Gradients:
        if grad_weights is not None:
            gradients = self.buffers.gradients.weight, self.buffers.gradients.base_weight
            packed = make_channels_last(grad_weights)
            launch_copy_weights(packed, self.operands, self.is_grouped, gradients)
        return self.buffers.finalize()
