"""The convolution in standard, differentiable operators, which keep the whole expansion."""

import torch
from torch import Tensor
from torch.nn import functional

from ..bases import Basis
from ..bases.activations import ACTIVATIONS
from ..utils.conv_geometry import Geometry, format_output, pad_input
from ..utils.operands import Operands, cast
from ..utils.torch_modes import disable_autocast

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)


def evaluate_convolution(
    basis: Basis, activation: str | None, operands: Operands, geometry: Geometry, dtype: torch.dtype
) -> Tensor:
    compute_dtype = torch.promote_types(dtype, torch.float32)
    x = pad_input(cast(operands.x, compute_dtype), geometry.padding).transpose(0, 1)
    parameters = [cast(parameter, compute_dtype).unsqueeze(2) for parameter in operands.parameters]
    bias = None if operands.bias is None else cast(operands.bias, compute_dtype)
    with disable_autocast(x.device):
        pixels = x.flatten(1).contiguous()
        planes = basis.formula(pixels, *parameters)
        if operands.base_weight is not None:
            planes = torch.cat([planes, ACTIVATIONS[str(activation)].forward(pixels)[None]])
        shape = (planes.shape[0], geometry.groups, operands.weight.shape[2], *x.shape[1:])
        expansion = planes.reshape(shape).transpose(0, 1).movedim(3, 0).flatten(1, 3)
        weights = join_weights(operands, compute_dtype)
        y = _CONVOLUTIONS[x.dim() - 3](
            expansion, weights, bias, geometry.stride, 0, geometry.dilation, geometry.groups
        )
    return format_output(cast(y, dtype), geometry)


def join_weights(operands: Operands, dtype: torch.dtype) -> Tensor:
    """Masked, with the base weight as the last plane: (out, planes · in / groups, *kernel)."""
    weights = cast(operands.weight, dtype)
    if operands.base_weight is not None:
        weights = torch.cat([weights, cast(operands.base_weight, dtype).unsqueeze(1)], 1)
    if operands.mask is not None:
        weights = torch.where(operands.mask.unsqueeze(1), weights, 0)
    return weights.flatten(1, 2)
