"""Times the grid, pruning, plotting and conversion tools on small and large spline layers."""

import copy
import io
import statistics
from collections.abc import Callable

import torch

import kan_kernels as kk
import measure
import options

Tool = Callable[[kk.KANLayer], object]

_SIZES = ((1000, 2, 5, 5), (4096, 784, 64, 5), (4096, 64, 64, 100))  # rows, in, out, grid size
_REPEAT_COUNT = 3


def build_tools(state: dict[str, torch.Tensor], x: torch.Tensor) -> dict[str, Tool]:
    efficient_kan_state = {
        "spline_weight": state["weight"].mT,
        "base_weight": state["base_weight"],
        "grid": state["basis.knots"].T,
    }
    return {
        "forward, for comparison": lambda layer: layer(x),
        "update_grid(x)": lambda layer: layer.update_grid(x),
        "refine to twice the size": lambda layer: layer.refine(2 * (layer.terms - 3)),
        "regularization_loss": lambda layer: layer.regularization_loss().backward(),
        "prune_edges(x=x)": lambda layer: layer.prune_edges(x=x),
        "drop_terms(x=x)": lambda layer: layer.drop_terms(x=x),
        "from_state_dict": lambda _: kk.from_state_dict(efficient_kan_state),
        "plot and save": lambda layer: kk.plot(layer).savefig(io.BytesIO()),
    }


def time_tool(tool: Tool, layer: kk.KANLayer) -> float:
    layer, device = copy.deepcopy(layer), layer.weight.device  # most tools modify their layer
    start = measure.read_clock(device)
    tool(layer)
    return measure.read_clock(device) - start


def main() -> None:
    device = options.make_parser(__doc__).parse_args().device
    print(measure.get_environment(device))
    for row_count, in_features, out_features, grid_size in _SIZES:
        torch.manual_seed(0)
        layer = kk.KANLinear(in_features, out_features, kk.BSpline(grid_size), device=device)
        x = torch.randn(row_count, in_features, device=device)
        print(f"{row_count}×{in_features}→{out_features}, grid {grid_size}")
        for name, tool in build_tools(layer.state_dict(), x).items():
            seconds = statistics.median(time_tool(tool, layer) for _ in range(_REPEAT_COUNT))
            print(f"  {name:26}{1000 * seconds:9.1f} ms", flush=True)


if __name__ == "__main__":
    main()
