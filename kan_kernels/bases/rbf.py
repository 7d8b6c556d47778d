"""Gaussian radial basis functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..utils.validation import MAX_TERMS, check_size, parse_range
from . import radial
from .base import Basis, Pullback
from .derivatives import attach_derivatives
from .layout import materialize
from .radial import MIN_WIDTH

__all__ = ["MIN_WIDTH", "RBF"]

# exp(-64) is negligible in any sum. The clamp avoids inf·0, and denormals, which are slow on CPUs.
_MAX_DISTANCE = 8.0


@dataclass(frozen=True)
class RBF(Basis):
    """The terms exp(-((x - c) / h)²), with c = grid + offset and h = max(|width|, 1e-4).

    Args:
        centers: the number of Gaussians.
        grid_range: the interval that contains the initial centers.
        random: draws the centers and widths. By default the centers are uniform, and the width is
            their spacing.
        fixed, shared: as in `Basis`.

    Shape:
        - `offset` and `width`: (terms, in), learned
        - `grid`: (terms, in), a buffer

    Example:
        >>> kk.KANLinear(20, 30, kk.RBF(centers=5)).basis.grid[:, 0]
        tensor([-2., -1.,  0.,  1.,  2.])
    """

    centers: int = 8
    grid_range: tuple[float, float] = (-2.0, 2.0)
    random: bool = False
    learned = ("offset", "width")

    def __post_init__(self) -> None:
        check_size("centers", self.centers, MAX_TERMS)
        object.__setattr__(self, "grid_range", parse_range(self.grid_range))

    @property
    def terms(self) -> int:
        return self.centers

    def initial_parameters(self, in_features: int) -> dict[str, Tensor]:
        if self.random:
            centers, widths = torch.rand(2, self.centers, in_features, dtype=torch.float64)
        else:
            centers, widths = radial.space_uniformly(self.centers, in_features)
        offset, width, grid = radial.scale_to_range(centers, widths, self.grid_range)
        return {"offset": offset, "width": width, "grid": grid}

    def with_terms(self, terms: int) -> RBF:
        return replace(self, centers=terms)

    def usual_range(self, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        return radial.get_covered_range(*parameters)

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        z = radial.compute_distances(x, *parameters, limit=_MAX_DISTANCE)
        return torch.exp(-z * z)

    def trace_terms(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        offset, width, grid = parameters
        z = (x - (grid + offset)) * materialize(radial.invert_width(width))
        bounded = z.detach().clamp(-_MAX_DISTANCE, _MAX_DISTANCE)
        terms = torch.exp(-bounded * bounded)
        return [attach_derivatives(z, terms, [-2 * bounded * terms])]

    def evaluate_terms(self, x: Tensor, *parameters: Tensor) -> Tensor:
        offset, width, grid = parameters
        z = radial.write_distances(x, grid + offset, radial.invert_width(width), _MAX_DISTANCE)
        return radial.compute_gaussian(z, 1, out=z)

    def linearize(
        self, required: Sequence[bool], x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Pullback]:
        offset, width, grid = parameters
        inverse_width = radial.invert_width(width)
        z = radial.write_distances(x, grid + offset, inverse_width, _MAX_DISTANCE)
        terms = radial.compute_gaussian(z, 1)
        return terms, lambda grad: radial.pull_back_distances(
            required, grad.mul_(terms).mul_(z), z, inverse_width + inverse_width, width
        )
