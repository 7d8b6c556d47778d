"""What only a GPU can show. tests/kernels/test_machine_code.py checks what it can without one."""

import copy

import pytest
import torch

import kan_kernels as kk
import measure
import oracle
from baselines import Reference
from kan_kernels.backends.constraints import use_constraints
from support import (
    assert_matches_oracle,
    forms,
    make_inputs,
    make_layer,
    needs_gpu,
    run_forward_backward,
    use_tf32,
)

pytestmark = needs_gpu
routes = pytest.mark.parametrize(
    ("form", "path"),
    [("edgewise", path) for path in ("direct", "fused", "hybrid", "expanded", "lookup")]
    + [("dimwise", path) for path in ("direct", "expanded", "lookup")],
)


@routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cuda_graphs(form, path, dtype):
    layer = make_layer(form, "nonuniform_cubic", 96, 96, dtype)
    (x, grad_y), graph = make_inputs(layer, 100), torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with use_constraints(path=path), torch.cuda.stream(stream):
        run_forward_backward(layer, x, grad_y)
        with torch.cuda.graph(graph, stream=stream):
            results = run_forward_backward(layer, x, grad_y)
    x.data.normal_()
    layer.basis.knots.add_(0.1)
    graph.replay()
    oracle.assert_matches(layer, x, grad_y, results)


def assert_repeats_and_matches_float64(layer, row_count, precision):
    """A race needs a full GPU, where the oracle would be too slow."""
    x, grad_y = make_inputs(layer, row_count)
    reference = Reference(copy.deepcopy(layer).double())
    expected = run_forward_backward(
        reference, x.detach().double().requires_grad_(), grad_y.double()
    )
    with use_tf32(precision == "tf32"):
        first = run_forward_backward(layer, x, grad_y)
        for _ in range(20):
            results = run_forward_backward(layer, x, grad_y)
            assert all(torch.equal(results[name], first[name]) for name in first)
    tolerance = oracle.TOLERANCE[torch.float16 if precision == "tf32" else x.dtype]
    for name, actual in first.items():
        assert torch.dist(actual.double(), expected[name]) <= tolerance * expected[name].norm(), (
            name
        )


precisions = pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])


def get_dtype(precision):
    return torch.float32 if precision == "tf32" else getattr(torch, precision)


@routes
@precisions
def test_each_path_repeats_bit_for_bit_on_a_full_gpu(form, path, precision):
    layer = make_layer(form, kk.BSpline(), 128, 64, get_dtype(precision))
    with use_constraints(path=path):
        assert_repeats_and_matches_float64(layer, 25_216, precision)


@forms
@precisions
@pytest.mark.parametrize(
    ("basis", "shape"),
    [
        (kk.BSpline(), (25_216, 768, 192)),
        (kk.Sine(), (32_768, 256, 256)),
        (kk.RBF(), (300_000, 8, 8)),
        (kk.BSpline(), (4096, 768, 3072)),
    ],
    ids=str,
)
def test_default_plans_repeat_bit_for_bit(form, precision, basis, shape, kernels):
    layer = make_layer(form, basis, *shape[1:], get_dtype(precision))
    assert_repeats_and_matches_float64(layer, shape[0], precision)


@pytest.mark.parametrize(
    ("form", "path", "in_features"),
    [("edgewise", "direct", 1), ("edgewise", "fused", 64), ("dimwise", "expanded", 64)],
)
def test_more_than_two_billion_elements(form, path, in_features, kernels):
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB")
    layer = make_layer(form, "sine", in_features, 1, torch.bfloat16)
    # With one input, this is just under 2³¹ rows, where a ceiling division would overflow.
    x, grad_y = make_inputs(layer, 2**31 - 3 if in_features == 1 else 2**31 // in_features + 100)
    grad_y[:-100] = 0
    with use_constraints(path=path):
        results = run_forward_backward(layer, x, grad_y)
    results["y"], results["x"] = results["y"][-100:], results["x"][-100:]
    oracle.assert_matches(layer, x[-100:], grad_y[-100:], results)
    del x, grad_y, results
    torch.cuda.empty_cache()


@pytest.mark.parametrize("path", ["direct", "fused", "expanded"])
def test_long_sums_keep_float32_accuracy(path, kernels):
    layer = make_layer("edgewise", "cubic", 8192, 32)
    layer.weight.data.abs_()  # without cancellation, truncation errors add up
    with use_constraints(path=path):
        assert_matches_oracle(layer, *make_inputs(layer, 200))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_scratch_is_bounded(dtype, kernels):
    layer = make_layer("edgewise", kk.BSpline(), 128, 256, dtype)
    x = make_inputs(layer, 500_000)[0]

    def step():
        y = layer(x)
        torch.autograd.grad(y, [x, layer.weight], y.new_ones(()).expand_as(y))

    with use_constraints(path="expanded"):
        step()  # cuBLAS allocates its workspace
        assert measure.measure_peak_bytes(step, x.device) - 3 * x.nbytes <= 256e6


@forms
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(form, kernels):
    layer = make_layer(form, "sine", 40, 40, device="cuda:1")
    with torch.cuda.device(0):
        for _ in range(2):  # the second call finds the compiled launch
            assert_matches_oracle(layer, *make_inputs(layer, 100))
