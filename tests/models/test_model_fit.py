import copy

import numpy as np
import pandas as pd
import pytest
import torch
from model_support import compute_example, compute_rmse, fit_model, make_random_model, make_table

import kan_kernels as kk
from kan_kernels.models.block import KANBlock, trace_blocks
from kan_kernels.models.jacobian import compute_normal_equations, list_parameters
from kan_kernels.models.losses import CrossEntropy, SquaredError
from support import DEVICE


def test_clean_data_refines_the_grid_to_a_small_error(capsys):
    x, test_x = make_table(2000, 2).chunk(2)
    model = kk.KAN([2, 1, 1]).to(DEVICE)
    history = model.fit(x, compute_example(x), max_grid_size=20)
    assert compute_rmse(model, test_x, compute_example(test_x)) < 3e-4
    assert sorted(set(history["grid_size"])) == [5, 10, 20]
    assert len(history["train_loss"]) == len(history["validation_loss"])
    assert "validation_loss" in capsys.readouterr().err


def test_noise_is_not_fitted():
    x, test_x = make_table(600, 3).chunk(2)
    y = x[:, 0] * x[:, 1] + 0.2 * torch.randn(300).to(x)
    assert compute_rmse(fit_model([3, 3, 1], x, y), test_x, test_x[:, 0] * test_x[:, 1]) < 0.1


def test_detail_that_the_first_grids_miss_is_resolved():
    x = make_table(600, 1)
    y = torch.sin(20 * x[:, 0])
    assert compute_rmse(fit_model([1, 1], x, y, max_grid_size=80), x, y) < 2e-3


def test_product_output_with_a_nonzero_mean():
    x = make_table(300, 2)
    y = (2 + torch.sin(2 * x[:, 0])) * x[:, 1].exp()
    assert compute_rmse(fit_model([2, (0, 1)], x, y, max_grid_size=5), x, y) < 5e-3


def test_raw_data_frame_with_large_offsets_and_a_constant_column():
    u = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    frame = pd.DataFrame({"time": 1.7e9 + 50 * u[:, 0], "size": 1e-9 * u[:, 1], "constant": 0.1})
    y = pd.Series(1e6 * (u[:, 0] ** 2 + u[:, 1]))
    model = fit_model([3, 1], frame, y)
    np.testing.assert_allclose(model.predict(frame)[:, 0], y, atol=100)
    np.testing.assert_allclose(model.predict(frame.assign(constant=7.0))[:, 0], y, atol=100)
    assert model.feature_importances(frame)[2] == 0


def test_linear_trend_continues_outside_the_data():
    x = make_table(100, 2)
    model = fit_model([2, 1], x, 3 * x[:, 0] - x[:, 1])
    assert compute_rmse(model, 10 * x, 30 * x[:, 0] - 10 * x[:, 1]) < 0.01


def test_constant_target():
    x = make_table(20, 2)
    assert compute_rmse(fit_model([2, 2, 1], x, [5.0] * 20), x, 5) < 1e-3


@pytest.mark.parametrize("basis", ["sine", "rbf", "fourier", "chebyshev"])
def test_other_bases(basis):
    x = make_table(200, 1)
    y = torch.sin(3 * x[:, 0])
    assert compute_rmse(fit_model([1, 1], x, y, basis, steps_per_grid=20), x, y) < 0.02


@pytest.mark.parametrize("method", ["lm", "adamw"])
def test_classification_with_sparsity(method):
    x = make_table(300, 2)
    y = torch.bucketize(x[:, 0].abs(), x.new_tensor([0.3, 0.6]))
    options = {"method": method, "sparsity": 1e-3, "steps_per_grid": 8, "max_grid_size": 5}
    model = fit_model([2, 3], x, y, loss="cross_entropy", **options)
    assert (model.predict(x).argmax(1) == y).float().mean() > 0.85


def test_large_model_uses_adamw(monkeypatch):
    monkeypatch.delattr("kan_kernels.models.fitting.LevenbergMarquardt")
    x, test_x = make_table(2000, 30).chunk(2)
    model = fit_model([30, 8, 1], x, x[:, 0] ** 2 + x[:, 1], steps_per_grid=5, max_grid_size=5)
    assert compute_rmse(model, test_x, test_x[:, 0] ** 2 + test_x[:, 1]) < 0.15


