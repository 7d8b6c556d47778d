"""New knots for a spline layer, and the least-squares fit that transfers its curves to them.

Coefficients are (curves, terms, in) and knots (count, in or 1). The fit runs on the CPU in
float64 on blocks of features. Its systems are banded, so its cost is linear in the grid size.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..bases import BSpline

MARGIN = 0.01
_UNIFORM_FRACTION = 0.02  # keeps knots apart where the sample has ties
# A fit on a sample also follows the old curve at points between the knots. These are the weights
# of such a point relative to a row. The first decides only what the sample leaves undetermined.
_PRIOR_WEIGHTS = (1e-8, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_NARROW_OUTER_SPACING = 0.2
_BLOCK_ELEMENTS = 2**21
_BLOCK_POINTS = 2**16


@torch.no_grad()
def fit_grid(
    coefficients: Tensor, knots: Tensor, spline: BSpline, rows: Tensor, margin: float
) -> tuple[Tensor, Tensor]:
    """Knots at the quantiles of `rows`, and coefficients that fit the old curves on those rows.

    An exact fit can need large coefficients, which make a curve overshoot away from the rows.
    Most are on the outermost terms, of which the rows see only a tail. Closer outer knots reduce
    those and leave the fit as it is. Any curve that still grows too much gets a stronger prior.
    """
    if not 0 <= margin < math.inf:
        raise ValueError(f"expected a finite margin of at least 0, got {margin}")
    # Knots that all features share follow the values of all features.
    inner, spacing = _compute_quantiles(rows.reshape(-1, knots.shape[1]), spline, margin, knots)
    new_knots = _add_outer_knots(inner, spacing, spline.degree).to(knots.dtype)
    fitted = _refit(coefficients, knots, new_knots, spline.degree, rows, _PRIOR_WEIGHTS[:1])
    has_grown = _has_grown(coefficients.cpu(), fitted, spline.degree).any(0)
    if has_grown.any():
        has_grown = has_grown if knots.shape[1] > 1 else has_grown.any(0, keepdim=True)
        spacing = torch.where(has_grown, _NARROW_OUTER_SPACING * spacing, spacing)
        new_knots = _add_outer_knots(inner, spacing, spline.degree).to(knots.dtype)
        fitted = _refit(coefficients, knots, new_knots, spline.degree, rows, _PRIOR_WEIGHTS)
    return _check_result(new_knots, fitted)


@torch.no_grad()
def refine_grid(
    coefficients: Tensor, knots: Tensor, spline: BSpline, grid_size: int
) -> tuple[Tensor, Tensor]:
    """Knots with `grid_size` intervals spread over the old ones, and coefficients for them.

    The outer knots stay, so the tails of the curves do too.
    """
    old_knots, degree = knots.cpu().double(), spline.degree
    inner = old_knots[degree:-degree]
    positions = torch.arange(grid_size + 1).to(inner) * (len(inner) - 1) / grid_size
    indices = positions.long().clamp(max=len(inner) - 2)
    inner = inner[indices].lerp(inner[indices + 1], (positions - indices)[:, None])
    new_knots = torch.cat([old_knots[:degree], inner, old_knots[-degree:]]).to(knots.dtype)
    spline.check_parameters(new_knots)  # rounding may have merged knots
    return _check_result(new_knots, _refit(coefficients, knots, new_knots, degree))


def _check_result(knots: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    if not coefficients.isfinite().all():
        raise ValueError(f"expected the refitted weights to be finite in {coefficients.dtype}")
    return knots, coefficients


def _compute_quantiles(
    rows: Tensor, spline: BSpline, margin: float, knots: Tensor
) -> tuple[Tensor, Tensor]:
    """The grid_size + 1 inner knots, and the spacing of a uniform grid on the same range."""
    grid_size = spline.grid_size
    ranks = torch.linspace(0, len(rows) - 1, grid_size + 1, dtype=torch.float64, device="cpu")
    blocks = rows.split(max(1, _BLOCK_ELEMENTS // len(rows)), dim=1)
    quantiles = torch.cat([block.sort(0).values[ranks.round().long()] for block in blocks], 1)
    quantiles = quantiles.cpu().double()
    low, high = quantiles[0], quantiles[-1]
    # A constant feature gets a grid around its value. No grid is finer than the knots' dtype.
    span = torch.where(high > low, high - low + 2 * margin, 2.0)
    rounding = torch.finfo(knots.dtype).eps * quantiles.abs().amax(0).clamp(min=1e-12)
    span = span.maximum(8 * rounding * grid_size / _UNIFORM_FRACTION)
    steps = torch.linspace(-0.5, 0.5, grid_size + 1, dtype=torch.float64, device="cpu")[:, None]
    inner = quantiles.lerp((low + high) / 2 + span * steps, _UNIFORM_FRACTION)
    return torch.where(high > low, inner, low + span * steps), span / grid_size


def _add_outer_knots(inner: Tensor, spacing: Tensor, degree: int) -> Tensor:
    offsets = spacing * torch.arange(1, degree + 1, device="cpu")[:, None]
    return torch.cat([inner[0] - offsets.flip(0), inner, inner[-1] + offsets])


def _has_grown(old: Tensor, new: Tensor, degree: int) -> Tensor:
    """(curves, in). A well-determined fit rarely exceeds this factor, which rises with degree."""
    return new.abs().amax(1) > max(3, degree + 1) * old.abs().amax(1)


def _refit(
    coefficients: Tensor,
    old_knots: Tensor,
    new_knots: Tensor,
    degree: int,
    rows: Tensor | None = None,
    prior_weights: tuple[float, ...] = (1.0,),
) -> Tensor:
    """Fits each curve with the first of `prior_weights` that bounds its growth, or the last."""
    curve_count, _, in_features = coefficients.shape
    knot_pair = [knots.cpu().double().expand(-1, in_features) for knots in (old_knots, new_knots)]
    knot_count = len(old_knots) + len(new_knots)
    step = max(1, min(64, _BLOCK_ELEMENTS // (knot_count * max(curve_count, 32 * degree))))
    # The prior has to stay above the rounding error of the sums over the rows.
    scale = 1 if rows is None else max(1, len(rows) / 10_000)
    blocks = []
    for start in range(0, in_features, step):
        features = slice(start, start + step)
        old, new = (knots[:, features] for knots in knot_pair)
        source = coefficients[..., features].cpu().double()
        prior = _build_equations(_make_prior_points(old, new, degree), old, new, degree, source)
        data = (
            [0, 0]
            if rows is None
            else _build_equations(rows[:, features], old, new, degree, source)
        )
        fitted, is_pending = source.new_empty(()), torch.tensor(True, device="cpu")
        for weight in prior_weights:
            bands, targets = (weight * scale * p + d for p, d in zip(prior, data, strict=True))
            fitted = torch.where(is_pending, _solve(bands, targets, source), fitted)
            is_pending = _has_grown(source, fitted, degree)[:, None]
            if not is_pending.any():
                break
        blocks.append(fitted.to(coefficients.dtype))
    return torch.cat(blocks, 2)


def _make_prior_points(old_knots: Tensor, new_knots: Tensor, degree: int) -> Tensor:
    """Enough points in every interval of both grids to determine a polynomial there."""
    knots = torch.cat([old_knots, new_knots]).sort(0).values
    steps = (torch.arange(degree + 1).to(knots) + 0.5) / (degree + 1)
    return knots[:-1].lerp(knots[1:], steps.view(-1, 1, 1)).flatten(0, 1)


def _build_equations(
    points: Tensor, old_knots: Tensor, new_knots: Tensor, degree: int, coefficients: Tensor
) -> list[Any]:
    """The lower bands of AᵀA, and AᵀB·coefficients, for the new terms A and old terms B.

    The features are the diagonal blocks of one system, whose unknowns are (in · terms, curves).
    """
    gram: Any = 0
    cross: Any = 0
    for block in points.split(max(1, _BLOCK_POINTS // points.shape[1])):
        x = block.cpu().double().T.contiguous()
        old, new = (_build_design_matrix(x, knots, degree) for knots in (old_knots, new_knots))
        transposed = new.T.tocsr()
        gram, cross = gram + transposed @ new, cross + transposed @ old
    bands = torch.zeros(degree + 1, gram.shape[0], dtype=torch.float64, device="cpu").numpy()
    for offset, band in enumerate(bands):
        band[: len(band) - offset] = gram.diagonal(offset)
    return [bands, cross @ coefficients.permute(2, 1, 0).flatten(0, 1).contiguous().numpy()]


def _build_design_matrix(x: Tensor, knots: Tensor, degree: int) -> Any:
    """The terms at x (in, points) as a sparse matrix of shape (in · points, in · terms)."""
    from scipy.sparse import csr_array  # SciPy is slow to import

    spline = BSpline(len(knots) - 2 * degree - 1, degree)
    indices, values = spline.evaluate_nonzero(x, knots[..., None])
    indices = indices + spline.terms * torch.arange(len(x), device="cpu")[:, None]
    row_starts = torch.arange(0, values.numel() + 1, degree + 1, device="cpu")
    entries = [tensor.movedim(0, 2).flatten().numpy() for tensor in (values, indices)]
    return csr_array((*entries, row_starts.numpy()), shape=(x.numel(), len(x) * spline.terms))


def _solve(bands: Any, targets: Any, source: Tensor) -> Tensor:
    from scipy.linalg import solveh_banded

    solution = torch.from_numpy(solveh_banded(bands, targets, lower=True, check_finite=False))
    return solution.unflatten(0, (source.shape[2], -1)).permute(2, 1, 0)
