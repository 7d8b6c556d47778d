"""The formula that torch.compile traces on a CPU."""

import math

import pytest
import torch

import kan_kernels as kk
from kan_kernels.backends import traced
from kan_kernels.bases.harmonics import trace_cosine
from kan_kernels.utils.operands import Operands
from support import (
    BASES,
    assert_matches_oracle,
    forms,
    make_inputs,
    make_layer,
    run_forward_backward,
)

MORE_BASES = [
    kk.BSpline(2, 5),
    kk.Sine(3, shared=("phase",)),
    kk.Legendre(3),
    kk.Jacobi(3),
    kk.Bernstein(3),
    kk.MexicanHat(3),
]


def call_traced(layer, x):
    fields = (layer.weight, layer.amplitude, layer.base_weight, layer.bias, layer.mask)
    operands, basis = Operands(x, *fields, layer.basis.tensors()), layer.basis.description
    return traced.evaluate_layer(layer.form, basis, layer.base_activation, operands, x.dtype)


@forms
@pytest.mark.parametrize("basis", [*BASES, *MORE_BASES], ids=str)
def test_the_formula_matches_the_oracle_and_confines_nan(form, basis):
    for dtype, base in ((torch.float64, "tanh"), (torch.float32, False)):
        layer = make_layer(form, basis, dtype=dtype, device="cpu", base=base)
        layer.mask[0, 0] = False
        x, grad_y = make_inputs(layer, 9)
        assert_matches_oracle(layer, x, grad_y, lambda x, layer=layer: call_traced(layer, x))
    x.data[0, 0], x.data[1, 0] = 1e30, -1e30
    results = run_forward_backward(layer, x, grad_y, lambda x: call_traced(layer, x))
    assert all(tensor.isfinite().all() for tensor in results.values())
    x.data[2, 1] = torch.nan
    assert call_traced(layer, x).isnan().any(1).nonzero().tolist() == [[2]]


def test_the_polynomial_cosine_has_float32_accuracy():
    turns = torch.linspace(-3, 3, 100_001, requires_grad=True)
    cosine, angle = trace_cosine(turns), 2 * math.pi * turns.double()
    (derivative,) = torch.autograd.grad(cosine.sum(), turns)
    assert (cosine - angle.cos()).abs().max() < 4e-7
    assert (derivative / (2 * math.pi) + angle.sin()).abs().max() < 4e-7


@pytest.mark.parametrize(
    ("form", "basis"), [("edgewise", "nonuniform_quadratic"), ("dimwise", "sine")]
)
def test_a_compiled_backward_keeps_only_the_operands(form, basis):
    backend = "aot_eager_decomp_partition"  # with the partitioner of Inductor
    layer = make_layer(form, basis, device="cpu")
    x, grad_y = make_inputs(layer, 200)
    torch.compiler.reset()
    compiled, sizes = torch.compile(layer, fullgraph=True, backend=backend), []
    assert_matches_oracle(layer, x, grad_y, compiled)

    def record_size(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        compiled(x)
    assert x.numel() <= sum(sizes) <= x.numel() + sum(map(torch.numel, layer.state_dict().values()))


def test_a_second_derivative_raises_even_if_the_compiler_backend_allows_it():
    layer = make_layer("edgewise", "sine", device="cpu")
    x = make_inputs(layer, 9)[0]
    torch.compiler.reset()
    y = torch.compile(layer, fullgraph=True, backend="eager")(x)
    (grad_x,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="does not require grad"):
        torch.autograd.grad(grad_x.sum(), x)


def test_inductor_matches_the_oracle():
    layer = make_layer("edgewise", "chebyshev", 9, 3, device="cpu")
    layer.mask[0, 0] = False
    torch.compiler.reset()
    assert_matches_oracle(layer, *make_inputs(layer, 7), torch.compile(layer, fullgraph=True))
