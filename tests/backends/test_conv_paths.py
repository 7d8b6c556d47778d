"""The convolution's paths against KANLinear's oracle on unfolded patches."""

import random

import pytest
import torch

import kan_kernels as kk
from conv_support import assert_matches_patches, make_conv, make_input, make_torch_conv
from kan_kernels.backends.constraints import use_constraints
from support import DEVICE, needs_gpu, run_forward_backward

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
# The channels, the kernel size, the options, and the batch size with the input's sizes.
CASES = {
    "1d": (3, 5, (4,), {"padding": "same", "dilation": 3, "basis": "sine"}, (2, 7)),
    "strided": (2, 3, (3, 2), {"stride": (2, 3), "padding": (1, 0), "base": False}, (2, 6, 7)),
    "grouped": (4, 6, (2, 2), {"groups": 2, "padding": 1, "basis": "rbf"}, (1, 3, 4)),
    "3d": (1, 2, (2, 1, 3), {"padding": 1, "padding_mode": "reflect", "bias": False}, (1, 2, 3, 4)),
    "pointwise": (3, 2, (1, 1), {"basis": "chebyshev"}, (2, 3, 2)),
}


@pytest.fixture(autouse=True)
def disable_cudnn_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def make_case(name, **changes):
    *arguments, options, shape = CASES[name]
    layer = make_conv(*arguments, **options | changes)
    return layer, make_input(layer, *shape)


@pytest.mark.parametrize("name", CASES)
def test_equals_linear_layer_on_patches(backend, name):
    layer, x = make_case(name)
    assert layer.backend == layer.explain(x).backend == backend
    assert assert_matches_patches(layer, x)["y"].is_contiguous()


@pytest.mark.parametrize("path", ["chunked", "reference"])
@pytest.mark.parametrize("seed", range(12))
def test_random_arguments(path, seed):
    generator, dim_count = random.Random(seed), seed % 3 + 1

    def draw(low, high):
        return tuple(generator.randint(low, high) for _ in range(dim_count))

    groups, mode = generator.randint(1, 2), ("zeros", "reflect", "replicate", "circular")[seed % 4]
    options = {"stride": draw(1, 3), "padding": draw(0, 3), "dilation": draw(1, 2)}
    options |= {"groups": groups, "padding_mode": mode, "dtype": torch.float64}
    basis = generator.choice(["nonuniform_cubic", "fourier", kk.RBF(3, shared=("width",))])
    layer = make_conv(generator.randint(1, 2) * groups, 2, draw(1, 3), basis, **options)
    with use_constraints(path=path, block_rows=generator.choice([None, 1, 7, 40])):
        assert_matches_patches(layer, make_input(layer, 2, *draw(5, 6)))


@pytest.mark.parametrize(("block_rows", "block_count"), [(26, 2), (6, 9)])
def test_blocks_of_samples_and_of_lines(backend, nan_filled_memory, block_rows, block_count):
    layer = make_conv(2, 3, (3,), "sine", stride=2, padding=4)
    x = make_input(layer, 3, 6)
    with use_constraints(block_rows=block_rows):
        plan = layer.explain(x)
        assert (len(plan.blocks), plan.has_split_samples) == (block_count, block_count > 3)
        assert_matches_patches(layer, x)


@pytest.mark.parametrize("shape", [(4096, 64, 56, 56), (1, 32, 256, 256, 256), (2, 16, 10**8)])
def test_scratch_is_bounded(shape):
    layer = make_conv(shape[1], 8, (3,) * (len(shape) - 2), "rbf", padding=1, device="cpu")
    plan = layer.explain(torch.empty(()).expand(shape))
    assert 0 < plan.scratch_bytes <= 232e6
    assert f"{len(plan.blocks)} blocks" in repr(plan)


@pytest.mark.parametrize("trained", ["x", "base_weight", "bias", "basis.phase"])
def test_frozen_tensors(backend, trained):
    layer, x = make_case("1d")
    for name, tensor in [("x", x), *layer.named_parameters()]:
        tensor.requires_grad_(name == trained)
    assert assert_matches_patches(layer, x).keys() == {"y", trained}


@pytest.mark.parametrize(
    ("dtype", "is_autocast"), [(torch.bfloat16, True), (torch.float16, False)], ids=str
)
def test_half_precision(backend, dtype, is_autocast):
    layer, x = make_case("strided", base=True, dtype=None if is_autocast else dtype)
    with torch.autocast(DEVICE, dtype, enabled=is_autocast):
        results = assert_matches_patches(layer, x, dtype=dtype)
    assert (results["y"].dtype, results["weight"].dtype) == (dtype, layer.weight.dtype)


@pytest.mark.parametrize("converted", ["input", "layer"])
def test_channels_last_follows_conv2d(backend, converted):
    layer = make_conv(2, 3, (2, 2), "sine", bias=converted == "layer")
    x = make_input(layer, 2, 3, 4)
    if converted == "input":
        x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    else:
        layer.to(memory_format=torch.channels_last)
    results = assert_matches_patches(layer, x)
    assert results["y"].is_contiguous(memory_format=torch.channels_last)
    assert results["x"].is_contiguous(memory_format=torch.channels_last)
    layer(x).relu_().sum().backward()


def test_unbatched_empty_and_strided_inputs(backend):
    layer = make_conv(2, 3, (2, 2), "sine", padding=1)
    x = make_input(layer, 2, 3, 6).detach()[..., ::2].mT.requires_grad_()
    y = assert_matches_patches(layer, x)["y"]
    torch.testing.assert_close(layer(x[1]), y[1])
    empty = layer(x[:0])
    assert empty.shape == make_torch_conv(layer)(x[:0].cpu()).shape
    empty.sum().backward()
    assert not layer.weight.grad.any()


def test_only_the_input_is_kept_for_backward(backend):
    (layer, x), saved = make_case("strided"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    expected = [x, *layer.parameters(), layer.mask, layer.basis.knots]
    assert sorted(t.data_ptr() for t in saved) == sorted(t.data_ptr() for t in expected)


def test_compiles_with_dynamic_shapes(backend):
    layer, x = make_case("strided", base=True)
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    assert_matches_patches(layer, x, compiled)
    assert_matches_patches(layer, make_input(layer, 3, 4, 5), compiled)


@needs_gpu
@pytest.mark.parametrize(
    ("channels", "groups", "dtype", "memory_format", "block_rows"),
    [
        (32, 1, torch.bfloat16, torch.channels_last, None),
        (16, 1, torch.bfloat16, torch.contiguous_format, 2000),
        (64, 1, torch.float32, torch.contiguous_format, None),
        (24, 4, torch.float16, torch.channels_last, 200),
    ],
    ids=str,
)
def test_gpu_results_repeat_and_replay(kernels, channels, groups, dtype, memory_format, block_rows):
    layer = make_conv(channels, channels, (3, 3), "rbf", padding=1, groups=groups, dtype=dtype)
    x = make_input(layer, 8, 16, 18).detach().contiguous(memory_format=memory_format)
    grad_y, graph = torch.randn_like(x.requires_grad_()), torch.cuda.CUDAGraph()

    def run():
        return {name: t.detach() for name, t in run_forward_backward(layer, x, grad_y).items()}

    flags = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with flags, use_constraints(block_rows=block_rows):
        assert_matches_patches(layer, x)
        expected = run()
        with torch.cuda.graph(graph):
            actual = run()
    for _ in range(5):
        graph.replay()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
