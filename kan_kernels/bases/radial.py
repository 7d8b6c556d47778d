"""The normalised distance z = (x - center) / width, for Gaussians and wavelets.

The center is a fixed `grid` plus a learned `offset`, so that centers stay distinct in half
precision and under weight decay.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from .layout import allocate_terms, sum_terms

MIN_WIDTH = 1e-4
_LOG2_E = math.log2(math.e)


def space_uniformly(count: int, in_features: int) -> tuple[Tensor, Tensor]:
    """Uniform centers in [0, 1] and their spacing, each (count, in)."""
    centers = torch.linspace(0, 1, count, dtype=torch.float64) + (0.5 if count == 1 else 0)
    centers = centers[:, None].expand(count, in_features)
    return centers, torch.full_like(centers, 1 / max(count - 1, 1))


def scale_to_range(
    centers: Tensor, widths: Tensor, grid_range: tuple[float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    """The initial offset, width and grid, from centers and widths relative to `grid_range`."""
    low, high = grid_range
    width = (widths * (high - low)).clamp(min=2 * MIN_WIDTH)
    return torch.zeros(centers.shape), width, low + centers * (high - low)


def get_covered_range(offset: Tensor, width: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's interval within one width of a center."""
    center, width = grid + offset, width.abs().clamp(min=MIN_WIDTH)
    return (center - width).amin(0), (center + width).amax(0)


def invert_width(width: Tensor) -> Tensor:
    return width.abs().clamp(min=MIN_WIDTH).reciprocal()


def compute_distances(
    x: Tensor, offset: Tensor, width: Tensor, grid: Tensor, *, limit: float
) -> Tensor:
    """z, clamped to ±limit, in differentiable operators."""
    return ((x - (grid + offset)) * invert_width(width)).clamp(-limit, limit)


def write_distances(x: Tensor, center: Tensor, inverse_width: Tensor, limit: float) -> Tensor:
    """z, clamped to ±limit, without autograd."""
    distances = torch.sub(x, center, out=allocate_terms(x, len(center)))
    return distances.mul_(inverse_width).clamp_(-limit, limit)


def compute_gaussian(z: Tensor, rate: float, out: Tensor | None = None) -> Tensor:
    """exp(-rate·z²), without autograd. On a CPU exp2 is faster than exp."""
    return torch.addcmul(z.new_zeros(()), z, z, value=-rate * _LOG2_E, out=out).exp2_()


def pull_back_distances(
    required: Sequence[bool], grad: Tensor, z: Tensor, factor: Tensor, width: Tensor
) -> list[Tensor | None]:
    """The gradients of x, offset, width and grid, given that grad·factor is that of each center."""
    requires_x, requires_offset, requires_width, requires_grid = required
    grad_x = sum_terms(grad, -factor) if requires_x else None
    grad_center = grad_width = None
    if requires_offset or requires_grid:
        grad_center = grad.sum(2, keepdim=True).mul_(factor)
    if requires_width:
        sign = hardshrink(width, MIN_WIDTH).sign_()  # 0 where the width is clamped
        grad_width = grad.mul_(z).sum(2, keepdim=True).mul_(factor).mul_(sign)
    grad_grid = grad_center.clone() if requires_grid and grad_center is not None else None
    return [grad_x, grad_center, grad_width, grad_grid]
