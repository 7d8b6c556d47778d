"""Test error and CPU time of `KAN.fit` beside pykan's L-BFGS, on the same widths and rows."""

import argparse
import contextlib
import io
import math
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

import kan_kernels as kk
import measure

# Each function's widths. The inputs are uniform in [-1, 1].
FUNCTIONS: dict[str, tuple[list[int], Callable[..., Tensor]]] = {
    "exp(sin(πx) + y²)": ([2, 5, 1], lambda x, y: (torch.sin(math.pi * x) + y**2).exp()),
    "xy": ([2, 5, 1], lambda x, y: x * y),
    "sin(3xy) + cos(2x)": ([2, 5, 1], lambda x, y: (3 * x * y).sin() + (2 * x).cos()),
    "√(1 + x² + y²)·exp(z/2)": (
        [3, 5, 1],
        lambda x, y, z: (1 + x**2 + y**2).sqrt() * (z / 2).exp(),
    ),
    "exp((sin(π(x² + y²)) + sin(π(z² + w²)))/2)": (
        [4, 4, 2, 1],
        lambda x, y, z, w: (
            (torch.sin(math.pi * (x**2 + y**2)) + torch.sin(math.pi * (z**2 + w**2))) / 2
        ).exp(),
    ),
    # The defaults of `fit` were not tuned on the following ones.
    "tanh(3(x⁴ + y⁴ + z⁴ − 1))": ([3, 3, 1], lambda x, y, z: (3 * (x**4 + y**4 + z**4 - 1)).tanh()),
    "(x + y)/(2 + xy)": ([2, 5, 1], lambda x, y: (x + y) / (2 + x * y)),
    "log(2 + x·sin(2y)) + z³": ([3, 5, 1], lambda x, y, z: (2 + x * (2 * y).sin()).log() + z**3),
}
GRID_SIZES, LBFGS_STEPS = (5, 10, 20), 30


def fit_kan_kernels(widths: list[int], x: Tensor, y: Tensor) -> torch.nn.Module:
    model = kk.KAN(widths)
    model.fit(x, y, progress=False)
    return model


def fit_pykan(widths: list[int], x: Tensor, y: Tensor) -> torch.nn.Module:
    """The grid refinement of pykan's tutorials, with its default settings."""
    import kan

    dataset = {"train_input": x, "train_label": y, "test_input": x[:8], "test_label": y[:8]}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model = kan.KAN(width=list(widths), grid=GRID_SIZES[0], k=3, auto_save=False)
        for grid_size in GRID_SIZES:
            if grid_size > GRID_SIZES[0]:
                model.save_act = True
                model(x)
                model = model.refine(grid_size)
            model.auto_save = False
            model.fit(dataset, opt="LBFGS", steps=LBFGS_STEPS)
    return model


def main() -> None:
    fitters = {"kan_kernels": fit_kan_kernels, "pykan": fit_pykan}
    installed = list(fitters)[: 2 if find_spec("kan") else 1]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--libraries", nargs="+", choices=installed, default=installed)
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    for library in arguments.libraries:
        fitters[library]([1, 1], *torch.rand(2, 16, 1))  # imports and warm-up
        for name, (widths, function) in FUNCTIONS.items():
            torch.manual_seed(0)
            train_x, test_x = torch.rand(2, 2000, widths[0]) * 2 - 1
            start = time.process_time()
            model = fitters[library](widths, train_x, function(*train_x.T)[:, None])
            seconds = time.process_time() - start
            rmse = (model(test_x)[:, 0] - function(*test_x.T)).square().mean().sqrt().item()
            rows.append({"function": name, "widths": widths, "library": library})
            rows[-1] |= {"test_rmse": float(f"{rmse:.2g}"), "cpu_seconds": round(seconds, 2)}
            print(f"{library:12} {name:44} test RMSE {rmse:.1e} in {seconds:.1f} s", flush=True)
    if arguments.output:
        environment = measure.get_environment(torch.device("cpu"))
        measure.save_rows(arguments.output, [row | environment for row in rows])


if __name__ == "__main__":
    main()
