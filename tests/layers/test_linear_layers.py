"""Construction, initial values and the base activation."""

import pytest
import torch
from torch.testing import assert_close

import kan_kernels as kk
from kan_kernels.bases.activations import ACTIVATIONS
from support import FORMS, assert_matches_oracle, forms, make_inputs, make_layer, prune_half

DEFAULT_BASES = [kk.Sine(), kk.Fourier(), kk.RBF(), kk.BSpline(), kk.Chebyshev()]


@forms
@pytest.mark.parametrize("basis", DEFAULT_BASES, ids=str)
def test_default_layer_fits_a_sine(form, basis):
    layer, x = FORMS[form](1, 1, basis), torch.linspace(-1, 1, 100)[:, None]
    optimizer = torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(500):
        optimizer.zero_grad()
        loss = (layer(x) - torch.sin(3 * x)).square().mean()
        if loss < 2e-3:
            break
        loss.backward()
        optimizer.step()
    assert loss < 2e-3


@forms
@pytest.mark.parametrize("basis", DEFAULT_BASES, ids=str)
def test_initial_variance_depends_on_neither_terms_nor_inputs(form, basis):
    def measure_variance(terms, inputs):
        layer = FORMS[form](inputs, 16, basis.with_terms(terms), base=False, bias=False)
        return layer(torch.randn(64, inputs)).var().item()

    variances = [measure_variance(terms, 1024) for terms in (8, 128)]
    variances += [sum(measure_variance(terms, 8) for _ in range(4)) / 4 for terms in (8, 128)]
    assert max(variances) < 2 * min(variances)


@forms
def test_initial_scale_does_not_depend_on_the_base_activation(form):
    x = torch.randn(256, 256)
    powers = [FORMS[form](256, 256, base=base)(x).square().mean() for base in ACTIVATIONS]
    assert max(powers) < 1.2 * min(powers)


@forms
@pytest.mark.parametrize("base", ACTIVATIONS)
def test_base_activation_reaches_output_and_curves(form, base):
    layer = prune_half(make_layer(form, "cubic", base=base))
    x, grad_y = make_inputs(layer, 9)
    assert layer.base_activation == base
    y = assert_matches_oracle(layer, x, grad_y)["y"]
    curves = layer.edge_functions(x)
    assert_close(curves.sum(2) + layer.bias, y)
    assert_close(layer.edge_strengths(x), curves.square().mean(0).sqrt())


@forms
def test_base_argument(form):
    assert FORMS[form](2, 2).base_activation == "silu"
    layer = FORMS[form](2, 2, base=False)
    assert layer.base_activation is None and layer.base_weight is None
    for base in ("mish", "", torch.nn.GELU()):
        with pytest.raises(ValueError, match="expected base to be"):
            FORMS[form](2, 2, base=base)


@forms
def test_reset_parameters_initializes_every_tensor(form, nan_filled_memory):
    layer = FORMS[form](5, 3, "rbf", device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    assert_close(dict(layer.named_buffers()), dict(FORMS[form](5, 3, "rbf").named_buffers()))
    assert all(parameter.isfinite().all() for parameter in layer.parameters())


@forms
def test_explain_returns_the_plan_for_the_input(form):
    layer = make_layer(form, "cubic", base="gelu")
    problem = layer.explain(make_inputs(layer, 4, 6)[0]).problem
    assert (problem.form, problem.row_count, problem.activation) == (form, 24, "gelu")
