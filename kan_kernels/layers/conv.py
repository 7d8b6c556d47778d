"""The KAN convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..backends.conv_planner import ConvPlan
from ..backends.plan import Plan
from ..bases import Basis
from ..ops.conv import Options, apply_convolution, explain_convolution
from ..ops.conv_signature import check_conv_input
from ..ops.linear import get_backend
from ..utils.conv_geometry import Geometry, pad_input, parse_geometry, parse_sizes
from ..utils.operands import Operands
from ..utils.validation import MAX_FEATURES, check_size
from .base import PARAMETER_NAMES, KANLayer
from .basis_state import get_tensors

torch.fx.wrap("_convolve")  # symbolic tracing takes the call as a leaf


class KANConv(KANLayer):
    """The base class of the convolutions. See `KANConv2d`."""

    dim_count: int  # of the spatial dimensions

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: str | int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        basis: Basis | str = "bspline",
        base: bool | str = True,
    ) -> None:
        self.kernel_size = parse_sizes("kernel_size", kernel_size, self.dim_count)
        geometry = parse_geometry(self.kernel_size, stride, padding, dilation, groups, padding_mode)
        for name, count in (("in_channels", in_channels), ("out_channels", out_channels)):
            check_size(name, count, MAX_FEATURES)
            if count % groups:
                raise ValueError(f"expected groups to divide {name}={count}, got {groups}")
        self.in_channels, self.out_channels = int(in_channels), int(out_channels)
        self.stride, self.dilation, self.groups = geometry.stride, geometry.dilation, int(groups)
        self.padding = padding if isinstance(padding, str) else geometry.padding_before
        self.padding_mode = padding_mode
        super().__init__(in_channels, out_channels, basis, base, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        basis: Any = self._modules["basis"]
        tensors = (x, *get_tensors(self, PARAMETER_NAMES), self._get_mask(x), basis(x))
        activation = self.base_activation or "silu"
        return _convolve(
            self.dim_count, basis.description, activation, tensors, self._get_options()
        )

    @property
    def backend(self) -> str:
        """The backend that a call would run on now: "triton" or "torch"."""
        return get_backend(self.basis.description, self.weight)

    def explain(self, x: Tensor) -> ConvPlan | Plan:
        """Returns the plan that a call on x would run, without running it. It prints readably."""
        tensors = (self.weight, None, self.base_weight, self.bias, self.mask, self.basis.tensors())
        description, activation = self.basis.description, self.base_activation or "silu"
        return explain_convolution(
            self.dim_count, description, activation, Operands(x, *tensors), self._get_options()
        )

    def _get_options(self) -> Options:
        return self.stride, self.padding, self.dilation, self.groups, self.padding_mode

    def _get_geometry(self) -> Geometry:
        return parse_geometry(self.kernel_size, *self._get_options())

    def _get_shapes(self, terms: int) -> dict[str, tuple[int, ...]]:
        edges = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        return {"weight": (edges[0], terms, *edges[1:]), "base_weight": edges, "mask": edges}

    def _to_curve_layout(self, tensor: Tensor) -> Tensor:
        grouped = tensor.flatten(3).unflatten(0, (self.groups, -1))
        return grouped.permute(1, 4, 2, 0, 3).flatten(3).flatten(0, 1)

    def _from_curve_layout(self, tensor: Tensor) -> Tensor:
        tap_count = math.prod(self.kernel_size)
        grouped = tensor.unflatten(2, (self.groups, -1)).unflatten(0, (-1, tap_count))
        return grouped.permute(3, 0, 2, 4, 1).flatten(0, 1).unflatten(3, self.kernel_size)

    def _to_rows(self, x: Tensor) -> Tensor:
        """With the padding, since the curves are evaluated there too."""
        check_conv_input(x, self.weight, self.groups)
        batch = x if x.dim() == self.dim_count + 2 else x.unsqueeze(0)
        padded = pad_input(batch, self._get_geometry().padding, self.padding_mode)
        return padded.movedim(1, -1).reshape(-1, self.in_channels)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            try:
                return fn(tensor)
            except RuntimeError as error:
                # `Module.to` applies a memory format to every tensor of rank 4 or 5.
                if tensor.dim() != self.dim_count + 3 or "required rank" not in str(error):
                    raise
                return fn(tensor.flatten()).view(tensor.shape)

        return super()._apply(convert, recurse)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return (
            f"{self.in_channels}, {self.out_channels}, {options}, "
            f"base={self.base_activation or False!r}, bias={self.bias is not None}"
        )


def _convolve(
    dim_count: int, basis: Basis, activation: str, tensors: tuple, options: Options
) -> Tensor:
    return apply_convolution(dim_count, basis, activation, Operands(*tensors), options)


class KANConv1d(KANConv):
    """A KAN convolution over one dimension. Its arguments and attributes are those of `KANConv2d`.

    Shape:
        - input: ([batch,] in_channels, length)
        - output: ([batch,] out_channels, the length that `nn.Conv1d` gives)

    Example:
        >>> kk.KANConv1d(3, 8, 5, padding="same")(torch.randn(4, 3, 50)).shape
        torch.Size([4, 8, 50])
    """

    dim_count = 1


class KANConv2d(KANConv):
    """A convolution with a learned curve for each element of its kernel.

    It equals `KANLinear` on each patch of the padded input, so a padding of zeros contributes the
    curves' values at 0. The parameters of the basis belong to the input channels.

    Args:
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            padding_mode, device, dtype: as in `nn.Conv2d`.
        basis, base: as in `KANLinear`.

    Shape:
        - input: ([batch,] in_channels, height, width)
        - output: ([batch,] out_channels, the height and width that `nn.Conv2d` gives)

    Attributes:
        weight: (out_channels, terms, in_channels / groups, *kernel_size)
        base_weight: (out_channels, in_channels / groups, *kernel_size), or None
        bias: (out_channels,), or None
        mask: in the shape of `base_weight`. See `KANLayer` for it and the other attributes.

    Example:
        >>> layer = kk.KANConv2d(3, 8, 3, stride=2, padding=1, basis="chebyshev")
        >>> layer(torch.randn(4, 3, 16, 16)).shape
        torch.Size([4, 8, 8, 8])
    """

    dim_count = 2


class KANConv3d(KANConv):
    """A KAN convolution over three dimensions, with the arguments and attributes of `KANConv2d`.

    Shape:
        - input: ([batch,] in_channels, depth, height, width)
        - output: ([batch,] out_channels, the sizes that `nn.Conv3d` gives)

    Example:
        >>> kk.KANConv3d(3, 8, (1, 3, 3))(torch.randn(4, 3, 5, 8, 8)).shape
        torch.Size([4, 8, 5, 6, 6])
    """

    dim_count = 3
