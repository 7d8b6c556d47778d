import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import silu
from torch.testing import assert_close

import kan_kernels as kk
from kan_kernels.interop import formats
from support import DATA, DEVICE, prune_half
from third_party_layers import Gaussians, Harmonics, Sines, Spline, load_case

CASES = sorted(path.stem for path in (DATA / "peers").glob("*.npz"))
pytestmark = pytest.mark.filterwarnings("ignore:the masked edges")


def test_every_library_has_a_case():
    """Each format has a recorded case, and each entry that its library stores is in one."""
    cases = [set(load_case(name)[0]) for name in CASES]
    assert {formats.detect_format(keys).name for keys in cases} == {f.name for f in formats.FORMATS}
    for layer_format in formats.FORMATS:
        covered = set().union(*(keys for keys in cases if layer_format.matches(keys)))
        assert covered == layer_format.shapes.keys() - {"rbf.denominator"}


@pytest.mark.parametrize("name", CASES)
def test_checkpoints_match_and_train(name, backend):
    state, recorded = load_case(name)
    random_state = torch.get_rng_state()
    layer = kk.from_state_dict({key: tensor.to(DEVICE) for key, tensor in state.items()})
    assert torch.equal(torch.get_rng_state(), random_state)
    x = recorded["x"].to(DEVICE, torch.float32).requires_grad_()
    y = layer(x)
    y.backward(recorded["grad_y"].to(y))
    for actual, expected in ((y, recorded["y"]), (x.grad, recorded["grad_x"])):
        assert (actual.cpu() - expected).norm() <= 1e-5 * expected.norm()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    assert_close(load_case(name)[0], state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {f"layers.0.{key}": value for key, value in s.items()}, "without their prefix"),
        (lambda s: {"act_fun.0.coef": s["grid"]}, "from_pykan"),
        (lambda s: {}, "one layer of"),
        (lambda s: s | {"gain": torch.ones(1)}, "gain"),
        (lambda s: s | {"base_weight": s["base_weight"].T}, "shape"),
        (lambda s: s | {"grid": torch.arange(15.0).expand(7, -1)}, "degree"),
        (lambda s: s | {"grid": s["grid"].clamp(min=0)}, "increasing"),
    ],
)
def test_invalid_states_are_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        kk.from_state_dict(change(load_case("efficient_kan_default")[0]))


def test_masked_pykan_edges_may_be_symbolic():
    state = load_case("pykan_adapted_masked")[0]
    with pytest.warns(UserWarning, match="symbolic"):
        kk.from_state_dict(state)
    with pytest.raises(ValueError, match="symbolic"):
        kk.from_state_dict(state | {"mask": 0 * state["mask"]})


def test_a_pykan_feature_whose_knots_collapsed():
    state, recorded = load_case("pykan_adapted_masked")
    state["grid"][2] = 0.5
    layer = kk.from_state_dict(state)
    base = silu(recorded["x"][:, 2:3]) * state["scale_base"][2] * state["mask"][2]
    assert_close(layer.edge_functions(recorded["x"])[..., 2], base.float())


@pytest.mark.parametrize(
    "build",
    [
        lambda: Spline(20, 1, 1, 1),
        lambda: Spline(1, 20, 30, 2),
        lambda: Gaussians(20, 7),
        lambda: Gaussians(4, 7, norm=False),
        lambda: Gaussians(4, 1, base=False),
        lambda: Harmonics(1, 1),
        lambda: Sines(20, 2),
        lambda: Sines(1, 1),
    ],
)
def test_other_sizes_and_settings(build, backend):
    original = build().to(DEVICE)
    converted = kk.convert(original)
    x = torch.randn(20, converted.in_features, device=DEVICE)
    expected = original.double()(x.double())
    assert (converted(x) - expected).norm() <= 1e-5 * expected.norm()


def test_convert_keeps_dtype_mode_sharing_and_frozen_parameters():
    reused = Sines()
    model = (
        nn.Sequential(Spline(), nn.Sequential(Gaussians(), reused), Harmonics(), reused)
        .double()
        .eval()
    )
    for parameter in (model[0].base_weight, model[1][0].layernorm.bias, reused.freq):
        parameter.requires_grad_(False)
    x = torch.randn(9, 3, dtype=torch.float64)
    before = model(x)
    assert kk.convert(model) is model and model[1][1] is model[3]
    assert_close(model(x), before)
    assert sum(isinstance(module, kk.KANLinear) for module in model.modules()) == 4
    assert not any(module.training for module in model.modules())
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    assert frozen == ["0.base_weight", "1.0.layernorm.bias", "1.1.basis.frequency"]


class Doubled(Sines):
    def forward(self, x):
        return 2 * super().forward(x)


def make_pykan_layer():
    module = nn.Module()
    for name, tensor in load_case("pykan_adapted_masked")[0].items():
        module.register_buffer(name, tensor)
    return module


