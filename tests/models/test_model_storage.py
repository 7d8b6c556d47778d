import copy
import json
import pickle

import pytest
import safetensors.torch
import torch
import yaml
from model_support import make_random_model, make_table

import kan_kernels as kk
from support import DATA

PYKAN = DATA / "peers" / "pykan_models"
WIDTHS = [3, (2, 1), 2]


def make_pruned_model(basis):
    model, x = make_random_model(WIDTHS, basis, "cpu"), make_table(30, 3, "cpu").double()
    model.layers[0].mask[:, 1] = model.layers[1].mask[:, 0] = False
    model.fit(x, x[:, ::2].square(), steps_per_grid=2, progress=False)
    return model.prune(x), x


@pytest.mark.parametrize("basis", [kk.BSpline(3, 2), kk.RBF(3, fixed=("offset",))])
def test_pruned_model_survives_every_route(basis, tmp_path):
    model, x = make_pruned_model(basis)
    model.save(tmp_path / "model.pt")
    rebuilt = kk.KAN(WIDTHS, basis, dtype=torch.float64)
    rebuilt.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    nested = torch.nn.Sequential(kk.KAN(WIDTHS, basis, dtype=torch.float64))
    nested.load_state_dict(torch.nn.Sequential(model).state_dict())
    loaded = [kk.KAN.load(tmp_path / "model.pt"), rebuilt, nested[0]]
    for other in [*loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]:
        assert other.input_indices == [0, 2] and other.widths == model.widths and other.is_fitted
        assert torch.equal(other(3 * x), model(3 * x))


def test_stored_format_1():
    values = torch.load(DATA / "saved" / "v1_kan_model_values.pt")
    model = kk.KAN.load(DATA / "saved" / "v1_kan_model.pt")
    torch.testing.assert_close(model(values["x"]), values["y"])


def test_unusable_states_and_files_are_refused(tmp_path):
    model = kk.KAN([2, 1])
    structure = json.loads(bytes(model.get_extra_state().tolist())) | {"version": 99}
    later = torch.tensor(list(json.dumps(structure).encode()), dtype=torch.uint8)
    with pytest.raises(ValueError, match="got 99"):
        model.load_state_dict(model.state_dict() | {"_extra_state": later})
    with pytest.raises(ValueError, match=r"\(2, 1, 1\), got \(3, 1, 1\)"):
        model.load_state_dict(kk.KAN([3, 1]).state_dict())
    torch.save(model, tmp_path / "pickle.pt")
    (tmp_path / "text.pt").write_text("text")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="written by KAN.save"):
            kk.KAN.load(path)


def test_failed_load_leaves_the_model_unchanged():
    model, x = make_random_model(WIDTHS, "rbf", "cpu"), make_table(10, 3, "cpu").double()
    expected = model(x)
    with pytest.raises(RuntimeError, match="basis.knots"):
        model.load_state_dict(make_pruned_model("bspline")[0].state_dict())
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("name", ["plain", "symbolic", "arities", "no_base"])
def test_pykan_checkpoint(name, tmp_path):
    values, model = torch.load(PYKAN / f"{name}_values.pt"), kk.KAN.from_pykan(PYKAN / name)
    model.save(tmp_path / "model.pt")
    pruned = copy.deepcopy(model).prune(values["x"], threshold=1e-9)
    for other in (model, kk.KAN.load(tmp_path / "model.pt"), pruned):
        torch.testing.assert_close(other(values["x"]), values["y"])


def test_pykan_state_alone():
    values, state = torch.load(PYKAN / "plain_values.pt"), torch.load(PYKAN / "plain_state")
    torch.testing.assert_close(kk.KAN.from_pykan(state)(values["x"]), values["y"])
    state = torch.load(PYKAN / "symbolic_state")
    with pytest.raises(ValueError, match="layer 0 has symbolic edges"):
        kk.KAN.from_pykan(state)
    with pytest.raises(ValueError, match="from_pykan"):
        kk.from_state_dict(state)


class RecordedPykan(torch.nn.Module):
    """Has the attributes of a live pykan model, and computes the function of its checkpoint."""

    def __init__(self, name):
        super().__init__()
        config = yaml.safe_load((PYKAN / f"{name}_config.yml").read_text())
        self.state, self.function = (
            torch.load(PYKAN / f"{name}_state"),
            [kk.KAN.from_pykan(PYKAN / name)],
        )
        self.width, self.mult_arity, self.symbolic_enabled = config["width"], 2, True
        self.input_id, self.act_fun = torch.tensor([0, 2]), [torch.nn.Module()]
        self.act_fun[0].base_fun = torch.nn.SiLU()
        self.symbolic_fun = [torch.nn.Module(), torch.nn.Module()]
        for index, layer in enumerate(self.symbolic_fun):
            layer.funs_name = config[f"symbolic.funs_name.{index}"]
        for key in ("node_scale", "node_bias", "subnode_scale", "subnode_bias"):
            setattr(self, key, [self.state[f"{key}_{index}"] for index in range(2)])

    def state_dict(self, *args, **kwargs):
        return self.state

    def forward(self, x):
        return self.function[0](x[:, self.input_id])


def test_live_pykan_model_with_pruned_inputs():
    source, x = RecordedPykan("symbolic"), make_table(10, 4, "cpu")
    model = kk.convert(source)
    assert isinstance(model, kk.KAN)
    torch.testing.assert_close(model(x), source(x))


@pytest.mark.parametrize(("name", "message"), [("anonymous", "'anonymous'"), ("cos", "differs")])
def test_live_pykan_model_with_a_custom_function_is_refused(name, message):
    source = RecordedPykan("symbolic")
    source.symbolic_fun[0].funs_name[0][0] = name
    with pytest.raises(ValueError, match=message):
        kk.convert(source)
