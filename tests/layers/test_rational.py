"""GroupRational against its formula in float64, and under PyTorch's modes."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional

import kan_kernels as kk
from support import DEVICE, needs_gpu, run_forward_backward

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}  # of rounding
INITS = {"silu": 1e-4, "gelu": 3e-3, "relu": 5e-2, "identity": 0}


def make_activation(num_features=12, groups=2, **options):
    layer = kk.GroupRational(num_features, groups, device=DEVICE, **options)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_(std=0.3)
    return layer


def evaluate_oracle(layer, x):
    a, b = (
        p.expand(layer.groups, -1).repeat_interleave(layer.num_features // layer.groups, 0)
        for p in (layer.weight_numerator, layer.weight_denominator)
    )
    powers = x[..., None] ** torch.arange(6, device=x.device)
    signs = torch.where(x < 0, -1, 1)[..., None] ** torch.arange(1, 5, device=x.device)
    magnitudes = signs * powers[..., 1:5]  # as in KAT, the derivative of |x| at 0 is 1
    return (a * powers).sum(-1) / (1 + (b.abs() * magnitudes).sum(-1))


def assert_matches_formula(layer, x, call=None):
    grad_y = torch.randn(*x.shape[::-1], device=DEVICE, dtype=x.dtype).permute(
        *reversed(range(x.dim()))
    )
    actual = run_forward_backward(layer, x, grad_y, call)
    exact, exact_x = copy.deepcopy(layer).double(), x.detach().double()
    exact_x.requires_grad_(x.requires_grad)
    expected = run_forward_backward(
        exact, exact_x, grad_y.double(), lambda x: evaluate_oracle(exact, x)
    )
    assert actual["y"].dtype == x.dtype
    for name, tensor in actual.items():
        tolerance = TOLERANCES[tensor.dtype] * expected[name].abs().max().item()
        torch.testing.assert_close(tensor.double(), expected[name], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "groups", "dtype", "shared_numerator"),
    [
        ((2, 45, 48), 2, torch.float32, True),
        ((50, 15), 3, torch.float32, False),
        ((4,), 4, torch.float32, True),
        ((400, 24), 1, torch.bfloat16, True),
        ((9, 64), 8, torch.float16, False),
    ],
)
def test_matches_formula(backend, nan_filled_memory, shape, groups, dtype, shared_numerator):
    layer = make_activation(shape[-1], groups, shared_numerator=shared_numerator)
    assert layer.backend == backend
    x = torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True)
    assert_matches_formula(layer, x)


def test_blocks_of_the_pytorch_path_equal_its_differentiable_formula():
    layer = make_activation(512, 4, dtype=torch.float64)
    x = torch.randn(300, 512, device=DEVICE, dtype=torch.float64).round(decimals=1)
    x[0, :2], layer.weight_denominator.data[0, 0] = x.new_tensor([1e60, -1e60]), 0
    actual = run_forward_backward(layer, x.requires_grad_(), grad_y := 1 / (1 + x.detach().abs()))
    expected = run_forward_backward(layer, x, grad_y, torch.func.vmap(layer))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("frozen", ["x", "weight_numerator", "weight"])
def test_frozen_tensors_and_strided_input(backend, frozen):
    layer = make_activation()
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    assert_matches_formula(layer, torch.randn(12, 5, device=DEVICE).T.requires_grad_(frozen != "x"))


@pytest.mark.parametrize("init", INITS)
def test_initial_coefficients_fit_their_function(init):
    x = torch.linspace(-3, 3, 800).view(-1, 8)
    expected = x if init == "identity" else getattr(functional, init)(x)
    assert (kk.GroupRational(8, init=init)(x) - expected).abs().max() <= INITS[init]


def test_kat_checkpoint_loads_and_signs_of_the_denominator_do_not_cancel(backend):
    layer = kk.GroupRational(4, 2, device=DEVICE)
    layer.load_state_dict(
        {
            "weight_numerator": torch.tensor([[1.0, 0, 0, 0, 0, 1]]),
            "weight_denominator": torch.tensor([[1.0, -1, 0, 0], [0, 0, 1, 0]]),
        }
    )
    y = layer(torch.tensor([1.0, -2, 1, -2], device=DEVICE))
    assert y.tolist() == pytest.approx([2 / 3, -31 / 7, 1, -31 / 9])


def test_zero_coefficients_of_the_denominator_have_gradients(backend):
    layer = kk.GroupRational(1, 1, "identity", device=DEVICE)
    layer(torch.tensor([-2.0], device=DEVICE)).backward()
    assert layer.weight_denominator.grad.tolist() == [[4, 8, 16, 32]]


def test_every_finite_float16_gives_a_finite_output(backend):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16)
    x = x[x.isfinite()].view(-1, 16)[:: 1 if DEVICE == "cuda" else 7].requires_grad_()
    layer = kk.GroupRational(16, 2, device=DEVICE)
    layer.weight_denominator.data[1] = 0  # a quintic polynomial
    results = run_forward_backward(layer, x, torch.full_like(x, 0.01))
    assert all(tensor.isfinite().all() for tensor in results.values())
    expected = evaluate_oracle(layer, x.double()).clamp(-65504, 65504)
    torch.testing.assert_close(results["y"].double(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("init", ["silu", "identity"])
def test_huge_inputs_follow_the_asymptote_and_nan_stays_in_its_element(backend, init):
    layer = kk.GroupRational(4, 1, init, device=DEVICE).requires_grad_(False)
    x = torch.tensor([1e30, -1e30, 1e8, torch.nan], device=DEVICE, requires_grad=True)
    actual = run_forward_backward(layer, x, torch.ones_like(x))
    expected = evaluate_oracle(layer, x.double()).float()
    options = {"rtol": 1e-4, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(actual["y"], expected, **options)
    torch.testing.assert_close(actual["x"][:3], (expected / x)[:3], **options)


def test_empty_batch_and_nested_input(backend):
    layer, x = make_activation(), torch.randn(5, 12, device=DEVICE)
    layer(x[:0]).sum().backward()
    assert not layer.weight_numerator.grad.any()
    nested = torch.nested.as_nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    torch.testing.assert_close(layer(nested).values(), layer(x))


def test_autocast_keeps_the_dtype_of_the_input_and_only_it_is_saved(backend):
    layer, saved = make_activation(), []
    x = torch.randn(5, 12, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_matches_formula(layer, x)
        with hooks:
            layer(x)
    assert [t.shape for t in saved] == [(5, 12), (1, 6), (2, 4)]
    layer(x).mul_(2).sum().backward()  # the output is not a view


def test_compiles_with_dynamic_shapes(backend):
    layer = make_activation()
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    for row_count in (3, 5):
        x = torch.randn(row_count, 12, device=DEVICE, requires_grad=True)
        assert_matches_formula(layer, x, compiled)


def test_higher_derivatives_and_transforms(backend):
    layer, x = make_activation(), torch.randn(12, device=DEVICE, requires_grad=True)
    expected = torch.func.hessian(lambda x: evaluate_oracle(layer, x).sum())(x.double()).float()
    torch.testing.assert_close(torch.func.hessian(lambda x: layer(x).sum())(x), expected)
    hessian = torch.autograd.functional.hessian(lambda x: layer(x).sum(), x, vectorize=True)
    torch.testing.assert_close(hessian, expected)


def test_export_fx_and_pickle():
    layer, x = make_activation(), torch.randn(3, 12, device=DEVICE)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert "kan_kernels" not in program.graph_module.code
    for module in (
        program.module(),
        torch.fx.symbolic_trace(layer),
        pickle.loads(pickle.dumps(layer)),
    ):
        torch.testing.assert_close(module(x[:2]), layer(x[:2]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kk.GroupRational(12), "num_features=12, got 8"),
        (lambda: kk.GroupRational(8, 0), "groups.*got 0"),
        (lambda: kk.GroupRational(8.0), "num_features.*got 8.0"),
        (lambda: kk.GroupRational(8, init="swish"), "got 'swish'"),
        (lambda: kk.GroupRational(8, dtype=torch.int32), "got torch.int32"),
        (lambda: kk.GroupRational(8)(torch.ones(2, 16)), r"8\), got \(2, 16\)"),
        (lambda: kk.GroupRational(8)(torch.ones(8).long()), "got torch.int64"),
        (lambda: kk.GroupRational(8)([1.0]), "got list"),
        (lambda: kk.functional.group_rational(*map(torch.ones, (8, (3, 6), (2, 4)))), "numerator"),
        (lambda: kk.functional.group_rational(*map(torch.ones, (7, (1, 6), (2, 4)))), "got 7"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@needs_gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_large_input_is_accurate_and_repeats(kernels, dtype):
    layer = make_activation(768, 8)
    x = torch.randn(6001, 768, device=DEVICE, dtype=dtype, requires_grad=True)
    assert_matches_formula(layer, x)
    first, *repeats = [run_forward_backward(layer, x, x.detach()) for _ in range(5)]
    for results in repeats:
        torch.testing.assert_close(results, first, rtol=0, atol=0)
