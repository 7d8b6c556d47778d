import copy

import pytest
import torch
from torch.testing import assert_close

import kan_kernels as kk
from support import (
    BASES,
    DEVICE,
    FORMS,
    assert_matches_oracle,
    bases,
    forms,
    make_inputs,
    make_layer,
    prune_half,
)


@forms
@bases
def test_edge_curves_sum_to_the_output(form, basis):
    layer, points = make_layer(form, basis), torch.linspace(-3, 3, 11, device=DEVICE)
    prune_half(layer)
    curves = layer.edge_functions(points)
    assert curves.shape == (11, 3, 5)
    assert_close(curves.sum(2) + layer.bias, layer(points[:, None].expand(-1, 5)))


def test_regularization_loss():
    layer = kk.KANLinear(2, 2)
    layer.weight.data = torch.tensor([[1.0, -3.0], [0.0, 4.0]])[:, None].repeat(1, 8, 1)
    entropy = -sum(p * torch.tensor(p).log() for p in (1 / 8, 3 / 8, 4 / 8))
    loss = layer.regularization_loss(2.0, 0.5)
    assert_close(loss, 16 + 0.5 * entropy)
    loss.backward()
    assert layer.weight.grad.isfinite().all()
    layer.weight.data.zero_()
    assert layer.regularization_loss() == 0


@bases
def test_dimwise_regularization_is_that_of_the_same_edges(basis):
    dimwise, edgewise = make_layer("dimwise", basis), make_layer("edgewise", basis)
    edgewise.weight.data = dimwise.weight[:, None] * dimwise.amplitude
    assert_close(dimwise.regularization_loss(), edgewise.regularization_loss())


@forms
def test_term_strengths(form):
    layer = prune_half(make_layer(form, "sine", base=False))
    x, coefficients = make_inputs(layer, 20)[0], layer.coefficients.detach().clone()
    actual = layer.term_strengths(x)
    for index, selector in enumerate(torch.eye(3, device=DEVICE)):
        layer.coefficients.data = coefficients * selector[:, None]
        assert_close(actual[index], layer.edge_strengths(x).max())


@forms
@pytest.mark.parametrize("basis", ["cubic", "sine"])
def test_pruned_edges_stay_zero(form, basis, backend):
    layer = make_layer(form, basis)
    x, optimizer = make_inputs(layer, 9)[0], torch.optim.Adam(layer.parameters(), 0.1)
    for step in range(2):
        (layer(x).square().sum() + layer.regularization_loss()).backward()
        if step:
            assert layer.prune_edges(float(layer.edge_strengths(x).median()), x) == 7
        optimizer.step()
    loaded = FORMS[form](5, 3, BASES[basis], device=DEVICE)
    unpruned = copy.deepcopy(loaded.state_dict())
    loaded.load_state_dict(layer.state_dict())
    assert torch.equal(loaded.edge_strengths(x) > 0, layer.mask)
    assert torch.equal(loaded(x), layer(x))
    loaded.load_state_dict(unpruned)
    assert loaded.mask.all()


@forms
@pytest.mark.parametrize(
    ("basis", "weak_terms", "dropped_count"),
    [
        (kk.Sine(), [1, 5], 2),
        (kk.RBF(), [0, 3, 4], 3),
        (kk.Chebyshev(), [2, 7], 2),
        (kk.Fourier(4), [1, 5, 2], 2),  # a harmonic is dropped only with both its terms
        (kk.BSpline(), [0, 3, 6, 7], 3),  # a spline loses terms only from its ends
    ],
    ids=str,
)
def test_dropping_terms_keeps_the_function(form, basis, weak_terms, dropped_count, backend):
    layer = make_layer(form, basis)
    layer.coefficients.data[..., weak_terms, :] = 0
    x, grad_y = make_inputs(layer, 20)
    before = layer(x)
    assert layer.drop_terms(1e-6) == dropped_count
    assert layer.coefficients.shape[-2] == 8 - dropped_count
    assert_close(assert_matches_oracle(layer, x, grad_y)["y"], before)
    loaded = FORMS[form](5, 3, basis, device=DEVICE)
    loaded.load_state_dict(layer.state_dict())
    assert torch.equal(loaded(x), layer(x))
    layer.drop_terms(1e9)
    assert_matches_oracle(layer, x, grad_y)
