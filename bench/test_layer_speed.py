"""The cases of layer_time.py under pytest-benchmark: `pytest bench`."""

import itertools

import pytest
import torch

import cases
import measure
from layer_steps import build_implementations, run_step
from layer_suite import LayerJob

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = cases.DTYPES if DEVICE.type == "cuda" else ["float32"]
SHAPES = cases.GPU_SHAPES if DEVICE.type == "cuda" else cases.CPU_SHAPES
CASES = list(
    itertools.starmap(cases.Case, itertools.product(cases.FORMS, cases.BASES, DTYPES, SHAPES))
)


@pytest.mark.benchmark(max_time=0.1, min_rounds=3)
@pytest.mark.parametrize("implementation", ["kan_kernels", "eager"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_forward_and_backward(benchmark, case, implementation):
    module = build_implementations(LayerJob("shapes", case, ("eager",)), DEVICE)[implementation]
    x, grad_y = case.make_inputs(DEVICE)

    def run_synchronized_step():
        results = run_step(module, x, grad_y)
        measure.read_clock(DEVICE)
        return results

    benchmark.group = str(case)
    assert all(result.isfinite().all() for result in benchmark(run_synchronized_step))
