"""What the grid and pruning methods do to the objects around a layer."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import kan_kernels as kk
from support import DEVICE, FORMS, assert_matches_oracle, forms, make_inputs, make_layer, prune_half

TOOLS = {
    "update_grid": lambda layer, x: layer.update_grid(x),
    "refine": lambda layer, x: layer.refine(10),
    "drop_terms": lambda layer, x: layer.drop_terms(1e9),
}
tools = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)


def get_coefficients_name(layer):
    return "weight" if layer.amplitude is None else "amplitude"


@forms
def test_updated_and_refined_layers_run_and_reload(form, backend):
    layer = make_layer(form, kk.BSpline())
    x, grad_y = make_inputs(layer, 30)
    layer.update_grid(x)
    assert_matches_oracle(layer, x, grad_y)
    y = layer(x)  # a live graph that has recorded the old shape
    layer.refine(10)
    assert_close(assert_matches_oracle(layer, x, grad_y)["y"], y)
    loaded = FORMS[form](5, 3, kk.BSpline(), device=DEVICE)
    parameters = list(loaded.parameters())
    loaded.load_state_dict(layer.state_dict())
    assert torch.equal(loaded(x), layer(x))
    assert all(a is b for a, b in zip(parameters, loaded.parameters(), strict=True))


@forms
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_update_grid_rejects_an_invalid_sample(form, value):
    layer = make_layer(form, "cubic")
    expected, x = copy.deepcopy(layer.state_dict()), make_inputs(layer, 9)[0].detach()
    x[4, 2] = value
    with pytest.raises(ValueError, match="row 4, feature 2"):
        layer.update_grid(x)
    with pytest.raises(ValueError, match="at least one row"):
        layer.update_grid(x[:0])
    assert_close(layer.state_dict(), expected, rtol=0, atol=0)


def test_share_outside_grid():
    x = torch.tensor([[0.0, 5.0], [1.0, -1.1], [-3.0, 2.0], [0.5, 0.0]])
    assert kk.KANLinear(2, 1).share_outside_grid(x).tolist() == [0.25, 0.75]
    with pytest.raises(ValueError, match="BSpline"):
        kk.KANLinear(2, 1, "rbf").share_outside_grid(x)


@forms
def test_optimizer_continues_after_update_grid(form):
    layer = make_layer(form, "cubic")
    optimizer, x = torch.optim.Adam(layer.parameters()), make_inputs(layer, 30)[0]
    for _ in range(2):
        layer.update_grid(x)
        before = layer.coefficients.detach().clone()
        layer(x).sum().backward()
        optimizer.step()
        assert not torch.equal(layer.coefficients, before)


@forms
@pytest.mark.parametrize(
    ("basis", "resize"),
    [
        ("cubic", lambda layer: layer.refine(40)),
        ("cubic", lambda layer: (layer.refine(40), layer.refine(80))),
        ("sine", lambda layer: layer.drop_terms(1e9)),
        ("rbf", lambda layer: layer.load_state_dict(make_layer(layer.form, kk.RBF()).state_dict())),
    ],
)
@pytest.mark.parametrize("optimizer_type", [torch.optim.AdamW, torch.optim.SGD])
def test_optimizer_with_state_of_the_old_shape_raises(form, basis, resize, optimizer_type):
    layer = make_layer(form, basis)
    options = {"fused": True} | ({"momentum": 0.9} if optimizer_type is torch.optim.SGD else {})
    stale, unused = (optimizer_type(layer.parameters(), **options) for _ in range(2))
    x = make_inputs(layer, 9)[0]
    layer(x).sum().backward()
    stale.step()
    resize(layer)
    layer(x).sum().backward()
    before = layer.coefficients.detach().clone()
    with pytest.raises(RuntimeError, match="build a new optimizer"):
        stale.step()
    assert torch.equal(layer.coefficients, before)
    unused.step()
    assert not torch.equal(layer.coefficients, before)


@forms
@tools
@pytest.mark.parametrize("keep_vars", [False, True])
def test_earlier_state_dict_holds_the_old_or_the_new_layer(form, tool, keep_vars):
    layer, loaded = make_layer(form, "cubic"), make_layer(form, "cubic")
    x, state = make_inputs(layer, 50)[0], layer.state_dict(keep_vars=keep_vars)
    before = layer(x)
    tool(layer, x)
    loaded.load_state_dict(state)
    assert torch.equal(loaded(x), before) or torch.equal(loaded(x), layer(x))


@forms
@tools
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.3),
        lambda layer, name: parametrize.register_parametrization(
            layer.basis, "knots", nn.Identity()
        ),
    ],
    ids=["weight_norm", "spectral_norm", "prune", "knots"],
)
def test_computed_tensors_are_rejected(form, tool, wrap):
    layer = make_layer(form, "cubic")
    wrap(layer, get_coefficients_name(layer))
    layer.eval()  # in training, spectral_norm updates its state whenever the weight is read
    expected = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="computed from other tensors"):
        tool(layer, make_inputs(layer, 50)[0])
    assert_close(layer.state_dict(), expected, rtol=0, atol=0)


@tools
def test_a_parametrization_that_the_tool_does_not_write_is_accepted(tool):
    plain = make_layer("dimwise", "cubic")
    layer, x = parametrizations.weight_norm(copy.deepcopy(plain)), make_inputs(plain, 50)[0]
    for module in (plain, layer):
        tool(module, x)
    assert_close(layer(x), plain(x))


@pytest.fixture
def fast_garbage_collection():
    gc.freeze()  # the check for ties runs a full collection before it raises
    yield
    gc.unfreeze()


@forms
@tools
@pytest.mark.parametrize("tie", ["parameter", "storage", "knots", "basis"])
def test_tied_tensors_are_rejected(form, tool, tie, fast_garbage_collection):
    first, second = make_layer(form, "cubic"), make_layer(form, "cubic")
    match tie:
        case "parameter":
            setattr(second, get_coefficients_name(first), first.coefficients)
        case "storage":
            second.coefficients.data = first.coefficients.data
        case "knots":
            second.basis.knots = first.basis.knots
        case "basis":
            second.basis = first.basis
    model = nn.ModuleList([first, second])
    model = copy.deepcopy(model) if tie == "parameter" else model
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="tied"):
        tool(model[0], make_inputs(first, 50)[0])
    assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_views_of_one_flat_vector_are_not_tied():
    model = nn.Sequential(kk.KANLinear(2, 2), kk.KANLinear(2, 2))
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.detach(), model.parameters())
    x = torch.randn(9, 2)
    expected = model(x)
    model[0].refine(10)
    assert_close(model(x), expected)


@forms
def test_prune_edges_writes_only_the_mask(form):
    layer = make_layer(form, "cubic")
    linear = nn.Linear(5, 3)
    linear.weight = layer.weight if form == "dimwise" else layer.base_weight
    tied_weight, x = linear.weight.detach().clone(), make_inputs(layer, 9)[0]
    curves = parametrizations.weight_norm(layer).edge_functions(x)
    assert_close(prune_half(layer)(x), (curves * layer.mask).sum(2) + layer.bias)
    assert torch.equal(linear.weight, tied_weight) and layer.mask.sum() == 8