def test_fit_repeats_keeps_frozen_parameters_and_leaves_the_generator():
    x, first = make_table(60, 2), kk.KAN([2, 2, 1]).to(DEVICE)
    first.layers[0].requires_grad_(False)
    second, weight = copy.deepcopy(first), first.layers[0].weight.clone()
    random_state = torch.get_rng_state()
    for model in (first, second):
        model.fit(x, compute_example(x), steps_per_grid=5, progress=False)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(first.layers[0].weight, weight)
    torch.testing.assert_close(first(x), second(x))


@pytest.mark.parametrize("basis", [kk.BSpline(2), kk.Sine(2, shared=("frequency",)), kk.RBF(2)])
@pytest.mark.parametrize(("loss_name", "output_count"), [("mse", 2), ("binary", 1), ("softmax", 3)])
def test_normal_equations_match_autograd(basis, loss_name, output_count):
    blocks = make_random_model([2, (1, [3]), output_count], basis).get_blocks()
    blocks[1] = KANBlock(blocks[1].layer, blocks[1].arities, [(0, 1, "sin")])
    torch.nn.init.normal_(blocks[1].symbolic.affine)
    blocks[0].layer.mask[1, 0] = False
    x = make_table(5, 2).double()
    y = x.new_tensor([[0], [1], [1], [0], [1]]).expand(-1, 2 if loss_name == "mse" else 1)
    loss = SquaredError(x.new_tensor([0.5, 3])) if loss_name == "mse" else CrossEntropy()
    parameters = [tensor for block in blocks for tensor in list_parameters(block)]

    def compute_gradient(value):
        parts = torch.autograd.grad(value, parameters, retain_graph=True)
        return torch.cat([part.flatten() for part in parts])

    output = trace_blocks(blocks, x)[-1].nodes
    jacobian = torch.stack([compute_gradient(value) for value in output.flatten()])
    curvature = torch.autograd.functional.hessian(lambda z: loss.compute_mean(z, y), output)
    with torch.no_grad():
        hessian, gradient = compute_normal_equations(blocks, loss, x, y)
    torch.testing.assert_close(gradient, compute_gradient(loss.compute_mean(output, y)))
    torch.testing.assert_close(hessian, jacobian.T @ curvature.view(len(jacobian), -1) @ jacobian)


ROWS = torch.rand(20, 2, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": ROWS.index_fill(0, torch.tensor(3), torch.nan)}, "x to be finite.*nan in row 3"),
        ({"y": ROWS[:, 0] / 0}, "y to be finite.*inf"),
        ({"y": ROWS[:19, 0]}, "20 and 19"),
        ({"x": ROWS[:3], "y": ROWS[:3, 0]}, "at least 8 rows, got 3"),
        ({"x": ROWS[:, :1]}, r"\(rows, 2\).*\(20, 1\)"),
        ({"y": ROWS}, r"\(rows, 1\).*\(20, 2\)"),
        ({"x": [["a", "b"]] * 20}, "table of numbers"),
        ({"x": ROWS.double() * 1e60}, "representable in torch.float32"),
        ({"loss": "cross_entropy"}, "class indices from 0 to 1"),
        ({"loss": "huber"}, "huber"),
        ({"method": "lbfgs"}, "lbfgs"),
        ({"sparsity": -1}, "sparsity.*-1"),
        ({"steps_per_grid": 0}, "steps_per_grid.*0"),
        ({"validation_fraction": 1}, "validation_fraction.*1"),
    ],
)
def test_invalid_fit_leaves_the_model_unchanged(changes, message):
    model = kk.KAN([2, 2, 1])
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        model.fit(**{"x": ROWS, "y": ROWS[:, 0]} | changes)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "widths", [3, [3], [2, 0, 1], [2, 1.5], [(1, 1), 1], [2, (1, [1])], [2, (1, -1)], [2, (0, 0)]]
)
def test_invalid_widths(widths):
    with pytest.raises(ValueError, match="expected"):
        kk.KAN(widths)
