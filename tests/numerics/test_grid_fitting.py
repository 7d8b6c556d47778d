"""The results of `update_grid` and `refine`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import kan_kernels as kk
import measure
import oracle
from support import DEVICE, FORMS, SPLINES, forms, make_inputs, make_layer


def make_degenerate_sample(row_count):
    """Features that are constant, binary, narrow and far from zero, and normal (two)."""
    x = torch.randn(row_count, 5, dtype=torch.float64)
    x[:, 0], x[:, 1], x[:, 2] = 0.3, (x[:, 1] > 0).double(), 0.01 * x[:, 2] + 1000
    return x.to(DEVICE)


@forms
@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("row_count", [1, 3, 200])
def test_update_grid_is_a_least_squares_fit(form, degree, row_count):
    for _ in range(5):
        layer = make_layer(
            form, kk.BSpline(5, degree), dtype=torch.float64, device="cpu", base=False
        )
        layer, x = layer.to(DEVICE), make_degenerate_sample(row_count)
        before = oracle.array(layer.edge_functions(x))
        layer.update_grid(x)
        design = oracle.splines(oracle.array(layer.basis.knots), degree, oracle.array(x))
        actual = oracle.array(layer.edge_functions(x))
        for i in range(5):
            solution = np.linalg.lstsq(design[..., i], before[..., i], rcond=None)[0]
            np.testing.assert_allclose(actual[..., i], design[..., i] @ solution, 0, 1e-5)
        assert layer.coefficients.abs().max() < 10
        assert not layer.share_outside_grid(x).any()


@forms
@pytest.mark.parametrize("degree", [1, 2, 3, 5])
@pytest.mark.parametrize("row_count", [5, 7, 8, 9, 12, 50])
def test_update_grid_bounds_the_growth_of_every_curve(form, degree, row_count):
    layer = FORMS[form](64, 3, kk.BSpline(5, degree)).to(DEVICE)
    before = layer.coefficients.abs().amax(-2)
    layer.update_grid(torch.randn(row_count, 64).to(DEVICE))
    assert (layer.coefficients.abs().amax(-2) <= 1.001 * max(3, degree + 1) * before).all()


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.floats(-(2.0**60), 2.0**60, width=32), min_size=1, max_size=20),
    st.integers(1, 30),
    st.integers(1, 5),
)
def test_update_grid_on_any_finite_sample(values, grid_size, degree):
    layer, x = kk.KANLinear(1, 2, kk.BSpline(grid_size, degree)), torch.tensor(values)[:, None]
    layer.update_grid(x)
    assert (layer.basis.knots.diff(dim=0) > 0).all() and layer(x).isfinite().all()


def test_update_grid_on_many_tied_rows():
    layer, x = kk.KANLinear(2, 2), torch.zeros(300_000, 2)
    x[::2, 1] = 0.5
    expected = layer(x[:2])
    layer.update_grid(x)
    assert_close(layer(x[:2]), expected)


@forms
def test_shared_knots_stay_shared(form):
    layer = make_layer(form, kk.BSpline(1, shared=("knots",)), dtype=torch.float64)
    x = torch.rand(100, 5, dtype=torch.float64, device=DEVICE)  # within one polynomial piece
    expected = layer(x)
    layer.update_grid(x)
    layer.refine(4)
    assert layer.basis.knots.shape == (11, 1) and not layer.share_outside_grid(x).any()
    assert_close(layer(x), expected, rtol=0, atol=1e-6)


@forms
@pytest.mark.parametrize("basis", [*SPLINES, kk.BSpline(2, 5)], ids=str)
def test_refining_by_a_multiple_keeps_the_function_everywhere(form, basis):
    layer = make_layer(form, basis, dtype=torch.float64)
    x = 3 * make_inputs(layer, 500)[0]
    expected = layer(x)
    for grid_size in (10, 20, 60):
        layer.refine(grid_size)
        assert layer.terms == grid_size + layer.basis.description.degree
        assert_close(layer(x), expected, rtol=0, atol=1e-8)


@forms
def test_refining_to_another_size_is_close(form):
    layer = make_layer(form, kk.BSpline(5), dtype=torch.float64)
    x = make_inputs(layer, 500)[0]
    expected = layer(x)
    layer.refine(23)
    assert_close(layer(x), expected, rtol=0, atol=1e-3)


def test_large_grids_need_no_dense_matrix():
    layer = kk.KANLinear(2, 2, kk.BSpline(8000), dtype=torch.float64)
    x = 2 * torch.rand(50, 2, dtype=torch.float64) - 1
    expected = layer(x)
    dense_bytes = 8 * 8000 * 16000
    assert measure.measure_peak_bytes(lambda: layer.refine(16000), x.device) < dense_bytes / 20
    assert_close(layer(x), expected, rtol=0, atol=1e-8)
    layer.update_grid(x)
    assert_close(layer(x), expected, rtol=0, atol=1e-4)


def test_update_grid_memory_does_not_grow_with_the_edges():
    layer, x = kk.KANLinear(32, 512), torch.randn(4096, 32)
    edge_bytes = 4 * x.numel() * 512
    assert measure.measure_peak_bytes(lambda: layer.update_grid(x), x.device) < edge_bytes / 3
