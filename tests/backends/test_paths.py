"""Every path against the float64 oracle, with every buffer starting as NaN."""

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import kan_kernels as kk
import oracle
from kan_kernels.backends.constraints import use_constraints
from kan_kernels.backends.cublas import matmul_parts
from kan_kernels.backends.plan import PATH_KERNELS, KernelConfig
from kan_kernels.bases.activations import ACTIVATIONS
from support import (
    BASES,
    DEVICE,
    FORMS,
    assert_matches_oracle,
    forms,
    make_inputs,
    make_layer,
    run_forward_backward,
    use_tf32,
)

pytestmark = pytest.mark.usefixtures("nan_filled_memory")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Uniform and non-uniform knots run the same code.
DISTINCT_BASES = [name for name in BASES if f"nonuniform_{name}" not in BASES]
# The form, the path, and the rows, inputs and outputs.
ROUTES = {
    "edgewise-narrow": ("edgewise", "direct", 21, 7, 5),
    "edgewise-direct": ("edgewise", "direct", 21, 19, 21),
    "edgewise-fused": ("edgewise", "fused", 37, 35, 19),
    "edgewise-hybrid": ("edgewise", "hybrid", 21, 19, 21),
    "edgewise-expanded": ("edgewise", "expanded", 21, 19, 21),
    "edgewise-chunked": ("edgewise", "chunked", 21, 7, 5),
    "dimwise-narrow": ("dimwise", "direct", 21, 3, 5),
    "dimwise-direct": ("dimwise", "direct", 21, 19, 21),
    "dimwise-expanded": ("dimwise", "expanded", 21, 21, 19),
    "dimwise-chunked": ("dimwise", "chunked", 21, 7, 5),
}


def assert_kernels_ran(path, launches):
    assert {f"{name}_kernel" for name in PATH_KERNELS.get(path, ())} <= set(launches)


@pytest.fixture(params=ROUTES)
def make_case(request, launches):
    """Forces a route in blocks of 16 rows, and fails the test if its forward kernel did not run."""
    form, path, row_count, in_features, out_features = ROUTES[request.param]

    def make(basis, **options):
        layer = make_layer(form, basis, in_features, out_features, **options)
        return layer, *make_inputs(layer, row_count)

    make.path = path
    with use_constraints(path=path, block_rows=16):
        yield make
    assert path == "chunked" or f"{PATH_KERNELS[path][0]}_kernel" in launches


@pytest.mark.parametrize("basis", DISTINCT_BASES)
def test_each_basis_matches_the_oracle(make_case, basis, launches):
    assert_matches_oracle(*make_case(basis))
    assert_kernels_ran(make_case.path, launches)


@pytest.mark.parametrize(
    ("basis", "dtype"), [("sine", torch.bfloat16), ("nonuniform_cubic", torch.float16)], ids=str
)
def test_half_precision_matches_the_oracle(make_case, basis, dtype):
    results = assert_matches_oracle(*make_case(basis, dtype=dtype))
    assert {tensor.dtype for tensor in results.values()} == {dtype}


@pytest.mark.parametrize("base", [*list(ACTIVATIONS)[1:], False])
def test_each_base_activation(make_case, base):
    assert_matches_oracle(*make_case(kk.Sine(1), base=base))


@pytest.mark.parametrize(
    ("form", "path", "shape", "dtype", "basis"),
    [
        ("edgewise", "direct", (1, 129, 3), torch.float32, "sine"),  # inputs split over programs
        ("edgewise", "direct", (600, 8, 8), torch.bfloat16, "rbf"),  # partial sums read back
        ("edgewise", "direct", (5, 40, 130), torch.bfloat16, "rbf"),  # several output tiles
        ("edgewise", "fused", (1, 129, 3), torch.float32, "sine"),
        ("edgewise", "fused", (800, 17, 3), torch.float32, kk.RBF(1)),
        ("edgewise", "fused", (40, 66, 80), torch.bfloat16, "cubic"),  # grad_y needs no packing
        ("edgewise", "expanded", (70, 130, 32), torch.bfloat16, "cubic"),
        ("edgewise", "expanded", (3, 600, 3), torch.float32, "sine"),  # the depth in chunks
        ("dimwise", "direct", (1, 129, 3), torch.float32, "sine"),
        ("dimwise", "direct", (600, 8, 8), torch.float32, kk.RBF(2)),
        ("dimwise", "direct", (70, 40, 130), torch.bfloat16, "cubic"),
        ("dimwise", "expanded", (300, 130, 16), torch.bfloat16, kk.Sine(1)),
    ],
    ids=str,
)
def test_shapes_of_many_tiles(form, path, shape, dtype, basis, launches):
    layer = make_layer(form, basis, *shape[1:], dtype)
    with use_constraints(path=path):
        assert_matches_oracle(layer, *make_inputs(layer, shape[0]))
    assert_kernels_ran(path, launches)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_fused_kernels_with_several_output_tiles_and_term_groups(dtype, launches):
    config = KernelConfig(64, 64, 64, 4, 2, unroll=2, out_tiles=2)
    configs = tuple((name, config) for name in PATH_KERNELS["fused"])
    layer = make_layer("edgewise", "nonuniform_cubic", 20, 100, dtype)
    with use_constraints(path="fused", configs=configs):
        assert_matches_oracle(layer, *make_inputs(layer, 20))
    assert_kernels_ran("fused", launches)


