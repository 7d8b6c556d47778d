import matplotlib.pyplot as plt
import pandas as pd
import pytest
import sympy
import torch
from model_support import compute_example, compute_rmse, fit_model, make_random_model, make_table

import kan_kernels as kk


def count_curves(figure):
    plt.close(figure)
    return len(figure.findobj(lambda artist: artist.get_gid() == "curve"))


def test_sparse_fit_prunes_to_the_minimal_network_and_gives_the_formula():
    x = make_table(500, 4)
    y = compute_example(x[:, 1::2])
    model = fit_model([4, 3, 1], x, y, sparsity=1e-3, max_grid_size=10)
    importances = model.feature_importances(x)
    assert importances[::2].max() < 0.01 and importances.sum().item() == pytest.approx(1)
    assert model.prune(x).widths == [2, 1, 1] and model.input_indices == [1, 3]
    assert compute_rmse(model, x, y) < 0.03
    x1, x3 = sympy.symbols("x1 x3")
    assert model.to_symbolic(x) == sympy.exp(sympy.sin(sympy.pi * x1) + x3**2)


@pytest.mark.parametrize("seed", range(12))
def test_pruning_constant_edges_keeps_the_function(seed):
    torch.manual_seed(seed)
    model, x = make_random_model([4, (2, [2, 3]), (1, 1), 2]), make_table(40, 4).double()
    with torch.no_grad():
        for layer in model.layers:
            is_constant = (torch.rand(layer.base_weight.shape) < 0.6).to(x.device)
            layer.base_weight *= ~is_constant
            layer.weight.copy_(torch.where(is_constant[:, None], 0.5, layer.weight))
        model.layers[1].base_weight[:, seed % 4] = model.layers[1].weight[..., seed % 4] = 0
    expected, count = model(x), sum(p.numel() for p in model.parameters())
    torch.testing.assert_close(model.prune(x, threshold=1e-9)(x), expected)
    assert sum(p.numel() for p in model.parameters()) < count
    assert model.prune(x, threshold=1e-9).widths == model.prune(x, threshold=0).widths


def test_pruning_everything_leaves_the_mean():
    model, x = make_random_model([3, 1]), make_table(40, 3).double()
    expected = model(x).mean().expand(40, 1)
    torch.testing.assert_close(model.prune(x, threshold=100)(x), expected)
    assert model.feature_importances(x).tolist() == [0, 0, 0]
    assert float(model.to_symbolic(x)) == pytest.approx(expected[0].item())
    assert count_curves(kk.plot(model, x)) == 0


def test_penalty_covers_the_base_term_and_ignores_constants():
    model, x = make_random_model([2, 1]), make_table(40, 2).double()
    model.layers[0].weight.data.fill_(3)
    model.regularization_loss(x).backward()
    assert model.layers[0].base_weight.grad.abs().min() > 0
    model.layers[0].base_weight.data.zero_()
    assert model.regularization_loss(x) < 1e-3


def test_diagram_has_a_curve_for_each_edge_faded_by_importance():
    model, x = make_random_model([2, (1, 1), 1]), make_table(40, 2).double()
    model.layers[0].mask[0, 1] = False
    with torch.no_grad():
        model.layers[0].weight[1, :, 0] *= 1e-4
        model.layers[0].base_weight[1, 0] *= 1e-4
    figure = kk.plot(model, pd.DataFrame(x.cpu().numpy(), columns=["$\\price$", "mass"]))
    figure.canvas.draw()
    alphas = [line.get_alpha() for line in figure.axes[0].lines if line.get_gid() == "curve"]
    assert min(alphas) < 0.1 and max(alphas) == 1
    assert {"$\\price$", "mass"} <= {text.get_text() for text in figure.axes[0].texts}
    assert count_curves(figure) == 7
    assert count_curves(kk.plot(kk.KAN([50, 40, 1]), most=3)) == 12
