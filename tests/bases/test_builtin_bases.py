"""The polynomial and wavelet bases and the splines of degree 4 and 5, against SciPy."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

import kan_kernels as kk
import oracle
from kan_kernels.backends.constraints import use_constraints
from kan_kernels.backends.plan import PATH_KERNELS
from support import (
    DEVICE,
    FORMS,
    assert_matches_oracle,
    forms,
    make_inputs,
    make_layer,
    run_forward_backward,
)

BASES = {
    "legendre": kk.Legendre(3),
    "jacobi": kk.Jacobi(3, alpha=0.3, beta=1.5),
    "bernstein": kk.Bernstein(3),
    "wavelet": kk.MexicanHat(3),
}
SPLINES = {"quartic": kk.BSpline(1, 4), "quintic": kk.BSpline(2, 5)}
# The form, the path and the number of inputs.
ROUTES = [
    ("edgewise", "direct", 3),
    ("edgewise", "fused", 19),
    ("edgewise", "expanded", 5),
    ("edgewise", "chunked", 5),
    ("edgewise", "reference", 5),
    ("dimwise", "direct", 19),
    ("dimwise", "expanded", 5),
    ("dimwise", "chunked", 5),
]
each_basis = pytest.mark.parametrize("basis", BASES.values(), ids=BASES)


@pytest.mark.parametrize(("form", "path", "in_features"), ROUTES)
@pytest.mark.parametrize("name", BASES | SPLINES)
def test_each_path_matches_scipy(name, form, path, in_features, launches):
    layer = make_layer(form, (BASES | SPLINES)[name], in_features, 4)
    if name in SPLINES:
        layer.basis.knots.add_(0.7 * torch.rand_like(layer.basis.knots))
    with use_constraints(path=path):
        assert_matches_oracle(layer, *make_inputs(layer, 13))
    assert {f"{kernel}_kernel" for kernel in PATH_KERNELS.get(path, ())} <= set(launches)


@each_basis
@pytest.mark.parametrize("path", ["direct", "chunked", "reference"])
def test_huge_inputs_stay_finite_and_nan_stays_in_its_row(basis, path):
    layer = make_layer("edgewise", basis, base=False)
    x, grad_y = make_inputs(layer, 4)
    x.data[0, 0], x.data[1, -1] = 1e30, -1e30
    with use_constraints(path=path):
        assert all(t.isfinite().all() for t in run_forward_backward(layer, x, grad_y).values())
        x.data[2, 1] = torch.nan
        y = layer(x)
    assert y[2].isnan().all() and y[[0, 1, 3]].isfinite().all()


@each_basis
def test_bfloat16_matches_scipy(basis, backend):
    layer = make_layer("dimwise", basis, dtype=torch.bfloat16)
    assert_matches_oracle(layer, *make_inputs(layer, 13))


@each_basis
@pytest.mark.parametrize("term_count", [1, 2, 24])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_few_and_many_terms_match_scipy(basis, term_count, dtype):
    layer = make_layer("edgewise", basis.with_terms(term_count), dtype=dtype)
    assert layer.terms == term_count
    for path in ("chunked", "reference"):
        with use_constraints(path=path):
            assert_matches_oracle(layer, *make_inputs(layer, 70))


@pytest.mark.parametrize("exponents", [(-0.5, -0.5), (0, 0), (-0.75, 0.75), (16, -0.9)], ids=str)
def test_jacobi_exponents_at_which_the_recurrence_is_singular(exponents, backend):
    layer = make_layer("edgewise", kk.Jacobi(4, *exponents))
    assert_matches_oracle(layer, *make_inputs(layer, 9))


def test_bernstein_terms_sum_to_one():
    layer = kk.KANLinear(1, 1, kk.Bernstein(200), base=False, bias=False, dtype=torch.float64)
    layer.weight.data.fill_(1)
    x = torch.linspace(-50, 50, 101, dtype=torch.float64)[:, None]
    assert_close(layer(x), torch.ones_like(x), atol=1e-12, rtol=0)


@each_basis
def test_second_derivatives_and_transforms(basis):
    layer = make_layer("edgewise", basis, 2, 2, torch.float64)
    x = make_inputs(layer, 2)[0]
    assert torch.autograd.gradgradcheck(layer, x)
    assert_close(torch.func.jacfwd(layer)(x), torch.autograd.functional.jacobian(layer, x))


@forms
@each_basis
def test_dropped_terms_keep_the_function_and_load_into_a_new_layer(form, basis):
    basis = basis.with_terms(6)
    layer = make_layer(form, basis)
    layer.coefficients.data[..., [1, 4, 5], :] = 0
    x = make_inputs(layer, 9)[0]
    expected = layer(x)
    # A recurrence needs the orders below the highest one.
    assert layer.drop_terms(1e-9) == (2 if isinstance(basis, kk.Legendre | kk.Jacobi) else 3)
    restored = FORMS[form](5, 3, basis, device=DEVICE)
    restored.load_state_dict(layer.state_dict())
    for candidate in (layer, restored, copy.deepcopy(layer)):
        assert_close(candidate(x), expected, atol=1e-5, rtol=0)


def test_the_stored_jacobi_exponents_define_the_function():
    source, layer = make_layer("edgewise", BASES["jacobi"]), make_layer("edgewise", kk.Jacobi(3))
    layer.load_state_dict(source.state_dict())
    x = make_inputs(layer, 9)[0]
    assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize("name", BASES)
def test_each_name_gives_a_layer_whose_output_variance_ignores_its_size(name):
    basis = kk.KANLinear(1, 1, name).basis.description
    assert type(basis) is type(BASES[name]) and basis.terms == 8
    layers = [kk.KANLinear(64, 64, basis.with_terms(count), base=False) for count in (8, 128)]
    few, many = (layer(torch.randn(64, 64)).var() for layer in layers)
    assert 0.5 < few / many < 2


@pytest.mark.parametrize(
    ("basis_type", "options"),
    [
        (kk.Legendre, {"degree": -1}),
        (kk.Legendre, {"degree": 256}),
        (kk.Bernstein, {"degree": 2.5}),
        (kk.Jacobi, {"alpha": -1}),
        (kk.Jacobi, {"beta": math.nan}),
        (kk.Jacobi, {"alpha": "1"}),
        (kk.MexicanHat, {"terms": 0}),
        (kk.MexicanHat, {"grid_range": (1, 1)}),
        (kk.BSpline, {"degree": 6}),
    ],
)
def test_invalid_arguments_are_named(basis_type, options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=name) as error:
        basis_type(**options)
    assert repr(value) in str(error.value)


def test_the_oracle_rejects_a_wrong_result():
    layer = make_layer("edgewise", BASES["legendre"])
    x, grad_y = make_inputs(layer, 9)
    with pytest.raises(AssertionError, match="relative error"):
        oracle.assert_matches(layer, x, grad_y, {"y": layer(x) * (1 + 1e-4)})
