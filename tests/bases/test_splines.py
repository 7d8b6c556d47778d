"""Each PyTorch formula of the B-splines against SciPy."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import kan_kernels as kk
import oracle
from support import DEVICE, forms, make_inputs, make_layer

degrees = pytest.mark.parametrize("degree", range(1, 6))
uniformities = pytest.mark.parametrize("is_uniform", [True, False])


def make_knots_and_points(basis, is_uniform):
    """Knots (count, 2, 1), and points (2, rows) on them, between them and outside them."""
    knots = basis.initial_parameters(2)["knots"].to(DEVICE)
    if not is_uniform:
        knots = knots + 0.45 * torch.rand_like(knots)
    others = torch.cat([torch.linspace(-5, 5, 23), torch.tensor([-1e30, 1e30])]).to(knots)
    return knots[..., None], torch.cat([knots.T, others.expand(2, -1)], 1)


def assert_matches_scipy(actual, basis, knots, x, order=0):
    """`actual` is (terms, in, rows)."""
    expected = oracle.splines(oracle.array(knots[..., 0]), basis.degree, oracle.array(x.T), order)
    error = oracle.array(actual.permute(2, 0, 1)) - expected
    assert np.linalg.norm(error) <= oracle.TOLERANCE[x.dtype] * np.linalg.norm(expected), order


@degrees
@uniformities
@pytest.mark.parametrize("method", ["formula", "record_terms"])
def test_derivatives_of_every_order(degree, is_uniform, method):
    basis = kk.BSpline(4, degree)
    knots, x = make_knots_and_points(basis, is_uniform)
    # Each term is differentiated on a copy of the points, so that one pass covers them all.
    points = x.repeat(1, basis.terms).requires_grad_()
    result = getattr(basis, method)(points, knots).unflatten(2, (basis.terms, -1))
    result = result.diagonal(0, 0, 2).movedim(2, 1).flatten(1)
    for order in range(degree + 1):
        if order:
            (result,) = torch.autograd.grad(result.sum(), points, create_graph=True)
        terms = result.unflatten(1, (basis.terms, -1)).transpose(0, 1)
        assert_matches_scipy(terms, basis, knots, x, order)


@degrees
@uniformities
def test_linearize_and_the_nonzero_terms(degree, is_uniform):
    basis = kk.BSpline(4, degree)
    knots, x = make_knots_and_points(basis, is_uniform)
    terms, pullback = basis.linearize([True, False], x, knots)
    assert_matches_scipy(terms, basis, knots, x)
    selectors = torch.eye(basis.terms).to(x)[..., None, None]
    derivatives = [pullback(selector.expand_as(terms).clone())[0] for selector in selectors]
    assert_matches_scipy(torch.stack(derivatives), basis, knots, x, 1)
    scattered = torch.zeros_like(terms).scatter(0, *basis.evaluate_nonzero(x, knots))
    assert_matches_scipy(scattered, basis, knots, x)


@pytest.mark.parametrize("degree", [2, 3])
@pytest.mark.parametrize(
    ("grid_size", "grid_range"),
    [(40, (-1, 1)), (1000, (-1, 1)), (1024, (-1, 1)), (5, (1000, 1005)), (5, (1000, 1001))],
)
def test_float32_accuracy_on_knots_that_rounding_perturbs(degree, grid_size, grid_range):
    basis = kk.BSpline(grid_size, degree, grid_range)
    knots = basis.initial_parameters(1)["knots"].float()[..., None]
    x = torch.empty(1, 100).uniform_(*grid_range)
    assert_matches_scipy(basis.evaluate_terms(x, knots), basis, knots, x)


@forms
@pytest.mark.parametrize("basis", ["cubic", "nonuniform_quadratic", kk.BSpline(3, 5)], ids=str)
def test_gradients_of_a_laplacian_loss_match_torch_func(form, basis):
    widths = ((2, 3), (3, 1))
    model = torch.nn.Sequential(*(make_layer(form, basis, *w, torch.float64) for w in widths))
    x, parameters = make_inputs(model[0], 7)[0], dict(model.named_parameters())

    def compute_loss(parameters):
        hessian = torch.func.hessian(lambda x: torch.func.functional_call(model, parameters, x)[0])
        return torch.vmap(hessian)(x).diagonal(0, 1, 2).sum(1).square().sum()

    (grad_x,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    rows = [torch.autograd.grad(grad_x[:, i].sum(), x, create_graph=True)[0] for i in (0, 1)]
    loss = (rows[0][:, 0] + rows[1][:, 1]).square().sum()
    actual = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    assert_close(actual, list(torch.func.grad(compute_loss)(parameters).values()))


def test_the_gradient_of_the_knots():
    layer = make_layer("edgewise", "nonuniform_cubic", 2, 2, torch.float64)
    x, knots = make_inputs(layer, 4)[0], layer.basis.knots.clone().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, knots: torch.func.functional_call(layer, {"basis.knots": knots}, x), (x, knots)
    )
