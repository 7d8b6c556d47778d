"""Plots of learned curves."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..layers import KANLayer
from ..numerics.curves import compute_edge_strengths, evaluate_curves, make_default_inputs
from ..utils.validation import check_sample, check_size
from .grids import find_kan_layers, record_layer_inputs

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

_POINTS = 129
_CELL_INCHES = 1.15


@torch.no_grad()
def plot(
    model: nn.Module | Sequence[nn.Module], x: Tensor | None = None, *, most: int = 8
) -> Figure:
    """Draws each KAN layer as a grid of curves, or a `KAN` model as a network diagram.

    In a grid, a column is an input and a row is an output.

    Args:
        model: a layer, a list of layers, or a module that contains some.
        x: a batch for the model. With it, each curve spans the inputs that it receives.
        most: of a wider layer, this many of the strongest inputs and outputs are drawn, beside
            a heat map of all edges.

    Example:
        >>> kk.plot(kk.KANLinear(2, 3), torch.randn(100, 2)).savefig("curves.png")
    """
    if find_spec("matplotlib") is None:
        raise ImportError("kk.plot needs matplotlib, which the `plot` extra installs")
    check_size("most", most, 32)
    model = model if isinstance(model, nn.Module) else nn.Sequential(*model)
    plot_network = getattr(model, "_plot_network", None)
    return plot_network(x, most) if plot_network else plot_layers(model, x, most)


@torch.no_grad()
def plot_layers(model: nn.Module, x: Tensor | None, most: int) -> Figure:
    from matplotlib import pyplot

    layers = find_kan_layers(model)
    if not layers:
        raise ValueError("expected a KAN layer or a model that holds one, found none")
    inputs = {} if x is None else record_layer_inputs(model, x)
    heights = [max(min(_count_rows(layer), most), 1.5) + 0.6 for layer in layers]
    width = max(min(layer.in_features, most) + 3 * _is_truncated(layer, most) for layer in layers)
    size = (_CELL_INCHES * max(width, 3) + 0.8, _CELL_INCHES * 0.85 * sum(heights))
    figure = pyplot.figure(figsize=size, layout="constrained")
    panels = figure.subfigures(len(layers), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (layer, name) in zip(panels, layers.items(), strict=True):
        _draw_layer(panel, layer, name, inputs.get(layer), most)
    return figure


def _count_rows(layer: KANLayer) -> int:
    """The number of edges that start at each input."""
    return layer.mask.numel() // layer.in_features


def _is_truncated(layer: KANLayer, most: int) -> bool:
    return max(layer.in_features, _count_rows(layer)) > most


def _draw_layer(panel: SubFigure, layer: KANLayer, name: str, x: Tensor | None, most: int) -> None:
    edges = layer._get_curves()
    if x is not None:
        check_sample(x)
    # A convolution has several edges from an input to an output.
    row_label, row_name = ("out", "output") if layer.mask.dim() == 2 else ("edge", "edge")
    strengths = compute_edge_strengths(edges, x).float().cpu()
    columns = _select_strongest(strengths.square().sum(0), most)
    rows = _select_strongest(strengths[:, columns].square().sum(1), most)
    points = make_default_inputs(edges, _POINTS)
    if x is not None:
        low, high = x.to(points.dtype).aminmax(dim=0)
        data_points = low.lerp(high, torch.linspace(0, 1, _POINTS).to(points)[:, None])
        points = torch.where(high > low, data_points, points)
    # One point at a time, since all the curves of a wide layer would not fit in memory.
    curves = torch.stack(
        [evaluate_curves(edges, point[None])[0][rows][:, columns] for point in points]
    )
    title = f"{f'layer {name}: ' if name else ''}{layer.in_features} → {layer.out_features}"
    if _is_truncated(layer, most):
        title += f", the strongest {len(columns)} inputs and {len(rows)} {row_name}s"
    panel.suptitle(title, fontsize=10, parse_math=False)
    if _is_truncated(layer, most):
        panel, side = panel.subfigures(1, 2, False, width_ratios=[len(columns) + 0.5, 3])[0]
        _draw_strengths(side, strengths, row_label)
    # Shared axes and inner ticks would take most of the time, so limits are set one by one.
    grid = panel.subplots(len(rows), len(columns), squeeze=False)
    extremes = curves.nan_to_num(0, 0, 0).aminmax()
    bottom, top = min(float(extremes.min), 0), max(float(extremes.max), 0)
    padding = 0.05 * (top - bottom) or 1
    for r, output in enumerate(rows):
        for c, feature in enumerate(columns):
            axes = grid[r, c]
            axes.set_xlim(*points[[0, -1], feature].tolist())
            axes.set_ylim(bottom - padding, top + padding)
            axes.axhline(0, color="0.85", linewidth=0.6)
            axes.tick_params(labelsize=7, length=2)
            if edges.mask[output, feature]:
                axes.plot(points[:, feature].cpu(), curves[:, r, c].double().cpu(), linewidth=1.4)
            else:
                axes.set_facecolor("0.93")
                axes.text(0.5, 0.5, "pruned", ha="center", fontsize=7, transform=axes.transAxes)
            if r == len(rows) - 1:
                axes.set_xlabel(f"in {feature}", fontsize=8)
            else:
                axes.set_xticks([])
            if c == 0:
                axes.set_ylabel(f"{row_label} {output}", fontsize=8)
            else:
                axes.set_yticks([])


def _draw_strengths(panel: SubFigure, strengths: Tensor, row_label: str) -> None:
    axes = panel.subplots()
    image = axes.imshow(strengths, aspect="auto", vmin=0)
    axes.set_title("every edge's strength", fontsize=8)
    axes.set_xlabel("in", fontsize=8)
    axes.set_ylabel(row_label, fontsize=8)
    axes.locator_params(integer=True, nbins=5)
    axes.tick_params(labelsize=7)
    panel.colorbar(image).ax.tick_params(labelsize=7)


def _select_strongest(scores: Tensor, most: int) -> list[int]:
    return sorted(scores.topk(min(most, len(scores))).indices.tolist())
