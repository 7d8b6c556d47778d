"""Copies between the tensors of a convolution and the channels-last operands of cuDNN."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.conv_geometry import make_channels_last
from ..utils.operands import Operands
from ..utils.problem import cdiv
from .intrinsics import round_to
from .launch import Launch, cache_launch

_TILE_SIZE, _MAX_TILE_CHANNELS, _MAX_TILE_PIXELS = 2048, 64, 256
_TILE_DEPTH, _MAX_TILE_TAPS = 64, 16


@triton.jit(do_not_specialize=["pixel_count"])
def copy_pixels_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    source_sizes: tl.tuple,
    source_strides: tl.tuple,
    target_sizes: tl.tuple,
    target_strides: tl.tuple,
    shifts: tl.tuple,
    pixel_count: tl.tensor,
    CHANNELS: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """target[n, c, p] = source[n, c, p - shifts] + bias[c], where the source is 0 out of bounds.

    Pixels are the last axis of a tile, which Triton coalesces unless channels are contiguous.
    """
    CHANNEL_TILES: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    c = tl.program_id(0) % CHANNEL_TILES * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    index = tl.program_id(0) // CHANNEL_TILES * BLOCK_P + tl.arange(0, BLOCK_P)[None, :]
    in_target = index < pixel_count
    in_source = in_target
    source, target = tl.full((1, BLOCK_P), 0, tl.int64), tl.full((1, BLOCK_P), 0, tl.int64)
    for dim in tl.static_range(DIMS - 1, -1, -1):
        position = index % target_sizes[dim]
        index = index // target_sizes[dim]
        target += position.to(tl.int64) * target_strides[dim + 2]
        position -= shifts[dim]
        source += position.to(tl.int64) * source_strides[dim + 2]
        in_source &= (position >= 0) & (position < source_sizes[dim])
    source += index.to(tl.int64) * source_strides[0]
    target += index.to(tl.int64) * target_strides[0]
    pointers = source_ptr + source + c.to(tl.int64) * source_strides[1]
    values = tl.load(pointers, in_source & (c < CHANNELS), other=0.0)
    if bias_ptr is not None:
        values = values.to(tl.float32) + tl.load(bias_ptr + c, c < CHANNELS).to(tl.float32)
    pointers = target_ptr + target + c.to(tl.int64) * target_strides[1]
    tl.store(pointers, round_to(values, target_ptr.dtype.element_ty), in_target & (c < CHANNELS))


@cache_launch
def _build_pixel_launch(
    device: torch.device, source: tuple, target: tuple, padding: tuple, is_cropping: bool
) -> Launch:
    (source_shape, source_strides), (shape, strides) = source, target
    block_c = min(triton.next_power_of_2(shape[1]), _MAX_TILE_CHANNELS)
    block_p, pixel_count = (
        min(_TILE_SIZE // block_c, _MAX_TILE_PIXELS),
        math.prod(shape) // shape[1],
    )
    shifts = tuple(-before if is_cropping else before for before, _ in padding)
    return Launch(
        copy_pixels_kernel,
        device,
        (cdiv(shape[1], block_c) * cdiv(pixel_count, block_p),),
        source_sizes=tuple(source_shape[2:]),
        source_strides=source_strides,
        target_sizes=tuple(shape[2:]),
        target_strides=strides,
        shifts=shifts or (0,) * (len(shape) - 2),
        pixel_count=pixel_count,
        CHANNELS=shape[1],
        DIMS=len(shape) - 2,
        BLOCK_C=block_c,
        BLOCK_P=block_p,
    )


def launch_copy_pixels(
    source: Tensor,
    target: Tensor,
    padding: tuple[tuple[int, int], ...] = (),
    *,
    is_cropping: bool = False,
    bias: Tensor | None = None,
) -> None:
    """Adds `padding` to a batch with any strides, or removes it, and casts the result."""
    if target.numel():
        layouts = (source.shape, source.stride()), (target.shape, target.stride())
        _build_pixel_launch(target.device, *layouts, padding, is_cropping)(source, target, bias)


@triton.jit
def copy_weights_kernel(
    packed_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    base_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    TERMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUPED: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    UNPACK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Casts and masks the weights into packed[out, tap, depth], or their gradients out of it.

    The depth is (channels, planes) if GROUPED, and otherwise (planes, channels) and then zeros.
    CHANNELS_LAST has the memory formats of the base weight and of the mask.
    """
    DEPTH_TILES: tl.constexpr = (DEPTH + BLOCK_D - 1) // BLOCK_D
    TAP_TILES: tl.constexpr = (TAPS + BLOCK_T - 1) // BLOCK_T
    program = tl.program_id(0)
    o = (program // (DEPTH_TILES * TAP_TILES)).to(tl.int64)
    tap = program // DEPTH_TILES % TAP_TILES * BLOCK_T + tl.arange(0, BLOCK_T)[None, :]
    j = program % DEPTH_TILES * BLOCK_D + tl.arange(0, BLOCK_D)[:, None]
    if GROUPED:
        m, i = j % (DEPTH // CHANNELS), j // (DEPTH // CHANNELS)
    else:
        m, i = j // CHANNELS, j % CHANNELS
    in_bounds = (tap < TAPS) & (j < DEPTH)
    packed_ptr += (o * TAPS + tap) * DEPTH + j
    weight_offsets = ((o * TERMS + m) * CHANNELS + i) * TAPS + tap
    first, last = (o * CHANNELS + i) * TAPS + tap, (o * TAPS + tap) * CHANNELS + i
    is_active = in_bounds
    if mask_ptr is not None:
        is_active &= tl.load(mask_ptr + (last if CHANNELS_LAST & 2 else first), in_bounds, 0) != 0
    base_offsets = last if CHANNELS_LAST & 1 else first
    if UNPACK:
        values = tl.where(is_active, tl.load(packed_ptr, in_bounds).to(tl.float32), 0.0)
        if weight_ptr is not None:
            gradient = round_to(values, weight_ptr.dtype.element_ty)
            tl.store(weight_ptr + weight_offsets, gradient, in_bounds & (m < TERMS))
        if base_ptr is not None:
            base_gradient = round_to(values, base_ptr.dtype.element_ty)
            tl.store(base_ptr + base_offsets, base_gradient, in_bounds & (m == TERMS))
    else:
        values = tl.load(weight_ptr + weight_offsets, in_bounds & (m < TERMS), 0.0).to(tl.float32)
        if base_ptr is not None:
            values += tl.load(base_ptr + base_offsets, in_bounds & (m == TERMS), 0.0).to(tl.float32)
        values = tl.where(is_active, values, 0.0)
        tl.store(packed_ptr, round_to(values, packed_ptr.dtype.element_ty), in_bounds)


@cache_launch
def _build_weight_launch(
    device: torch.device,
    shape: torch.Size,
    depth: int,
    is_grouped: bool,
    formats: int,
    is_unpacking: bool,
) -> Launch:
    tap_count = math.prod(shape[3:])
    block_taps = min(triton.next_power_of_2(tap_count), _MAX_TILE_TAPS)
    return Launch(
        copy_weights_kernel,
        device,
        (shape[0] * cdiv(tap_count, block_taps) * cdiv(depth, _TILE_DEPTH),),
        TERMS=shape[1],
        CHANNELS=shape[2],
        TAPS=tap_count,
        DEPTH=depth,
        GROUPED=is_grouped,
        CHANNELS_LAST=formats,
        UNPACK=is_unpacking,
        BLOCK_T=block_taps,
        BLOCK_D=_TILE_DEPTH,
    )


def launch_copy_weights(
    packed: Tensor,
    operands: Operands,
    is_grouped: bool,
    gradients: tuple[Tensor | None, Tensor | None] | None = None,
) -> None:
    """Packs the weights, or unpacks into the contiguous `gradients` of weight and base_weight.

    `packed` is (out, depth, *kernel) in channels-last order.
    """
    weight, base = gradients or (operands.weight.contiguous(), operands.base_weight)
    edges, formats = [base, operands.mask], 0
    for index, tensor in enumerate(edges):
        if tensor is not None and not tensor.is_contiguous():
            edges[index], formats = make_channels_last(tensor), formats | 1 << index
    flags = (is_grouped, formats, gradients is not None)
    _build_weight_launch(packed.device, operands.weight.shape, packed.shape[1], *flags)(
        packed, weight, *edges
    )
