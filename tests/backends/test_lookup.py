"""The lookup path against the float64 oracle."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import kan_kernels as kk
from kan_kernels.backends import lookup
from kan_kernels.backends.constraints import use_constraints
from kan_kernels.bases.activations import ACTIVATIONS
from kan_kernels.utils.operands import Operands, PerOperand, flatten_record, unflatten_record
from support import (
    DEVICE,
    FORMS,
    assert_matches_oracle,
    forms,
    make_inputs,
    make_layer,
    needs_gpu,
    run_forward_backward,
)

pytestmark = pytest.mark.usefixtures("nan_filled_memory")


@pytest.fixture(autouse=True)
def force_lookup_path():
    with use_constraints(path="lookup"):
        yield


def make_spline_layer(form, basis, *arguments, is_uniform=False, **options):
    layer = make_layer(form, basis, *arguments, **options)
    if not is_uniform:
        layer.basis.knots.add_(torch.rand_like(layer.basis.knots) * 1.9 / basis.grid_size)
    return layer


@settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    form=st.sampled_from(list(FORMS)),
    basis=st.builds(
        kk.BSpline,
        st.sampled_from([1, 2, 7, 60]),
        st.integers(1, 5),
        shared=st.sampled_from([(), ("knots",)]),
    ),
    row_count=st.integers(1, 40),
    widths=st.tuples(*[st.sampled_from([1, 2, 3, 17])] * 2),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
    block_rows=st.sampled_from([None, 7]),
    options=st.fixed_dictionaries(
        {
            "is_uniform": st.booleans(),
            "base": st.sampled_from([False, *ACTIVATIONS]),
            "bias": st.booleans(),
        }
    ),
)
def test_any_layer_matches_the_oracle(form, basis, row_count, widths, dtype, block_rows, options):
    torch.manual_seed(row_count)
    layer = make_spline_layer(form, basis, *widths, dtype, **options)
    layer.mask.copy_(torch.rand(layer.mask.shape) < 0.8)
    x, grad_y = make_inputs(layer, row_count)
    with use_constraints(block_rows=block_rows):
        results = assert_matches_oracle(layer, x, grad_y[:1].expand_as(grad_y))
    assert {tensor.dtype for tensor in results.values()} == {dtype}


@forms
@pytest.mark.parametrize("degree", [1, 3])
@pytest.mark.parametrize("is_uniform", [True, False])
def test_a_grid_of_1000_on_its_knots_and_between_them(form, degree, is_uniform):
    layer = make_spline_layer(
        form, kk.BSpline(1000, degree), 2, 3, is_uniform=is_uniform, base=False
    )
    knots = layer.basis.knots
    x = torch.cat([knots[:6], knots[::50], knots[-6:], torch.randn(30, 2, device=DEVICE)])
    assert_matches_oracle(layer, x.requires_grad_(), make_inputs(layer, len(x))[1])


@forms
def test_many_rows_in_one_interval(form):
    layer = make_spline_layer(form, kk.BSpline(4), 2, 130)
    x, grad_y = make_inputs(layer, 4200)
    x.data.mul_(0.01)
    assert_matches_oracle(layer, x, grad_y.abs())


@forms
@pytest.mark.parametrize("trained", ["x", "weight", "coefficients", "base_weight", "bias"])
def test_each_gradient_alone(form, trained):
    layer = make_spline_layer(form, kk.BSpline(9)).requires_grad_(False)
    x, grad_y = make_inputs(layer, 9)
    x = x.detach()
    (x if trained == "x" else getattr(layer, trained)).requires_grad_()
    assert len(assert_matches_oracle(layer, x, grad_y)) == 2


@forms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(form, dtype):
    layer = make_spline_layer(form, kk.BSpline(300))
    x, grad_y = make_inputs(layer, 20)
    with torch.autocast(DEVICE, dtype):
        results = assert_matches_oracle(layer, x, grad_y.to(dtype), dtype=dtype)
    assert results["y"].dtype == dtype and results["weight"].dtype == torch.float32


@forms
def test_huge_inputs_stay_finite_and_nan_stays_in_its_row(form):
    layer = make_spline_layer(form, kk.BSpline(50), base=False)
    x, grad_y = make_inputs(layer, 5)
    x.data[0, 0], x.data[1, -1] = 1e30, -1e30
    assert all(t.isfinite().all() for t in run_forward_backward(layer, x, grad_y).values())
    x.data[2, 1] = torch.nan
    results = run_forward_backward(layer, x, grad_y)
    assert results["y"][2].isnan().all()
    assert all(results[name][[0, 1, 3, 4]].isfinite().all() for name in ("y", "x"))


@forms
def test_no_operator_reads_a_value_on_the_host_or_adds_atomically(form):
    """Meta tensors have no values, so they raise wherever a GPU would synchronise."""
    layer = FORMS[form](5, 3, kk.BSpline(50), device="meta")
    x, grad_y = make_inputs(layer, 9)
    plan = FORMS[form](5, 3, kk.BSpline(50)).explain(torch.zeros(9, 5))
    fields = (layer.weight, layer.amplitude, layer.base_weight, layer.bias, layer.mask)
    operands = Operands(x, *fields, layer.basis.tensors())
    flags = [t is not None and t.requires_grad for t in flatten_record(operands)]
    names = set()

    class RecordOperators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.add(function.__name__)
            return function(*args, **(kwargs or {}))

    with torch.no_grad(), RecordOperators():
        arguments = (plan, layer.basis.description, operands)
        lookup.forward(*arguments)
        lookup.backward(*arguments, grad_y, unflatten_record(PerOperand, flags))
    assert any("embedding_bag" in name for name in names)
    atomic = ("scatter", "index_add", "put", "embedding_bag_dense_backward", "cumsum")
    assert not [name for name in names if any(word in name for word in atomic)]


@forms
@needs_gpu
def test_cuda_graph_replays_repeat_bit_for_bit(form):
    layer = make_spline_layer(form, kk.BSpline(300), 48, 40)
    x, grad_y = make_inputs(layer, 20_000)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = {k: t.detach() for k, t in run_forward_backward(layer, x, grad_y).items()}
    with torch.cuda.graph(graph, stream=stream):
        actual = run_forward_backward(layer, x, grad_y)
    for _ in range(20):
        graph.replay()
        assert all(torch.equal(actual[name], expected[name]) for name in expected)


@forms
@pytest.mark.parametrize(
    ("grid_size", "row_count", "path"),
    [(5, 4096, "chunked"), (90, 4096, "lookup"), (900, 1, "chunked")],
)
def test_a_cpu_takes_the_path_for_large_grids_and_many_rows(form, grid_size, row_count, path):
    layer = FORMS[form](16, 16, kk.BSpline(grid_size))
    with use_constraints(path=None):
        assert layer.explain(torch.zeros(row_count, 16)).path == path
