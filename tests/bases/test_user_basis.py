"""Bases that users define."""

import copy
import pickle
from dataclasses import dataclass, field, replace

import pytest
import torch
from torch.testing import assert_close

import kan_kernels as kk
from kan_kernels.backends.constraints import use_constraints
from support import DEVICE, FORMS, forms, make_inputs, run_forward_backward

triton = pytest.importorskip("triton")
tl = triton.language


@dataclass(frozen=True)
class Lorentz(kk.Basis):
    """Its learned `width` has one row for all terms."""

    terms: int = 3
    learned = ("center", "width")

    def initial_parameters(self, in_features):
        return {
            "center": torch.randn(self.terms, in_features),
            "width": 1 + torch.rand(1, in_features),
        }

    def with_terms(self, terms):
        return replace(self, terms=terms)

    def formula(self, x, center, width):
        return 1 / (width + (x - center) ** 2)


@triton.jit
def evaluate_lorentz(x, c):
    return 1 / (c[1] + (x - c[0]) * (x - c[0]))


@triton.jit
def differentiate_lorentz(x, c):
    square = evaluate_lorentz(x, c) * evaluate_lorentz(x, c)
    center_derivative = 2 * (x - c[0]) * square
    return -center_derivative, center_derivative, -square


class FusedLorentz(Lorentz):
    def kernel_terms(self):
        return kk.KernelTerms(evaluate_lorentz, differentiate_lorentz)


class SummedCenters(Lorentz):
    """Autograd returns one tensor as the gradient of both parameters."""

    def initial_parameters(self, in_features):
        return {name: torch.randn(self.terms, in_features) for name in self.learned}

    def formula(self, x, center, width):
        return torch.cos(x + (center + width))


class Powers(kk.Basis):
    """Not a dataclass, so all instances compare equal."""

    terms = 2

    def __init__(self, power):
        self.power = power

    def formula(self, x):
        return torch.stack([x, x**self.power])


@dataclass(frozen=True)
class Scaled(kk.Basis):
    scale: float = field(compare=False)
    terms = 1

    def formula(self, x):
        return (self.scale * x)[None]


@dataclass(frozen=True)
class Steps(kk.Basis):
    """It has a tensor field, and its formula records no graph."""

    edges: torch.Tensor
    terms: int = 3

    def formula(self, x):
        return (x > self.edges.to(x.device).view(-1, 1, 1)).to(x.dtype)


class Floor(kk.Basis):
    """Its formula records a graph, whose derivative does not depend on x."""

    terms = 1

    def formula(self, x):
        return x.floor()[None]


class Cosine(kk.Sine):
    def formula(self, x, frequency, phase):
        return torch.cos(frequency * x + phase)


class SquaredSpline(kk.BSpline):
    def formula(self, x, knots):
        return super().formula(x, knots) ** 2


BASES = {
    "one row": Lorentz(),
    "shared": Lorentz(shared=("center", "width")),
    "aliased gradients": SummedCenters(),
    "no parameters": Powers(2),
    "tensor field": Steps(torch.arange(3.0)),
    "sine subclass": Cosine(3),
    "spline subclass": SquaredSpline(2),
}


def assert_matches_edge_functions(layer, call=None):
    x, grad_y = make_inputs(layer, 9)
    actual = run_forward_backward(layer, x, grad_y, call)
    expected = run_forward_backward(
        layer, x, grad_y, lambda x: layer.edge_functions(x).sum(2) + layer.bias
    )
    for name in expected:
        assert (actual[name] - expected[name]).norm() <= 1e-5 * expected[name].norm(), name


@forms
@pytest.mark.parametrize("name", BASES)
def test_a_formula_alone_is_a_layer(form, name):
    layer = FORMS[form](5, 3, BASES[name], device=DEVICE)
    with use_constraints(block_rows=4):
        for candidate in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert_matches_edge_functions(candidate)
    with kk.use_backend("triton"), pytest.raises(RuntimeError, match="Triton backend cannot run"):
        layer(make_inputs(layer, 1)[0])


