"""The loop over the blocks of a convolution. An `Expansion` does all but the contractions.

forward    y = conv(expand(pad(x)), W)
backward   grad_terms = conv_transpose(grad_y, W);  grad_x, terms = pullback(x, grad_terms);
           grad_W += conv_weight_gradient(grad_y, terms)
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..bases import Basis
from ..utils.conv_geometry import Geometry, allocate_batch, get_memory_format
from ..utils.operands import Gradients, Operands, Required
from .conv_planner import Block, ConvPlan

_convolution_backward = torch.ops.aten.convolution_backward.default


class Expansion(ABC):
    """For the blocks of one pass. Tensors are (samples, channels, *sizes), best channels-last."""

    def __init__(
        self, plan: ConvPlan, basis: Basis, operands: Operands, required: Required | None
    ) -> None:
        self.plan, self.basis, self.operands = plan, basis, operands

    @abstractmethod
    def pack_weights(self) -> Tensor:
        """The masked kernel that contracts the expansion."""

    @abstractmethod
    def expand(self, block: Block, x: Tensor) -> Tensor:
        """The planes of the padded x."""

    @abstractmethod
    def store_output(self, result: Tensor, y: Tensor) -> None:
        """y = result + bias"""

    @abstractmethod
    def load_gradient(self, block: Block, grad_y: Tensor) -> Tensor:
        """grad_y as an operand of the contractions. It also adds to the gradient of the bias."""

    @abstractmethod
    def backpropagate(self, block: Block, x: Tensor, grad: Tensor, grad_x: Tensor | None) -> Tensor:
        """Writes grad_x, and adds to the gradients of the basis, from that of the expansion.

        Returns the expansion if a weight's gradient is required. It may overwrite `grad`.
        """

    @abstractmethod
    def finalize(self, grad_weights: Tensor | None) -> Gradients:
        """The gradients of all but x, given that of the result of `pack_weights`."""


def forward(
    expansion_type: type[Expansion], plan: ConvPlan, basis: Basis, operands: Operands
) -> Tensor:
    x, geometry, dtype = operands.x, plan.geometry, plan.problem.dtype
    expansion, y = expansion_type(plan, basis, operands, None), None
    weights = expansion.pack_weights()
    for block in plan.blocks:
        x_block = _select_block(plan, x, block.input_index)
        result = _convolve(expansion.expand(block, x_block), weights, geometry, False)
        if y is None:
            # A 1-d result is a view, which a Function must not return.
            is_complete = x_block is x and x.dim() > 3 and operands.bias is None
            is_formatted = result.is_contiguous(memory_format=get_memory_format(geometry))
            if is_complete and is_formatted and result.dtype == dtype:
                return result
            shape = geometry.get_output_shape(x.shape, operands.weight.shape)
            y = allocate_batch(x, shape, dtype, geometry)
        expansion.store_output(result, _select_block(plan, y, block.output_index))
    assert y is not None
    return y


def backward(
    expansion_type: type[Expansion],
    plan: ConvPlan,
    basis: Basis,
    operands: Operands,
    grad_y: Tensor,
    required: Required,
) -> Gradients:
    x, geometry = operands.x, plan.geometry
    expansion = expansion_type(plan, basis, operands, required)
    weights, grad_weights = expansion.pack_weights(), None
    grad_x = allocate_batch(x, x.shape, x.dtype, geometry) if required.x else None
    if grad_x is not None and plan.has_split_samples:
        grad_x.zero_()
    for block in plan.blocks:
        x_block, terms = _select_block(plan, x, block.input_index), None
        grad = expansion.load_gradient(block, _select_block(plan, grad_y, block.output_index))
        if required.x or any(required.parameters):
            total = part = (
                grad_x if grad_x is None else _select_block(plan, grad_x, block.input_index)
            )
            if total is not None and plan.has_split_samples:  # such blocks overlap
                part = torch.empty_like(total)
            terms = _convolve(grad, weights, geometry, True)
            terms = expansion.backpropagate(block, x_block, terms, part)
            if total is not None and part is not None and part is not total:
                total += part
        if required.weight or required.base_weight:
            terms = expansion.expand(block, x_block) if terms is None else terms
            part = _compute_weight_gradient(grad, terms, weights, geometry)
            if grad_weights is not None:
                grad_weights += part
            else:
                grad_weights = part.float() if len(plan.blocks) > 1 and part.itemsize < 4 else part
    return expansion.finalize(grad_weights)._replace(x=grad_x)


def _select_block(plan: ConvPlan, tensor: Tensor, index: tuple[slice, ...]) -> Tensor:
    return tensor if len(plan.blocks) == 1 and not plan.has_split_samples else tensor[index]


# A 1-d convolution runs as a 2-d one, since ATen would copy its input to channels-first order.


def _get_options(geometry: Geometry, is_transposed: bool) -> tuple:
    stride, dilation = geometry.stride, geometry.dilation
    if len(stride) == 1:
        stride, dilation = (1, *stride), (1, *dilation)
    zeros = (0,) * len(stride)
    return stride, zeros, dilation, is_transposed, zeros, geometry.groups


def _convolve(x: Tensor, weights: Tensor, geometry: Geometry, is_transposed: bool) -> Tensor:
    options = _get_options(geometry, is_transposed)
    if x.dim() > 3:
        return torch.convolution(x, weights, None, *options)
    return torch.convolution(x.unsqueeze(2), weights.unsqueeze(2), None, *options).squeeze(2)


def _compute_weight_gradient(
    grad: Tensor, x: Tensor, weights: Tensor, geometry: Geometry
) -> Tensor:
    tensors = [t if t.dim() > 3 else t.unsqueeze(2) for t in (grad, x, weights)]
    options = _get_options(geometry, False)
    result = _convolution_backward(*tensors, None, *options, (False, True, False))[1]
    return result if x.dim() > 3 else result.squeeze(2)
