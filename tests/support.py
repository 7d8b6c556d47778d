"""Layers, inputs and processes for the tests."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import kan_kernels as kk
import oracle

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMS = {"edgewise": kk.KANLinear, "dimwise": kk.DimwiseKANLinear}
BASES = {
    "sine": kk.Sine(3),
    "fourier": kk.Fourier(2),
    "rbf": kk.RBF(3),
    "cubic": kk.BSpline(2),
    "nonuniform_cubic": kk.BSpline(2),
    "chebyshev": kk.Chebyshev(2),
    "linear": kk.BSpline(2, 1),
    "quadratic": kk.BSpline(2, 2),
    "nonuniform_linear": kk.BSpline(2, 1),
    "nonuniform_quadratic": kk.BSpline(2, 2),
}
MAIN_BASES = list(BASES)[:6]
SPLINES = [name for name, basis in BASES.items() if isinstance(basis, kk.BSpline)]

forms = pytest.mark.parametrize("form", FORMS)
bases = pytest.mark.parametrize("basis", MAIN_BASES)
all_bases = pytest.mark.parametrize("basis", BASES)
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def make_layer(form, basis, inputs=5, outputs=3, dtype=torch.float32, device=DEVICE, **options):
    """A layer with every parameter moved off its initial value, differently for each feature."""
    layer = FORMS[form](
        inputs, outputs, BASES.get(basis, basis), device=device, dtype=dtype, **options
    )
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(1 + 0.2 * torch.rand_like(parameter)).add_(
                0.02 * torch.randn_like(parameter)
            )
    if "nonuniform" in str(basis):
        state = layer.state_dict()
        knots = state["basis.knots"]
        layer.load_state_dict(state | {"basis.knots": knots + 0.7 * torch.rand_like(knots)})
    return layer


def make_inputs(layer, *batch):
    """An input and an upstream gradient."""
    x = 1.3 * layer.weight.new_empty(*batch, layer.in_features).normal_()
    return x.requires_grad_(), layer.weight.new_empty(*batch, layer.out_features).normal_()


def run_forward_backward(layer, x, grad_y, call=None):
    """The output, and the gradient of each tensor that requires one."""
    y = layer(x) if call is None else call(x)
    leaves = {
        n: t for n, t in {"x": x, **dict(layer.named_parameters())}.items() if t.requires_grad
    }
    return {
        "y": y,
        **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad_y), strict=True)),
    }


def assert_matches_oracle(layer, x, grad_y, call=None, dtype=None):
    actual = run_forward_backward(layer, x, grad_y, call)
    oracle.assert_matches(layer, x, grad_y, actual, dtype)
    return actual


@contextmanager
def use_tf32(enabled=True):
    previous = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = enabled
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = previous


def run_python(*arguments, cwd=ROOT, succeeds=True, **environment):
    """Runs Python in a new process, in which Triton compiles unless it is told otherwise."""
    paths = os.pathsep.join(str(ROOT / directory) for directory in ("", "tests", "bench"))
    variables = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    variables |= {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **environment}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=900
    )
    assert (process.returncode == 0) == succeeds, process.stdout[-3000:] + process.stderr[-3000:]
    return process


def run_torchrun(*arguments):
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone")
    return run_python(
        *launcher,
        "--local-addr=127.0.0.1",
        *arguments,
        CUDA_VISIBLE_DEVICES="",
        TRITON_INTERPRET="1",
    )


def prune_half(layer):
    layer.prune_edges(float(layer.edge_strengths().median()))
    return layer