@pytest.mark.parametrize("name", ["one row", "no parameters", "tensor field", "sine subclass"])
def test_a_formula_compiles_without_a_graph_break(name):
    layer = kk.KANLinear(5, 3, BASES[name], device=DEVICE)
    torch.compiler.reset()
    assert_matches_edge_functions(layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize(
    ("form", "path", "shared"),
    [
        ("edgewise", "direct", ()),
        ("edgewise", "fused", ()),
        ("edgewise", "expanded", ("center",)),
        ("dimwise", "direct", ("center",)),
        ("dimwise", "expanded", ()),
    ],
)
def test_triton_functions_run_in_the_kernels(form, path, shared, kernels):
    with use_constraints(path=path):
        assert_matches_edge_functions(FORMS[form](5, 3, FusedLorentz(shared=shared), device=DEVICE))


@forms
def test_dropping_terms_keeps_a_parameter_with_one_row(form):
    layer, restored = (FORMS[form](5, 3, Lorentz(), device=DEVICE) for _ in range(2))
    layer.coefficients.data[..., 1, :] = 0
    x = make_inputs(layer, 9)[0]
    expected = layer(x)
    assert layer.drop_terms(1e-9) == 1
    restored.load_state_dict(layer.state_dict())
    assert restored.basis.center.shape == (2, 5) and restored.basis.width.shape == (1, 5)
    assert_close(restored(x), expected)


@forms
@pytest.mark.parametrize("basis", [BASES["tensor field"], Floor()], ids=["steps", "floor"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_zero_derivative_is_zero_at_every_order(form, basis, is_frozen):
    layer = FORMS[form](2, 3, basis, base=False, device=DEVICE).requires_grad_(not is_frozen)
    x = make_inputs(layer, 4)[0]
    assert not torch.autograd.grad(layer(x).sum(), x)[0].any()
    derivative = layer(x)
    for _ in range(3):
        (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
        assert not derivative.any()
    assert not torch.func.hessian(layer)(x[0]).any()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("basis_type", "outputs"), [(Powers, (6, 10)), (Scaled, (4, 6))])
def test_bases_that_compare_equal_keep_their_own_attributes(basis_type, outputs, is_compiled):
    torch.compiler.reset()
    assert basis_type(2) == basis_type(3)
    layers = [kk.KANLinear(1, 1, basis_type(value), base=False, bias=False) for value in (2, 3)]
    for layer, expected in zip(layers, outputs, strict=True):
        layer.to(DEVICE).weight.data.fill_(1)
        call = torch.compile(layer, fullgraph=True, backend="eager") if is_compiled else layer
        assert call(torch.tensor([2.0], device=DEVICE)).item() == expected


def test_changing_an_attribute_affects_only_its_own_layer():
    first, second = (kk.KANLinear(1, 1, Powers(2), base=False, bias=False) for _ in range(2))
    second.load_state_dict(first.state_dict())
    x = torch.tensor([2.0])
    expected = second(x)
    first.basis.description.power = 3
    assert first(x) != expected and second(x) == expected


@pytest.mark.parametrize(
    ("basis", "name", "path"),
    [
        (kk.BSpline(2), "knots", None),
        (kk.BSpline(2), "knots", "lookup"),
        (kk.Fourier(2), "frequency", None),
        (kk.RBF(2), "grid", None),
        (kk.Jacobi(2), "alpha", None),
    ],
    ids=str,
)
def test_a_subclass_can_learn_a_fixed_parameter(basis, name, path):
    tensors = basis.initial_parameters(3)
    subclass = type("Subclass", (type(basis),), {"learned": (*basis.learned, name)})
    x, weight = torch.randn(9, 3, device=DEVICE), torch.randn(2, basis.terms, 3, device=DEVICE)
    tensors = {key: t.to(x).contiguous().requires_grad_(key == name) for key, t in tensors.items()}
    results = []
    for constraint in (path, "reference"):
        with use_constraints(path=constraint):
            y = kk.functional.kan_linear(x, weight, subclass(2), list(tensors.values()))
        results += torch.autograd.grad(y.square().sum(), tensors[name])
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_formula_of_the_wrong_shape_is_refused():
    class Transposed(Powers):
        def formula(self, x):
            return super().formula(x).movedim(0, -1)

    with pytest.raises(ValueError, match=r"\(terms, in, rows\)"):
        kk.KANLinear(3, 3, Transposed(2))
