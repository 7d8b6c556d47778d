"""The arguments of a convolution, and the sizes and memory formats that follow from them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .validation import MAX_FEATURES, check_size

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class InputShapeError(ValueError, RuntimeError):
    """A ValueError as in the other layers, and a RuntimeError as in `nn.Conv2d`."""


class Geometry(NamedTuple):
    """Each sequence has one element for each spatial dimension."""

    stride: Sequence[int]
    padding_before: Sequence[int]
    padding_after: Sequence[int]
    dilation: Sequence[int]
    groups: int
    is_channels_last: bool = False  # the memory format of the output and of the input's gradient

    @property
    def padding(self) -> list[tuple[int, int]]:
        return list(zip(self.padding_before, self.padding_after, strict=True))

    def get_extents(self, kernel_size: Sequence[int]) -> list[int]:
        """The sizes of the dilated kernel."""
        return [d * (k - 1) + 1 for d, k in zip(self.dilation, kernel_size, strict=True)]

    def get_output_shape(self, x_shape: Sequence[int], weight_shape: Sequence[int]) -> list[int]:
        extents = self.get_extents(weight_shape[3:])
        dims = zip(x_shape[2:], self.padding, extents, self.stride, strict=True)
        sizes = [(size + a + b - extent) // stride + 1 for size, (a, b), extent, stride in dims]
        return [x_shape[0], weight_shape[0], *sizes]


def parse_sizes(name: str, value: Any, dim_count: int, least: int = 1) -> tuple[int, ...]:
    """One integer for each spatial dimension."""
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(sizes) not in (1, dim_count):
        raise ValueError(f"expected {name} to have 1 or {dim_count} elements, got {value!r}")
    for size in sizes:
        check_size(name, size, MAX_FEATURES, least)
    return tuple([int(size) for size in sizes]) * (dim_count // len(sizes))


def parse_geometry(
    kernel_size: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: int, mode: str
) -> Geometry:
    """Validates the arguments of `nn.Conv2d`, where `mode` is its `padding_mode`."""
    dim_count = len(kernel_size)
    stride = parse_sizes("stride", stride, dim_count)
    dilation = parse_sizes("dilation", dilation, dim_count)
    check_size("groups", groups, MAX_FEATURES)
    if mode not in PADDING_MODES:
        raise ValueError(f"expected padding_mode to be one of {PADDING_MODES}, got {mode!r}")
    if not isinstance(padding, str):
        before = after = parse_sizes("padding", padding, dim_count, 0)
    elif padding == "valid":
        before = after = (0,) * dim_count
    elif padding != "same":
        raise ValueError(f"expected padding to be 'same', 'valid' or integers, got {padding!r}")
    elif max(stride) > 1:
        raise ValueError(f"expected a stride of 1 with padding='same', got {stride}")
    else:
        totals = [d * (int(k) - 1) for d, k in zip(dilation, kernel_size, strict=True)]
        before, after = tuple([t // 2 for t in totals]), tuple([t - t // 2 for t in totals])
    return Geometry(stride, before, after, dilation, int(groups))


def pad_input(x: Tensor, padding: Sequence[tuple[int, int]], mode: str = "zeros") -> Tensor:
    """Pads the spatial dimensions of a batch. With zeros, a negative amount crops."""
    if mode == "zeros":
        amounts = [amount for pair in reversed(padding) for amount in pair]
        return torch.nn.functional.pad(x, amounts) if any(amounts) else x
    # Unlike these slices, `pad` keeps its input and has a backward pass with atomic additions.
    for dim, (before, after) in enumerate(padding, 2):
        size = x.shape[dim]
        if mode != "replicate" and max(before, after) > size - (mode == "reflect"):
            raise InputShapeError(
                f"expected an input large enough for {mode} padding of {(before, after)}, "
                f"got size {size} in dimension {dim}"
            )
        if mode == "reflect":
            head = x.narrow(dim, 1, before).flip(dim)
            tail = x.narrow(dim, size - 1 - after, after).flip(dim)
            x = torch.cat([head, x, tail], dim)
        elif mode == "circular":
            x = torch.cat([x.narrow(dim, size - before, before), x, x.narrow(dim, 0, after)], dim)
        else:
            x = torch.cat(
                [x.narrow(dim, 0, 1)] * before + [x] + [x.narrow(dim, -1, 1)] * after, dim
            )
    return x


def is_channels_last(tensor: Tensor | None) -> bool:
    """Whether a batch or a kernel with these strides would give `nn.Conv2d` such an output."""
    if tensor is None or tensor.dim() < 4 or tensor.stride(1) != 1:
        return False
    shape, strides = tensor.shape, tensor.stride()
    return bool(strides[-1] >= shape[1] and strides[0] >= max(2, strides[2] * shape[2]))


@lru_cache(maxsize=1024)
def get_channels_last_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [shape[1] * math.prod(shape[dim + 1 :]) for dim in range(1, len(shape))]
    return (strides[0], 1, *strides[1:])


def make_channels_last(tensor: Tensor) -> Tensor:
    """For any number of spatial dimensions, and with the same strides whatever their sizes."""
    shape, strides = tensor.shape, get_channels_last_strides(tensor.shape)
    return (
        tensor
        if tensor.stride() == strides
        else tensor.new_empty_strided(shape, strides).copy_(tensor)
    )


def get_memory_format(geometry: Geometry) -> torch.memory_format:
    if not geometry.is_channels_last:
        return torch.contiguous_format
    return torch.channels_last if len(geometry.stride) == 2 else torch.channels_last_3d


def allocate_batch(
    x: Tensor, shape: Sequence[int], dtype: torch.dtype, geometry: Geometry
) -> Tensor:
    """An output or a gradient on the device of x."""
    memory_format = get_memory_format(geometry)
    return torch.empty(shape, dtype=dtype, device=x.device, memory_format=memory_format)


def format_output(y: Tensor, geometry: Geometry) -> Tensor:
    if geometry.is_channels_last:
        return y.movedim(1, -1).contiguous().movedim(-1, 1)  # vmap refuses `memory_format`
    return y.contiguous()
