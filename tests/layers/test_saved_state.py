"""Stored state. The files in data/saved were written by releases, and are never rewritten."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import kan_kernels as kk
from support import (
    BASES,
    DATA,
    DEVICE,
    FORMS,
    all_bases,
    forms,
    make_inputs,
    make_layer,
    prune_half,
)

SAVED = DATA / "saved"


@forms
@all_bases
def test_format_1_loads(form, basis):
    path = SAVED / f"v1_{form}_{basis}.pt".replace("nonuniform", "uneven")
    saved = torch.load(path, DEVICE, weights_only=True)
    layer = prune_half(FORMS[form](5, 3, BASES[basis], device=DEVICE))
    layer.load_state_dict(saved["state"])
    assert_close(layer(saved["x"]), saved["y"])
    assert layer.version == 2
    on_meta = nn.Sequential(FORMS[form](5, 3, BASES[basis], device="meta"))
    on_meta.load_state_dict({f"0.{key}": t for key, t in saved["state"].items()}, assign=True)
    assert_close(on_meta[0].state_dict(), layer.state_dict(), rtol=0, atol=0)


def test_format_2_loads():
    saved = torch.load(SAVED / "v2_state_dicts.pt", DEVICE, weights_only=True)
    assert len(saved["states"]) == 20
    for name, state in saved["states"].items():
        form, basis = name.split("_", 1)
        layer = FORMS[form](5, 3, BASES[basis], device=DEVICE)
        layer.load_state_dict(state)
        assert_close(layer.state_dict(), state, rtol=0, atol=0)
        assert_close(layer(saved["x"]), saved["outputs"][name])


@pytest.mark.parametrize("version", [1, 2])
def test_pickled_models_load_train_and_save(version):
    saved = torch.load(SAVED / f"v{version}_pickled_models.pt", DEVICE, weights_only=False)
    x = saved["x"]
    assert saved["models"]
    for name, model in saved["models"].items():
        assert_close(model(x), saved["outputs"][name])
        optimizer, loss = torch.optim.SGD(model.parameters(), 1e-3), model(x).square().mean()
        loss.backward()
        optimizer.step()
        assert model(x).square().mean() < loss
        stored = pickle.dumps(model)
        assert torch.equal(pickle.loads(stored)(x), model(x))
        for obsolete in (b"\x04_key", b"_stamps", b"uniform", b"consecutive", b"kan_kernels.peers"):
            assert obsolete not in stored


def test_pickled_layers_of_format_1_become_current_layers():
    models = torch.load(SAVED / "v1_pickled_models.pt", weights_only=False)["models"]
    layers = [m for m in nn.ModuleDict(models).modules() if isinstance(m, kk.KANLayer)]
    assert any(not layer.mask.all() for layer in layers)
    for layer in layers:
        base, bias = layer.base_weight is not None, layer.bias is not None
        sizes = (layer.in_features, layer.out_features)
        expected = type(layer)(*sizes, layer.basis.description, base=base, bias=bias)
        expected.load_state_dict(layer.state_dict())
        assert_close(dict(layer.named_buffers()), dict(expected.named_buffers()))
        assert repr(layer) == repr(expected)


@forms
@all_bases
def test_keys_depend_only_on_the_constructor(form, basis):
    layer, loaded = prune_half(make_layer(form, basis)), make_layer(form, basis)
    layer.drop_terms(1e9)
    assert list(layer.state_dict()) == list(loaded.state_dict())
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    assert_close(loaded.state_dict(), layer.state_dict(), rtol=0, atol=0)


@forms
def test_a_partial_load_keeps_the_mask(form):
    layer = prune_half(make_layer(form, "cubic"))
    expected, weight = layer.mask.clone(), torch.randn_like(layer.weight)
    for state in ({"weight": weight}, {"version": torch.tensor(1)}):
        assert "mask" in layer.load_state_dict(state, strict=False).missing_keys
    assert torch.equal(layer.mask, expected) and torch.equal(layer.weight, weight)


@forms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_casting_every_tensor_keeps_the_mask_and_the_version(form, dtype):
    layer = prune_half(make_layer(form, "cubic"))
    expected, x = copy.deepcopy(layer).to(dtype), make_inputs(layer, 9)[0].to(dtype)
    cast_state = {key: tensor.to(dtype) for key, tensor in layer.state_dict().items()}
    assert torch.equal(layer.type(dtype)(x), expected(x))
    assert_close(dict(layer.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
    layer.load_state_dict(cast_state, assign=True)
    assert_close(dict(layer.named_buffers()), dict(expected.named_buffers()))


def test_a_model_is_saved_beside_its_state_dict():
    layer, file = prune_half(kk.KANLinear(5, 3)), io.BytesIO()
    torch.save([layer, layer.state_dict()], file)
    loaded, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(loaded.state_dict(), state, rtol=0, atol=0)


def test_a_traced_graph_has_the_mask_under_its_key():
    model = nn.Sequential(prune_half(kk.KANLinear(5, 3)))
    assert_close(torch.fx.symbolic_trace(model).state_dict()["0.mask"], model[0].mask)


def remove_key(state, key):
    return {name: tensor for name, tensor in state.items() if name != key}


@forms
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s | {"version": torch.tensor(3)}, "later release"),
        (lambda s: s | {"basis.knots": s["basis.knots"].flip(0)}, "increasing"),
        (lambda s: s | {"basis.knots": 1 + 1e-9 * s["basis.knots"].double()}, "increasing"),
        (lambda s: s | {"basis.knots": s["basis.knots"][1:]}, "degree=3"),
        (lambda s: s | {"bias": s["bias"][1:]}, "size mismatch for .*bias"),
        (lambda s: s | {"mask": s["mask"].T}, "size mismatch for .*mask"),
        (lambda s: s | {"weight": s["weight"][..., 1:]}, "size mismatch for .*weight"),
        (lambda s: s | {"bias": [0.0, 1.0, 2.0]}, "to be a tensor"),
        (lambda s: s | {"bias": s["bias"].to("meta")}, "meta"),
        (lambda s: s | {"bias": s["bias"].to_sparse()}, "dense"),
        (lambda s: s | {"bias": s["bias"] * 1j}, "complex"),
        (lambda s: remove_key(s, "basis.knots"), "Missing|size mismatch"),
    ],
)
def test_a_failed_load_changes_nothing(form, is_nested, change, message):
    layer, prefix = prune_half(make_layer(form, "cubic")), "0." * is_nested
    expected = copy.deepcopy(layer.state_dict())
    state = change(make_layer(form, kk.BSpline(6)).state_dict())
    with pytest.raises((ValueError, RuntimeError), match=message):
        model = nn.Sequential(layer) if is_nested else layer
        model.load_state_dict({prefix + key: value for key, value in state.items()})
    assert_close(layer.state_dict(), expected, rtol=0, atol=0)
    assert layer.terms == 5


@forms
@pytest.mark.parametrize(
    ("options", "message"),
    [({"bias": False}, "Missing.*bias"), ({"basis": kk.Sine(5)}, "Unexpected.*frequency")],
)
def test_a_strict_load_with_other_keys_changes_nothing(form, options, message):
    layer = make_layer(form, "cubic")
    expected = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(make_layer(form, **{"basis": "cubic"} | options).state_dict())
    assert_close(layer.state_dict(), expected, rtol=0, atol=0)


def test_a_load_hook_can_repair_the_state():
    def truncate_bias(module, state, prefix, *_):
        state[prefix + "bias"] = state[prefix + "bias"][:3]

    layer = kk.KANLinear(5, 3)
    layer.register_load_state_dict_pre_hook(truncate_bias)
    layer.load_state_dict(layer.state_dict() | {"bias": torch.arange(4.0)})
    assert layer.bias.tolist() == [0, 1, 2]


def test_a_parametrized_layer_is_unchanged_by_a_failed_load():
    layer = nn.utils.parametrizations.weight_norm(kk.KANLinear(5, 3))
    expected = copy.deepcopy(layer.state_dict())
    refined = nn.utils.parametrizations.weight_norm(kk.KANLinear(5, 3, kk.BSpline(10)))
    for source in (kk.KANLinear(5, 3), refined):
        with pytest.raises(RuntimeError, match="Missing|size mismatch"):
            layer.load_state_dict(source.state_dict())
        assert_close(layer.state_dict(), expected, rtol=0, atol=0)
