"""Shapes, bad input, limits and memory."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import kan_kernels as kk
import measure
import oracle
from support import (
    DEVICE,
    FORMS,
    SPLINES,
    assert_matches_oracle,
    forms,
    make_inputs,
    make_layer,
    run_forward_backward,
)


@forms
def test_batch_shapes_as_linear(form, backend):
    layer = make_layer(form, "rbf")
    for batch in [(), (2, 3, 4)]:
        assert assert_matches_oracle(layer, *make_inputs(layer, *batch))["y"].shape == (*batch, 3)
    for batch in [(0,), (2, 0)]:
        results = run_forward_backward(layer, *make_inputs(layer, *batch))
        assert results.pop("y").shape == (*batch, 3)
        assert not any(gradient.any() for gradient in results.values())


@forms
def test_the_output_can_be_changed_in_place(form, backend):
    layer = make_layer(form, "sine")
    x, grad_y = make_inputs(layer, 2, 4)
    assert_matches_oracle(layer, x, grad_y, lambda x: layer(x).mul_(2).div_(2))


@forms
@pytest.mark.parametrize("basis", SPLINES)
def test_on_the_knots_and_beyond(form, basis, backend):
    layer = make_layer(form, kk.BSpline(5, 1) if basis == "linear" else basis)
    knots = layer.basis.knots
    x = torch.cat([knots, knots[:1] - 50, knots[-1:] + 50]).requires_grad_()
    assert_matches_oracle(layer, x, make_inputs(layer, len(x))[1])


@forms
@pytest.mark.parametrize("basis", ["cubic", "nonuniform_cubic"])
def test_a_cubics_second_derivative_on_the_knots(form, basis):
    layer = make_layer(form, basis, 1, 1, torch.float64, base=False)
    x = layer.basis.knots.clone().requires_grad_()
    (slope,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    weights = layer.weight if form == "edgewise" else layer.weight * layer.amplitude
    expected = oracle.splines(oracle.array(x), 3, oracle.array(x), 2)[..., 0]
    assert oracle.array(curvature)[:, 0] == pytest.approx(
        expected @ oracle.array(weights).ravel(), abs=1e-12
    )


@forms
def test_chebyshev_far_out(form, backend):
    layer = make_layer(form, kk.Chebyshev(), 4)
    x = torch.tensor([[10, -10, 1e4, -1e4]], device=DEVICE, requires_grad=True)
    assert_matches_oracle(layer, x, make_inputs(layer, 1)[1])


@forms
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(2, 4), r"\(\.\.\., 5\), got \(2, 4\)"),
        (torch.zeros(()), r"\(\.\.\., 5\), got \(\)"),
        (torch.zeros(2, 5, dtype=torch.int64), "floating-point.*got torch.int64"),
        (torch.zeros(2, 5, dtype=torch.float64), "torch.float32, got torch.float64"),
        (torch.zeros(2, 5, device="meta"), "cpu, got meta"),
        ([0.0] * 5, "tensor.*got list"),
    ],
)
def test_bad_input(form, x, message):
    with pytest.raises(ValueError, match=message):
        FORMS[form](5, 3)(x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kk.KANLinear(3, 3, "spline"), "'bspline'.*got 'spline'"),
        (lambda: kk.KANLinear(0, 3), "in_features.*from 1 to 1,048,576, got 0"),
        (lambda: kk.KANLinear(3, 2.5), "out_features.*got 2.5"),
        (lambda: kk.DimwiseKANLinear(2**20 + 1, 3), "in_features"),
        (lambda: kk.KANLinear(2**20, 2**20), "at most 2,000,000,000 weights"),
        (lambda: kk.KANLinear(3, 3, dtype=torch.int32), "dtype"),
        (lambda: kk.KANLinear(3, 3).refine(10**9), "grid_size"),
        (lambda: kk.KANLinear(3, 3, kk.Sine(fixed=("omega",))), "got 'omega'"),
        (lambda: kk.Sine(0), "terms"),
        (lambda: kk.Fourier(10**9), "harmonics.*8,192"),
        (lambda: kk.BSpline(degree=6), "degree.*1 to 5"),
        (lambda: kk.BSpline(grid_range=(1, 1)), "low < high"),
        (lambda: kk.RBF(grid_range=(0, float("nan"))), "finite"),
        (lambda: kk.KANFeedForward(4, form="both"), "form"),
        (lambda: kk.use_backend("cuda").__enter__(), "backend"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_many_harmonics(backend):
    layer = make_layer("edgewise", kk.Fourier(70), 2, 2)
    x, _ = make_inputs(layer, 9)
    oracle.assert_matches(layer, x, x, {"y": layer(x)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(3, 4, 5)}, r"weight of shape \(3, 8, 5\), got \(3, 4, 5\)"),
        ({"weight": torch.zeros(5)}, r"weight.*got shape \(5,\)"),
        ({"base_weight": torch.zeros(2, 5)}, r"base_weight of shape \(3, 5\), got \(2, 5\)"),
        ({"bias": torch.zeros(2)}, r"bias of shape \(3,\), got \(2,\)"),
        ({"bias": torch.zeros(3, device="meta")}, "bias on the layer's device"),
        ({"mask": torch.ones(3, 4).bool()}, r"mask of shape \(3, 5\), got \(3, 4\)"),
        ({"mask": torch.ones(3, 5)}, "mask of a dtype.*got torch.float32"),
        ({"parameters": [torch.zeros(9, 5)]}, r"knots.*of shape \(12, 5\).*got \(9, 5\)"),
        ({"parameters": [torch.zeros(12, 4)]}, r"got \(12, 4\)"),
        ({"parameters": []}, r"\['knots'\].*got 0"),
        ({"activation": "swish"}, "activation.*got 'swish'"),
        ({"basis": "bspline"}, "Basis object, got 'bspline'"),
    ],
)
def test_operands_are_checked_before_any_launch(change, message, launches):
    layer = kk.KANLinear(5, 3, device=DEVICE)
    arguments = {"weight": layer.weight, "basis": kk.BSpline(), "parameters": layer.basis.tensors()}
    x = torch.zeros(2, 5, device=DEVICE)
    change = tree_map_only(torch.Tensor, lambda t: t if t.is_meta else t.to(DEVICE), change)
    with kk.use_backend("triton"):
        kk.functional.kan_linear(x, **arguments)
        launches.clear()
        with pytest.raises(ValueError, match=message):
            kk.functional.kan_linear(x, **arguments | change)
    assert not launches


@forms
def test_the_functional_api_without_a_mask(form, backend):
    layer = make_layer(form, "rbf", 17, 5, base="tanh")
    weights = (layer.weight,) if form == "edgewise" else (layer.weight, layer.amplitude)
    function = kk.functional.kan_linear if form == "edgewise" else kk.functional.dimwise_kan_linear
    arguments = (*weights, layer.basis.description, layer.basis.tensors())
    options = {"base_weight": layer.base_weight, "bias": layer.bias, "activation": "tanh"}
    x, grad_y = make_inputs(layer, 2, 3)
    assert_matches_oracle(layer, x, grad_y, lambda x: function(x, *arguments, **options))


def test_the_triton_backend_says_why_it_cannot_run():
    layer = make_layer("edgewise", "sine", dtype=torch.float64)
    with kk.use_backend("triton"), pytest.raises(RuntimeError, match="float64|not installed"):
        layer(make_inputs(layer, 2)[0])


def test_backward_keeps_the_backend_of_forward(launches):
    layer = make_layer("edgewise", "sine")
    with kk.use_backend("triton"):
        y = layer(make_inputs(layer, 2)[0])
    with kk.use_backend("torch"):
        y.sum().backward()
    assert "direct_backward_kernel" in launches


@forms
@pytest.mark.parametrize("grid_size", [5, 50])
def test_backward_keeps_only_the_input_and_the_parameters(form, grid_size, backend):
    layer, saved = make_layer(form, kk.BSpline(grid_size)), []
    x, _ = make_inputs(layer, 9)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    assert {t.data_ptr() for t in saved} == {
        t.data_ptr() for t in (x, layer.mask, *layer.parameters(), *layer.basis.tensors())
    }


@forms
def test_the_whole_expansion_is_never_allocated(form):
    layer = make_layer(form, kk.BSpline(61), 32, 8, device="cpu")
    x, grad_y = make_inputs(layer, 40_000)
    expansion = 4 * x.numel() * layer.terms
    assert (
        measure.measure_peak_bytes(lambda: run_forward_backward(layer, x, grad_y), x.device)
        < expansion / 5
    )