@pytest.mark.parametrize("path", PATH_KERNELS)
def test_the_worst_single_float32_product(path, kernels):
    """2⁻¹⁷ of each operand is beyond its two parts, and the low parts' product is 2⁻¹⁶ at most."""
    layer = make_layer("edgewise", kk.Sine(1), 1, 100, bias=False)
    layer.weight.data.zero_()
    x = make_inputs(layer, 200)[0]
    expected = torch.nn.functional.silu(x.double()) * layer.base_weight.double().T
    with use_constraints(path=path):
        errors = layer(x) / expected - 1
    assert errors.square().mean().sqrt() <= 5e-6 and errors.abs().max() <= 2**-15


@pytest.mark.parametrize("path", PATH_KERNELS)
def test_tf32_follows_the_setting_and_rounds_to_nearest(path, kernels):
    """Truncated operands would all be too small, so their mean error would be about -7e-4."""
    layer = make_layer("edgewise", kk.Sine(1), 1, 100, bias=False, base="identity")
    layer.weight.data.zero_()
    x = make_inputs(layer, 200)[0]
    expected = x.double() * layer.base_weight.double().T
    with use_constraints(path=path), use_tf32():
        errors = layer(x) / expected - 1
    assert 1e-4 < errors.square().mean().sqrt() < 4e-4 and errors.mean().abs() < 1e-4


def test_tf32_matches_the_oracle_and_backward_keeps_the_precision(make_case):
    layer, x, grad_y = make_case("nonuniform_cubic")
    with use_tf32():
        expected = assert_matches_oracle(layer, x, grad_y, dtype=torch.float16)  # as many digits
        y = layer(x)
    if make_case.path != "chunked":
        (grad_x,) = torch.autograd.grad(y, x, grad_y)
        assert (grad_x - expected["x"]).norm() <= 1e-6 * grad_x.norm()


@forms
@pytest.mark.parametrize("basis", ["sine", "fourier", "rbf", "bspline", "chebyshev"])
def test_default_bases(form, basis, backend):
    layer = FORMS[form](8, 8, basis, device=DEVICE)
    assert_matches_oracle(layer, *make_inputs(layer, 20))


@pytest.mark.parametrize("trained", ["x", "weight", "base_weight", "bias", "basis.phase"])
def test_each_gradient_alone(make_case, trained):
    layer, x, grad_y = make_case(kk.Sine(2))
    for name, tensor in {"x": x, **dict(layer.named_parameters())}.items():
        tensor.requires_grad_(name == trained)
    assert set(assert_matches_oracle(layer, x, grad_y)) == {"y", trained}


def test_gradients_that_are_not_required_are_skipped(kernels):
    layer = make_layer("edgewise", "cubic", 20, 20)
    x, grad_y = make_inputs(layer, 9)
    with use_constraints(path="fused"):
        run_forward_backward(layer, x.detach(), grad_y)
        assert "fused_input_gradient_kernel" not in kernels
        kernels.clear()
        run_forward_backward(layer.requires_grad_(False), x, grad_y)
    assert "fused_weight_gradient_kernel" not in kernels


def test_pruned_edges_and_shared_parameters(make_case):
    layer, x, grad_y = make_case(kk.Sine(3, shared=("frequency",)))
    layer.mask.data.copy_(torch.rand(layer.mask.shape) < 0.6)
    results = assert_matches_oracle(layer, x, grad_y)
    assert not results["weight"].movedim(-1, 1)[~layer.mask].any()


