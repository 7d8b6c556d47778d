"""The chunked path in both memory layouts, with the formulas that only large blocks use."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kan_kernels as kk
from kan_kernels.backends import chunked
from kan_kernels.backends.constraints import use_constraints
from kan_kernels.utils.problem import Problem
from support import (
    assert_matches_oracle,
    forms,
    make_inputs,
    make_layer,
    run_forward_backward,
)

pytestmark = pytest.mark.usefixtures("nan_filled_memory")
BASES = [
    kk.Sine(3),
    kk.Fourier(7),
    kk.Chebyshev(6),
    kk.Chebyshev(0),
    kk.RBF(3),
    kk.Jacobi(3),
    kk.Bernstein(3),
    kk.MexicanHat(3),
    "cubic",
    "quadratic",
    "nonuniform_cubic",
    "linear",
]
LAYOUTS = {"rows innermost": (1030, 8), "features innermost": (65, 129)}  # rows and inputs


@pytest.fixture(autouse=True)
def force_chunked_path():
    with use_constraints(path="chunked"):
        yield


@forms
@pytest.mark.parametrize("basis", BASES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_blocks_match_the_oracle_and_confine_nan(form, basis, layout):
    row_count, in_features = LAYOUTS[layout]
    layer = make_layer(form, basis, in_features, 3, base=False)
    x, grad_y = make_inputs(layer, row_count)
    assert_matches_oracle(layer, x, grad_y)
    x.data[0, 0], x.data[1, 0] = 1e30, -1e30
    assert all(t.isfinite().all() for t in run_forward_backward(layer, x, grad_y).values())
    x.data[2, 1] = torch.nan
    assert layer(x).isnan().any(1).nonzero().tolist() == [[2]]


@pytest.mark.parametrize("basis", [kk.Fourier(4), kk.Chebyshev(4)], ids=str)
def test_frequencies_written_without_a_trace_take_effect(basis):
    layer = make_layer("edgewise", basis, 8, 3)
    x, grad_y = make_inputs(layer, 1030)
    layer(x)
    layer.basis.tensors()[0].data[-1] += 2
    assert_matches_oracle(layer, x, grad_y)


@forms
def test_a_mask_written_without_a_trace_takes_effect(form):
    layer = make_layer(form, "cubic")
    x, grad_y = make_inputs(layer, 9)
    layer(x)
    layer.mask.data[-1, -1] = False
    expected = assert_matches_oracle(layer, x, grad_y)
    layer.weight.data[-1, ..., -1] = torch.nan
    assert torch.equal(layer(x), expected["y"])


@forms
def test_several_blocks_in_float64(form):
    layer = make_layer(form, kk.RBF(3, shared=("width",)), 5, 40, torch.float64, base="gelu")
    with use_constraints(block_rows=4):
        assert_matches_oracle(layer, *make_inputs(layer, 9))


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(sizes=st.tuples(st.integers(0, 10**9), *[st.integers(1, 4096)] * 2, st.integers(1, 64)))
def test_a_block_is_bounded_whatever_the_row_count(sizes):
    _, in_features, out_features, term_count = sizes
    problem = Problem("edgewise", *sizes, "silu", torch.float32, torch.device("cpu"))
    row_values = in_features * term_count
    limit = max(2**22, out_features * row_values) + 32 * row_values
    assert 0 < chunked.get_block_rows(problem) * row_values <= limit
