"""B-splines on stored knots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..utils.validation import MAX_TERMS, check_size, parse_range
from . import splines
from .base import Basis, Pullback
from .derivatives import attach_derivatives
from .layout import sum_terms

MAX_DEGREE = 5


@dataclass(frozen=True)
class BSpline(Basis):
    """The grid_size + degree B-splines on a grid with `degree` more intervals beyond each end.

    The stored knots define the splines, which are 0 outside the knots. Intervals are half-open.

    Args:
        grid_size: the number of intervals in `grid_range`.
        degree: 1 to 5. A spline has degree - 1 continuous derivatives.
        grid_range: the interval that the initial, uniform grid covers.
        shared: `("knots",)` gives all features one grid.

    Shape:
        - `knots`: (terms + degree + 1, in), a buffer

    Example:
        >>> kk.KANLinear(20, 30, kk.BSpline(grid_size=2, degree=1)).basis.knots[:, 0]
        tensor([-2., -1.,  0.,  1.,  2.])
    """

    grid_size: int = 5
    degree: int = 3
    grid_range: tuple[float, float] = (-1.0, 1.0)

    def __post_init__(self) -> None:
        check_size("degree", self.degree, MAX_DEGREE)
        check_size("grid_size", self.grid_size, MAX_TERMS - self.degree)
        object.__setattr__(self, "grid_range", parse_range(self.grid_range))

    @property
    def terms(self) -> int:
        return self.grid_size + self.degree

    def initial_parameters(self, in_features: int) -> dict[str, Tensor]:
        low, high = self.grid_range
        steps = torch.arange(-self.degree, self.terms + 1, dtype=torch.float64)
        knots = low + (high - low) * steps / self.grid_size
        return {"knots": knots[:, None].expand(-1, in_features)}

    def with_terms(self, terms: int) -> BSpline:
        return replace(self, grid_size=terms - self.degree)

    def select(self, keep: Tensor, *parameters: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        # Adjacent splines share knots, so only those at the two ends can be removed.
        (knots,), indices = parameters, keep.nonzero()
        stop = max(int(indices[-1]), self.degree) + 1
        start = min(int(indices[0]), stop - self.degree - 1)
        keep = torch.zeros_like(keep)
        keep[start:stop] = True
        return keep, [knots[start : stop + self.degree + 1]]

    def check_parameters(self, *parameters: Tensor) -> None:
        (knots,) = parameters
        knots = knots.cpu().double()
        if not (knots.isfinite().all() and (knots.diff(dim=0) > 0).all()):
            raise ValueError("expected each feature's knots to be finite and strictly increasing")

    def usual_range(self, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        (knots,) = parameters
        return knots[self.degree], knots[-1 - self.degree]

    def formula(self, x: Tensor, *parameters: Tensor) -> Tensor:
        (knots,) = parameters
        return splines.compute_splines(x, knots, self.degree)

    def evaluate_terms(self, x: Tensor, *parameters: Tensor) -> Tensor:
        (knots,) = parameters
        return splines.evaluate_splines(x, knots, self.degree, 0)[0]

    def record_terms(self, x: Tensor, *parameters: Tensor) -> Tensor:
        (knots,) = parameters
        if knots.requires_grad:
            return self.formula(x, knots)
        count = self.degree if x.requires_grad else 0
        terms, *derivatives = splines.evaluate_splines(x.detach(), knots, self.degree, count)
        return attach_derivatives(x, terms, derivatives)

    def trace_terms(self, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        (knots,) = parameters
        if knots.requires_grad:
            return super().trace_terms(x, knots)
        return splines.trace_splines(x, knots, self.degree)

    def linearize(
        self, required: Sequence[bool], x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Pullback]:
        (knots,), (_, requires_knots) = parameters, required
        if requires_knots:
            return super().linearize(required, x, knots)
        terms, derivatives = splines.evaluate_splines(x, knots, self.degree, 1)
        return terms, lambda grad: [sum_terms(grad.mul_(derivatives)), None]

    def evaluate_nonzero(self, x: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
        """The degree + 1 consecutive terms that can be non-zero at each entry of x (in, rows).

        `knots` is (count, in or 1, 1). Returns the indices of those terms, which are always in
        bounds, and their values, each (degree + 1, in, rows).
        """
        knots = knots.expand(-1, len(x), 1)
        start = splines.find_first_terms(x, splines.get_interior_knots(knots[..., 0], self.degree))
        indices = start + torch.arange(2 * self.degree + 2, device=x.device).view(-1, 1, 1)
        window = knots.expand(-1, *x.shape).gather(0, indices)
        return indices[: self.degree + 1], self.formula(x, window)
