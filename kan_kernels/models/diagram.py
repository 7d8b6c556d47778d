"""The network diagram of a KAN model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from .adaptation import interpolate
from .block import KANBlock, trace_blocks
from .importance import compute_importances
from .network import Network

# Lengths are in inches.
_PANEL, _PITCH, _LAYER_HEIGHT, _PRODUCT_HEIGHT = 0.62, 0.76, 2.0, 0.45
_POINT_COUNT = 65
_MAX_PANELS = 24  # in one layer


@torch.no_grad()
def draw_network(model: Network, x: Tensor | None, most: int, names: Sequence[str]) -> Figure:
    """Inputs are at the bottom. x is the first block's input, or None for its usual range."""
    blocks = model.get_blocks()
    trace = trace_blocks(blocks, _draw_inputs(blocks[0]) if x is None else x)
    importances = [values.nan_to_num(0).cpu() for values in compute_importances(blocks, trace)]
    node_scores = [values.sum(0) for values in importances] + [torch.ones(model.out_features)]
    shown = [_select_largest(scores, most) for scores in node_scores]
    edges = [
        _select_edges(block, importances[depth], shown[depth], shown[depth + 1])
        for depth, block in enumerate(blocks)
    ]
    width = _PITCH * max(4, *map(len, edges), *map(len, shown))
    heights = [_LAYER_HEIGHT + _PRODUCT_HEIGHT * (max(block.arities) > 1) for block in blocks]
    figure = pyplot.figure(figsize=(width, sum(heights) + 1.2))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(-0.6, sum(heights) + 0.6))
    axes.set_axis_off()
    text_style: Any = {"ha": "center", "va": "center", "parse_math": False}
    bottom, sources = 0.0, _spread(shown[0], width)
    for index, position in sources.items():
        axes.plot(position, 0, "o", color="0.15", markersize=6)
        axes.text(position, -0.25, names[model.input_indices[index]], **text_style)
    for depth, block in enumerate(blocks):
        ranges, top = block.get_factor_ranges(), bottom + heights[depth]
        sums = _spread([index for node in shown[depth + 1] for index in ranges[node]], width)
        points = interpolate(*trace[depth].inputs.aminmax(dim=0), _POINT_COUNT)
        curves = torch.stack([block.evaluate_edges(point[None])[0] for point in points]).cpu()
        largest = float(importances[depth].max()) or 1
        for (output, index), position in _spread(edges[depth], width).items():
            strength = float(importances[depth][output, index]) / largest
            center = (position, bottom + _LAYER_HEIGHT / 2)
            ends = (sources[index], bottom), (sums[output], bottom + _LAYER_HEIGHT)
            _draw_edge(axes, curves[:, output, index], center, *ends, strength)
        sources = {n: sum(sums[i] for i in ranges[n]) / len(ranges[n]) for n in shown[depth + 1]}
        for node, position in sources.items():
            for index in ranges[node]:
                _draw_node(axes, "+", sums[index], bottom + _LAYER_HEIGHT)
                axes.plot(
                    [sums[index], position],
                    [bottom + _LAYER_HEIGHT, top],
                    color="0.15",
                    linewidth=1,
                )
            if len(ranges[node]) > 1:
                _draw_node(axes, "x", position, top)
        bottom = top
    for index, position in sources.items():
        axes.text(
            position, bottom + 0.3, "y" if model.out_features == 1 else f"y{index}", **text_style
        )
    total = sum(int(block.get_active_edges().sum()) for block in blocks)
    if (count := sum(map(len, edges))) < total:
        axes.text(0.1, -0.52, f"the strongest {count} of {total} edges", fontsize=8, color="0.4")
    return figure


def _draw_inputs(block: KANBlock) -> Tensor:
    """Independent uniform inputs within the bounds of a fit, or else within the usual range."""
    low, high = block.layer.basis.description.usual_range(*block.layer.basis.tensors())
    if block.input_low.isfinite().all():
        low, high = block.input_low, block.input_high
    generator = torch.Generator().manual_seed(0)
    steps = torch.rand(512, block.layer.in_features, generator=generator, device="cpu")
    return low + (high - low) * steps.to(block.input_low)


def _select_largest(scores: Tensor, count: int) -> list[int]:
    return sorted(scores.argsort(descending=True, stable=True)[:count].tolist())


def _select_edges(
    block: KANBlock, importances: Tensor, inputs: list[int], nodes: list[int]
) -> list[tuple[int, int]]:
    ranges, active = block.get_factor_ranges(), block.get_active_edges().cpu()
    edges = [(o, i) for i in inputs for node in nodes for o in ranges[node] if active[o, i]]
    scores = torch.tensor([float(importances[edge]) for edge in edges])
    return [edges[index] for index in _select_largest(scores, _MAX_PANELS)]


def _spread(keys: Sequence[Any], width: float) -> dict[Any, float]:
    return {key: (index + 0.5) * width / len(keys) for index, key in enumerate(keys)}


def _draw_node(axes: Any, marker: str, x: float, y: float) -> None:
    axes.plot(x, y, "o", markersize=13, color="0.15", markerfacecolor="white", zorder=3)
    axes.plot(x, y, marker, markersize=7, color="0.15", zorder=4)


def _draw_edge(
    axes: Any, curve: Tensor, center: tuple, start: tuple, end: tuple, strength: float
) -> None:
    (x, y), half = center, _PANEL / 2
    alpha = max(0.08, min(1, 1.5 * strength) ** 0.7)
    style: Any = {"color": "0.15", "linewidth": 1, "alpha": alpha}
    axes.plot([start[0], x], [start[1], y - half], [x, end[0]], [y + half, end[1]], **style)
    axes.add_patch(Rectangle((x - half, y - half), _PANEL, _PANEL, fill=False, **style))
    curve = curve.double() - curve.double().nanmean()
    low, high = curve.nan_to_num(0, 0, 0).aminmax()
    heights = (2 * curve - low - high) / (high - low).clamp(min=1e-12)
    heights *= min(1, 100 * strength)  # a dead edge is drawn flat, not as magnified noise
    offsets = torch.linspace(-1, 1, len(curve), device="cpu")
    axes.plot(
        x + 0.85 * half * offsets,
        y + 0.8 * half * heights,
        color="C0",
        linewidth=1.8,
        alpha=alpha,
        gid="curve",
    )
