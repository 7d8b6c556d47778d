"""The expansion of a convolution's blocks in PyTorch operators."""

import torch
from torch import Tensor

from ..bases import Basis
from ..bases.activations import ACTIVATIONS
from ..utils.conv_geometry import make_channels_last, pad_input
from ..utils.operands import Gradients, Operands, PerOperand, Required, cast
from .conv_blocks import Expansion
from .conv_planner import Block, ConvPlan
from .conv_reference import join_weights


class BlockExpansion(Expansion):
    """A pixel's channels are (groups, planes, in / groups), and a basis takes (in, pixels)."""

    def __init__(
        self, plan: ConvPlan, basis: Basis, operands: Operands, required: Required | None
    ) -> None:
        super().__init__(plan, basis, operands, required)
        self.dtype = torch.promote_types(plan.problem.dtype, torch.float32)
        self.parameters = [cast(tensor, self.dtype).unsqueeze(2) for tensor in operands.parameters]
        self.activation = ACTIVATIONS.get(str(plan.problem.activation))
        if required is not None:
            self.required = required
            self.grad_bias, *self.grad_parameters = [
                tensor.new_zeros(tensor.shape, dtype=self.dtype) if flag else None  # type: ignore[union-attr]
                for tensor, flag in zip(
                    (operands.bias, *self.parameters),
                    (required.bias, *required.parameters),
                    strict=True,
                )
            ]

    def pack_weights(self) -> Tensor:
        return make_channels_last(join_weights(self.operands, self.dtype))

    def _load_pixels(self, block: Block, x: Tensor) -> Tensor:
        return pad_input(cast(x, self.dtype).transpose(0, 1), block.padding).flatten(1).contiguous()

    def _view_planes(self, expansion: Tensor) -> Tensor:
        """A channels-last expansion as (planes, groups, in / groups, pixels)."""
        shape = (-1, self.plan.geometry.groups, self.plan.problem.plane_count)
        return (
            expansion.movedim(1, -1).view(*shape, self.operands.weight.shape[2]).permute(2, 1, 3, 0)
        )

    def _store_planes(self, expansion: Tensor, terms: Tensor, pixels: Tensor) -> Tensor:
        planes = self._view_planes(expansion)
        planes[: len(terms)] = terms.unflatten(1, planes.shape[1:3])
        if self.activation is not None:
            planes[-1] = self.activation.forward(pixels).view(planes.shape[1:])
        return expansion

    def expand(self, block: Block, x: Tensor) -> Tensor:
        pixels = self._load_pixels(block, x)
        expansion = pixels.new_empty(*block.shape, self.plan.depth).movedim(-1, 1)
        terms = self.basis.evaluate_terms(pixels, *self.parameters)
        return self._store_planes(expansion, terms, pixels)

    def store_output(self, result: Tensor, y: Tensor) -> None:
        if (bias := self.operands.bias) is not None:
            result.movedim(1, -1).add_(bias)
        y.copy_(result)

    def load_gradient(self, block: Block, grad_y: Tensor) -> Tensor:
        grad = make_channels_last(cast(grad_y, self.dtype))
        if self.grad_bias is not None:
            self.grad_bias += grad.sum([0, *range(2, grad.dim())])
        return grad

    def backpropagate(self, block: Block, x: Tensor, grad: Tensor, grad_x: Tensor | None) -> Tensor:
        required, pixels, grad = (
            self.required,
            self._load_pixels(block, x),
            make_channels_last(grad),
        )
        flags = (required.x, *required.parameters)
        terms, pullback = self.basis.linearize(flags, pixels, *self.parameters)
        planes = self._view_planes(grad).clone(memory_format=torch.contiguous_format).flatten(1, 2)
        if required.weight or required.base_weight:
            self._store_planes(grad, terms, pixels)
        grad_pixels, *parts = pullback(planes[: len(terms)])
        for total, part in zip(self.grad_parameters, parts, strict=True):
            if total is not None and part is not None:
                total += part.sum_to_size(total.shape)
        if grad_x is not None and grad_pixels is not None:
            if self.activation is not None:
                grad_pixels = self.activation.backward(planes[-1], pixels).add_(grad_pixels)
            cropping = [(-before, -after) for before, after in block.padding]
            grad_x.copy_(pad_input(grad_pixels.unflatten(1, block.shape), cropping).transpose(0, 1))
        return grad

    def finalize(self, grad_weights: Tensor | None) -> Gradients:
        operands, required = self.operands, self.required
        grad_weight = grad_base = None
        if grad_weights is not None:
            planes = grad_weights.unflatten(1, (self.plan.problem.plane_count, -1))
            if operands.mask is not None:
                planes = torch.where(operands.mask.unsqueeze(1), planes, 0)
            grad_weight = planes[:, : self.basis.terms] if required.weight else None
            grad_base = planes[:, -1] if required.base_weight else None
        return PerOperand(
            x=None,
            weight=_copy_like(grad_weight, operands.weight),
            amplitude=None,
            base_weight=_copy_like(grad_base, operands.base_weight),
            bias=_copy_like(self.grad_bias, operands.bias),
            mask=None,
            parameters=list(map(_copy_like, self.grad_parameters, operands.parameters)),
        )


def _copy_like(gradient: Tensor | None, operand: Tensor | None) -> Tensor | None:
    if gradient is None or operand is None:
        return None
    return operand.new_empty(operand.shape).copy_(gradient.reshape(operand.shape))
