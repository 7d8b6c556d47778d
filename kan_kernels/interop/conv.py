"""Converts torch-conv-kan's spline convolutions."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..bases import BSpline
from ..layers.conv import KANConv, KANConv1d, KANConv2d, KANConv3d
from ..utils.conv_geometry import pad_input
from .converter import Converter, identify_activation

_LAYER_TYPES = {nn.Conv1d: KANConv1d, nn.Conv2d: KANConv2d, nn.Conv3d: KANConv3d}
_MODULE_LISTS = ("base_conv", "spline_conv", "layer_norm", "prelus")


class NormalizedKANConv(nn.Module):
    """torch-conv-kan's layer: dropout(prelu(norm(conv(x)))), with a norm and a PReLU per group.

    That library pads the expansion with zeros, so the padding contributes nothing to its outputs.
    `conv` pads the input, so its curves' values at 0 are subtracted along the border.

    Args:
        conv: a convolution with zero padding.
        layer_norm, prelus: one module for each group of `conv`.
        dropout: None omits it.

    Shape:
        - input: (batch, in_channels, *sizes)
        - output: that of `conv`

    Example:
        >>> norms, prelus = nn.ModuleList([nn.InstanceNorm2d(8)]), nn.ModuleList([nn.PReLU()])
        >>> layer = kk.NormalizedKANConv(kk.KANConv2d(3, 8, 3, padding=1), norms, prelus)
        >>> layer(torch.randn(4, 3, 16, 16)).shape
        torch.Size([4, 8, 16, 16])
    """

    def __init__(
        self,
        conv: KANConv,
        layer_norm: nn.ModuleList,
        prelus: nn.ModuleList,
        dropout: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.conv, self.layer_norm, self.prelus, self.dropout = conv, layer_norm, prelus, dropout

    def forward(self, x: Tensor) -> Tensor:
        y, outputs = self.conv(x), []
        if any(map(any, padding := self.conv._get_geometry().padding)):
            y = y - self._evaluate_border(x, padding).to(y.dtype)
        groups = zip(y.chunk(self.conv.groups, 1), self.layer_norm, self.prelus, strict=True)
        for group, norm, prelu in groups:
            output = prelu(norm(group))
            outputs.append(output if self.dropout is None else self.dropout(output))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _evaluate_border(self, x: Tensor, padding: list[tuple[int, int]]) -> Tensor:
        """The contribution of the padding to each output of `conv`, for one sample."""
        conv = self.conv
        kernel = conv.edge_functions(x.new_zeros(1))[0].sum(1, keepdim=True)
        is_padding = 1 - pad_input(kernel.new_ones(1, 1, *x.shape[2:]), padding)
        convolve = getattr(nn.functional, f"conv{conv.dim_count}d")
        return convolve(is_padding, kernel, None, conv.stride, 0, conv.dilation)


def _matches_layer(module: nn.Module) -> bool:
    has_lists = all(isinstance(module._modules.get(name), nn.ModuleList) for name in _MODULE_LISTS)
    return has_lists and isinstance(getattr(module, "grid", None), Tensor)


def _build_layer(module: Any) -> nn.Module:
    first = module.spline_conv[0]
    convolutions = [*module.spline_conv, *module.base_conv]
    layer_type = _LAYER_TYPES.get(type(first))
    if layer_type is None or any(type(conv) is not type(first) for conv in convolutions):
        names = sorted({type(conv).__name__ for conv in convolutions})
        raise ValueError(f"expected its convolutions to be one of nn.Conv1d, 2d or 3d, got {names}")
    groups, base = len(module.spline_conv), module.base_conv[0]
    terms = first.in_channels // base.in_channels
    degree, knots = len(module.grid) - terms - 1, module.grid.detach()
    grid_range = (float(knots[degree]), float(knots[-degree - 1]))
    device = first.weight.device
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        conv: Any = layer_type(
            groups * base.in_channels,
            groups * base.out_channels,
            *(first.kernel_size, first.stride, first.padding, first.dilation, groups, False),
            device=device,
            dtype=first.weight.dtype,
            basis=BSpline(terms - degree, degree, grid_range),
            base=identify_activation(module.base_activation),
        )
    with torch.no_grad():
        conv.basis.knots.copy_(knots[:, None])
        conv.weight.copy_(
            _stack_weights(module.spline_conv).unflatten(1, (-1, terms)).transpose(1, 2)
        )
        conv.base_weight.copy_(_stack_weights(module.base_conv))
    conv.weight.requires_grad_(first.weight.requires_grad)
    conv.base_weight.requires_grad_(base.weight.requires_grad)
    others = (module.layer_norm, module.prelus, getattr(module, "dropout", None))
    return NormalizedKANConv(conv, *copy.deepcopy(others))


def _stack_weights(convolutions: Any) -> Tensor:
    if len({conv.weight.requires_grad for conv in convolutions}) > 1:
        raise ValueError("expected all of its groups to be frozen or none, got both kinds")
    return torch.cat([conv.weight for conv in convolutions])


def _make_input(replacement: Any) -> Tensor:
    """Large enough for a norm over the outputs, and with values beyond both ends of the grid."""
    conv = replacement.conv
    extents = conv._get_geometry().get_extents(conv.kernel_size)
    sizes = [extent + 2 * stride for extent, stride in zip(extents, conv.stride, strict=True)]
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(2, conv.in_channels, *sizes, dtype=torch.float64, generator=generator)
    return torch.lerp(conv.basis.knots.min(), conv.basis.knots.max(), 1.2 * x - 0.1)


CONVERTER = Converter(_matches_layer, _build_layer, _make_input)