def make_layer_with_learned_centers():
    return Gaussians().requires_grad_(True)


def make_hooked_layer():
    module = Sines()
    module.register_forward_hook(lambda *call: None)
    return module


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Spline(activation=nn.Mish), "base activation"),
        (lambda: Spline(activation=nn.PReLU), "base activation"),
        (lambda: Gaussians(activation=nn.GELU("tanh")), "base activation"),
        (Doubled, "output differs"),
        (make_pykan_layer, "from_state_dict"),
        (make_layer_with_learned_centers, "rbf.grid"),
        (make_hooked_layer, "hooks"),
    ],
)
def test_a_layer_that_cannot_be_reproduced_leaves_the_model_unchanged(build, message):
    model = nn.ModuleDict({"valid": Harmonics(), "invalid": build()})
    with pytest.raises(ValueError, match=f"'invalid'.*{message}"):
        kk.convert(model)
    assert isinstance(model["valid"], Harmonics)


@pytest.mark.parametrize(
    ("activation", "name"),
    [(nn.GELU, "gelu"), (nn.ReLU, "relu"), (nn.Tanh, "tanh"), (nn.Identity, "identity")],
)
def test_other_base_activations(activation, name):
    x = torch.randn(20, 3)
    for original, options in (
        (Spline(activation=activation), {}),
        (Gaussians(activation=activation(), norm=False), {"denominator": 0.4}),
        (Gaussians(activation=activation()), {"denominator": 0.4}),
    ):
        assert_close(kk.convert(original)(x), original(x))
        if getattr(original, "layernorm", None):
            original.layernorm.eps = 1e-5  # a state does not record it
        loaded = kk.from_state_dict(original.state_dict(), base=name, **options)
        assert_close(loaded(x), original(x))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("efficient_kan_default", {"denominator": 1.0}, "no denominator"),
        ("efficient_kan_default", {"base": False}, "base"),
        ("fast_kan_default", {"base": "mish"}, "base"),
        ("fast_kan_default", {"denominator": 0.0}, "denominator"),
        ("fast_kan_default", {"denominator": float("nan")}, "denominator"),
    ],
)
def test_invalid_options_are_rejected(name, options, message):
    with pytest.raises(ValueError, match=message):
        kk.from_state_dict(load_case(name)[0], **options)


def test_a_converted_efficient_kan_layer_trains_like_the_original():
    original, x = Spline().double(), torch.randn(20, 3, dtype=torch.float64)
    results = []
    for layer in (kk.convert(original), original):
        optimizer = torch.optim.AdamW(layer.parameters(), 0.05)
        for _ in range(5):
            optimizer.zero_grad()
            (layer(x).square().mean() + layer.regularization_loss(0.3, 2.0)).backward()
            optimizer.step()
        results.append((layer(x), layer.regularization_loss()))
    assert_close(*results)


def test_tools_include_the_spline_scaler():
    layer, x = prune_half(kk.convert(Spline())), torch.randn(20, 3)
    expected = layer(x)
    layer.refine(8)
    assert_close(layer(x), expected)
    assert_close(layer.edge_functions(x).sum(2), expected)


def test_a_converted_layer_loads_its_format_1_state():
    """Format 1 stored the product of `weight` and `spline_scaler`."""
    source, layer, x = kk.convert(Spline()), kk.convert(Spline()), torch.randn(20, 3)
    state = source.state_dict() | {"version": torch.tensor(1)}
    state["weight"] = state["weight"] * state.pop("spline_scaler")[:, None]
    del state["mask"]
    layer.load_state_dict(state)
    assert_close(layer(x), source(x))


@pytest.mark.parametrize("norm", [False, True])
def test_a_converted_fast_kan_layer_accepts_use_layernorm(norm):
    original, x = Gaussians(norm=norm), torch.randn(20, 3)
    assert_close(kk.convert(original)(x, use_layernorm=False), original(x, use_layernorm=False))


class ChebyKANLayer(nn.Linear):
    pass


class KANNetwork(nn.Sequential):
    pass


def test_convert_names_the_kan_like_modules_that_it_leaves():
    unnamed = nn.Module()
    unnamed.poly_weights = nn.Parameter(torch.ones(1))
    model = KANNetwork(Gaussians(), nn.Linear(3, 3), KANNetwork(kk.KANFeedForward(3)))
    with warnings.catch_warnings(action="error"):
        kk.convert(copy.deepcopy(model))
    model.extend([KANNetwork(ChebyKANLayer(3, 3)), unnamed])
    with pytest.warns(UserWarning, match=r": '3.0' \(ChebyKANLayer\), '4' \(Module\)$"):
        kk.convert(model)
    assert isinstance(model[0], kk.NormalizedKAN)
    with pytest.raises(ValueError, match="found none.*ChebyKANLayer"):
        kk.convert(model[3])