def test_widths_that_are_negative_or_under_the_floor(make_case):
    layer, x, grad_y = make_case("rbf")
    layer.basis.width.data[0].neg_()
    layer.basis.width.data[1, 0] = 0
    assert_matches_oracle(layer, x, grad_y)


@pytest.mark.parametrize("basis", ["sine", "rbf", "chebyshev", "cubic", "linear"])
def test_nan_stays_in_its_row_and_huge_values_stay_finite(make_case, basis):
    layer, x, grad_y = make_case(basis)
    x.data[0, 0], x.data[1, -1] = 1e30, -1e30
    results = run_forward_backward(layer, x[:3], grad_y[:3])
    assert all(tensor.isfinite().all() for tensor in results.values())
    layer.base_weight = None  # the basis itself has to propagate the NaN
    x.data[2, 1] = torch.nan
    y = layer(x[:5])
    assert y[2].isnan().all() and y[[0, 1, 3, 4]].isfinite().all()


def test_knots_written_without_a_trace_take_effect(make_case):
    layer, x, grad_y = make_case("cubic")
    layer(x[:1])
    layer.basis.knots.data.add_(0.7 * torch.rand_like(layer.basis.knots))
    assert_matches_oracle(layer, x[:3], grad_y[:3])


@pytest.mark.parametrize("path", ["direct", "lookup", "chunked"])
def test_a_grid_of_1000_keeps_float32_accuracy(path, launches):
    layer = make_layer("edgewise", kk.BSpline(1000), 1, 2, base=False)
    x, grad_y = make_inputs(layer, 9)
    with use_constraints(path=path), torch.no_grad():
        oracle.assert_matches(layer, x / 3, grad_y, {"y": layer(x / 3)})
    assert ("direct_forward_kernel" in launches) == (path == "direct")


@pytest.mark.parametrize(("size", "depth"), [(3, 7000), (1200, 2500)])
def test_split_matmuls_sum_every_chunk(size, depth):
    """A small result takes its chunks in a batch, and a large one in turn."""
    a, b = torch.randn(size, depth, device=DEVICE), torch.randn(depth, size, device=DEVICE)
    parts = [(t.bfloat16(), (t - t.bfloat16()).bfloat16()) for t in (a, b)]
    result, expected = torch.ones(size, size, device=DEVICE), a.double() @ b.double() + 1
    matmul_parts(result, *parts, accumulate=True)
    assert (result - expected).norm() <= oracle.TOLERANCE[torch.float32] * expected.norm()


LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.T.contiguous().T,
    "sliced": lambda t: t.repeat_interleave(2, 1)[:, 1::2],
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "expanded rows": lambda t: t[:1].expand_as(t),
    "expanded scalar": lambda t: t[:1, :1].expand_as(t),
}


@pytest.mark.parametrize("path", [*PATH_KERNELS, "chunked"])
@settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    form=st.sampled_from(list(FORMS)),
    basis=st.sampled_from(list(BASES)),
    term_count=st.integers(4, 5),
    row_count=st.integers(1, 20),
    in_features=st.sampled_from([1, 2, 3, 8, 9, 16, 17, 33]),
    out_features=st.sampled_from([1, 3, 16, 17, 33]),
    dtype=st.sampled_from(DTYPES),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
    options=st.fixed_dictionaries({"base": st.booleans(), "bias": st.booleans()}),
)
def test_any_shape_and_strides(
    path,
    form,
    basis,
    term_count,
    row_count,
    in_features,
    out_features,
    dtype,
    layouts,
    options,
    launches,
):
    # The kernels' float32 bound is on a tensor's norm, and these can have one or two elements.
    assume(path == "chunked" or dtype != torch.float32 or min(in_features, out_features) > 2)
    torch.manual_seed(row_count)
    form, basis = (
        "edgewise" if path in ("fused", "hybrid") else form,
        BASES[basis].with_terms(term_count),
    )
    layer = make_layer(form, basis, in_features, out_features, dtype, **options)
    inputs = zip(layouts, make_inputs(layer, row_count), strict=True)
    x, grad_y = (LAYOUTS[name](tensor.detach()) for name, tensor in inputs)
    copies = x.clone(), grad_y.clone()
    launches.clear()  # the fixture is shared by all examples
    with use_constraints(path=path):
        assert layer.explain(x).backward_path == path
        assert_matches_oracle(layer, x.requires_grad_(), grad_y)
    assert_kernels_ran(path, launches)
    assert torch.equal(x, copies[0]) and torch.equal(grad_y, copies[1])
