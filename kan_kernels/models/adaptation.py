"""Adapting a model's scales, bounds and spline grids to the values that its layers receive."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..bases import BSpline
from .block import KANBlock
from .data import compute_moments
from .network import Network

# Fractions of the range on each side. New rows exceed it, and hidden nodes move in training.
_INPUT_MARGIN, _HIDDEN_MARGIN = 0.05, 0.25
_QUANTILE_ROWS = 2048
_TREND_ROWS = 256
_POINTS_PER_INTERVAL = 5


@torch.no_grad()
def fit_scales(model: Network, x: Tensor, y: Tensor | None) -> None:
    """Sets the standardisation of the inputs and, if y is given, of the outputs."""
    first, last = model.get_blocks()[0], model.get_blocks()[-1]
    mean, deviation = compute_moments(x)
    scale = torch.where(deviation > 0, deviation, mean.abs().clamp(min=1))
    _assign_scales("x", (model.input_shift, model.input_scale), mean, scale)
    if first.layer.base_weight is not None:
        # The data cannot correct the random slope of a constant column.
        first.layer.base_weight.mul_(deviation[model.input_indices] > 0)
    if y is not None:
        mean, deviation = compute_moments(y)
        # A product has no bias that could undo a shift.
        shift = mean * (torch.tensor(last.arities, device=y.device) == 1)
        scale = deviation.hypot(mean - shift)
        _assign_scales(
            "y", (last.node_shift, last.node_scale), shift, torch.where(scale > 0, scale, 1)
        )
    model.is_fitted = True


def _assign_scales(name: str, buffers: tuple[Tensor, Tensor], shift: Tensor, scale: Tensor) -> None:
    buffers[0].copy_(shift)
    buffers[1].copy_(scale)
    if not torch.stack([*buffers, 1 / buffers[1]]).isfinite().all():
        raise ValueError(
            f"expected the scale of {name} to be representable in {buffers[0].dtype}, got means up "
            f"to {shift.abs().max():.3g} and deviations from {scale.min():.3g} to {scale.max():.3g}"
        )


@torch.no_grad()
def adapt_blocks(blocks: Sequence[KANBlock], x: Tensor, grid_multiplier: int = 1) -> None:
    """Moves the bounds and knots to x, multiplies the grid sizes, and refits each curve."""
    for block in blocks:
        low, high = x.aminmax(dim=0)
        margin = _INPUT_MARGIN if block is blocks[0] else _HIDDEN_MARGIN
        low, high = low.lerp(high, -margin), high.lerp(low, -margin)
        spline = block.layer.basis.description
        if isinstance(spline, BSpline) and block.layer.weight.requires_grad:
            knots = _make_knots(x, low, high, spline.grid_size * grid_multiplier, spline.degree)
            _move_knots(block, spline, knots)
        block.input_low.copy_(low)
        block.input_high.copy_(high)
        x = block(x)


@torch.no_grad()
def move_trends_to_base(blocks: Sequence[KANBlock], x: Tensor) -> None:
    """Moves each spline's linear trend to an identity base term, which is what extrapolates."""
    for block in blocks:
        layer, spline, output = block.layer, block.layer.basis.description, block(x)
        is_trainable = all(parameter.requires_grad for parameter in layer.parameters())
        if isinstance(spline, BSpline) and layer.base_activation == "identity" and is_trainable:
            assert layer.base_weight is not None
            sample = x[:: max(1, len(x) // _TREND_ROWS)]
            centered = sample - sample.mean(0)
            covariances = sum(
                torch.einsum("noi,ni->oi", block.evaluate_layer_edges(rows), offsets)
                for rows, offsets in zip(sample.split(32), centered.split(32), strict=True)
            )
            variances = centered.square().sum(0)
            slopes = torch.where(variances > 1e-12, covariances / variances, 0)
            # The splines reproduce x with these coefficients, the Greville abscissae.
            abscissae = layer.basis.tensors()[0][1:-1].unfold(0, spline.degree, 1).mean(2)
            layer.weight.sub_((slopes - layer.base_weight)[:, None] * abscissae)
            layer.base_weight.copy_(slopes)
        x = output


def _make_knots(x: Tensor, low: Tensor, high: Tensor, grid_size: int, degree: int) -> Tensor:
    """Quantiles of a mixture of the data and a uniform distribution, so tails have knots too."""
    # Knots have to stay distinct in float32, for a constant input too.
    padding = (0.05 * (1 + low.abs()) - (high - low)).clamp(min=0) / 2
    low, high = low - padding, high + padding
    sample = x[:: max(1, len(x) // _QUANTILE_ROWS)].sort(0).values
    # The end intervals reach to the bounds and hold some data, so the margins extrapolate well.
    tail_count = len(sample) // 250
    uniform = interpolate(sample[tail_count], sample[-1 - tail_count], 2 * len(sample))
    mixture = torch.cat([sample, uniform]).sort(0).values
    quantiles = mixture[torch.linspace(0, len(mixture) - 1, grid_size + 1).round().long()]
    inner = quantiles.lerp(interpolate(low, high, grid_size + 1), 0.02)
    inner[0], inner[-1] = low, high
    steps = torch.arange(1, degree + 1).to(x)[:, None]
    before = inner[0] - (inner[1] - inner[0]) * steps.flip(0)
    return torch.cat([before, inner, inner[-1] + (inner[-1] - inner[-2]) * steps])


def interpolate(low: Tensor, high: Tensor, count: int) -> Tensor:
    """`count` uniformly spaced values from low to high, in a new first dimension."""
    steps = torch.linspace(0, 1, count, dtype=low.dtype, device=low.device)
    return low.lerp(high, steps.view(-1, *[1] * low.dim()))


def _move_knots(block: KANBlock, spline: BSpline, knots: Tensor) -> None:
    """Unlike `KANLayer.update_grid`, this keeps the block's extrapolation beyond the old bounds."""
    layer, inner = block.layer, knots[spline.degree : -spline.degree]
    points = interpolate(inner[:-1], inner[1:], _POINTS_PER_INTERVAL + 1).flatten(0, 1)
    curves = block.evaluate_layer_edges(points)
    if layer.base_weight is not None:
        curves -= block.apply_base_activation(points)[:, None] * layer.base_weight * layer.mask
    spline = spline.with_terms(len(knots) - spline.degree - 1)
    terms = spline.formula(points.T.double(), knots[..., None].double()).transpose(0, 1)
    weight = torch.linalg.solve(terms @ terms.mT, terms @ curves.permute(2, 0, 1).double())
    changes = {"basis.knots": knots, "weight": weight.permute(2, 1, 0)}
    layer.load_state_dict(layer.state_dict() | changes)
