"""The Mexican-hat wavelet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..utils.validation import MAX_TERMS, check_size, parse_range
from . import radial
from .base import Basis, Pullback

PEAK = 2 / (math.sqrt(3) * math.pi**0.25)  # makes the integral of the wavelet's square 1
_MAX_DISTANCE = 11.0  # exp(-11²/2) is negligible in any sum; the clamp avoids inf·0 and denormals


@dataclass(frozen=True)
class MexicanHat(Basis):
    """The terms 2/(√3·π^¼)·(1 - z²)·exp(-z²/2), with z = (x - grid - shift)/max(|scale|, 1e-4).

    Args:
        terms: the number of wavelets.
        grid_range: the interval over which the initial centers are uniform. The initial scale is
            their spacing.
        fixed, shared: as in `Basis`.

    Shape:
        - `shift` and `scale`: (terms, in), learned
        - `grid`: (terms, in), a buffer

    Example:
        >>> kk.KANLinear(20, 30, kk.MexicanHat(terms=4)).basis.scale.shape
        torch.Size([4, 20])
    """

    terms: int = 8
    grid_range: tuple[float, float] = (-2.0, 2.0)
    learned = ("shift", "scale")

    def __post_init__(self) -> None:
        check_size("terms", self.terms, MAX_TERMS)
        object.__setattr__(self, "grid_range", parse_range(self.grid_range))

    def initial_parameters(self, in_features: int) -> dict[str, Tensor]:
        centers, widths = radial.space_uniformly(self.terms, in_features)
        shift, scale, grid = radial.scale_to_range(centers, widths, self.grid_range)
        return {"shift": shift, "scale": scale, "grid": grid}

    def with_terms(self, terms: int) -> MexicanHat:
        return replace(self, terms=terms)

    def usual_range(self, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        return radial.get_covered_range(*parameters)

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        square = radial.compute_distances(x, *parameters, limit=_MAX_DISTANCE).square()
        return (PEAK - PEAK * square) * torch.exp(-0.5 * square)

    def evaluate_terms(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return self.linearize([False] * 4, x, *parameters)[0]

    def linearize(
        self, required: Sequence[bool], x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Pullback]:
        shift, scale, grid = parameters
        inverse_scale = radial.invert_width(scale)
        z = radial.write_distances(x, grid + shift, inverse_scale, _MAX_DISTANCE)
        gaussians = radial.compute_gaussian(z, 0.5)
        terms = torch.addcmul(z.new_full((), PEAK), z, z, value=-PEAK).mul_(gaussians)

        def pullback(grad: Tensor) -> list[Tensor | None]:
            # With respect to the center, the derivative is PEAK·z·(3 - z²)·exp(-z²/2) / scale.
            grad.mul_(torch.add(terms, gaussians, alpha=2 * PEAK, out=gaussians)).mul_(z)
            return radial.pull_back_distances(required, grad, z, inverse_scale, scale)

        return terms, pullback
