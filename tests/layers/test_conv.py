"""The convolutions as modules: their arguments, tools, stored state and PyTorch's transforms."""

import copy
import io
import runpy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kan_kernels as kk
from conv_support import make_conv, make_input, make_torch_conv
from support import DATA, DEVICE, ROOT


def make_small_case(basis="nonuniform_cubic", dtype=torch.float64):
    layer = make_conv(4, 2, (2, 3), basis, padding=(0, 1), groups=2, dtype=dtype)
    return layer, make_input(layer, 2, 2, 2)


def build_stored_model():
    return nn.Sequential(kk.KANConv2d(2, 4, (2, 3), padding=1, groups=2), kk.GroupRational(4, 2))


@pytest.mark.parametrize("kernel_size", [(3,), (1, 1), (3, 2), (2, 2, 3)])
@pytest.mark.parametrize("converted", ["none", "input", "layer"])
def test_shapes_attributes_and_memory_format_follow_pytorch(kernel_size, converted):
    layer = make_conv(4, 6, kernel_size, "sine", base=False, device="cpu")
    conv, x = make_torch_conv(layer), make_input(layer, 2, *(4,) * len(kernel_size))
    memory_format = torch.channels_last_3d if len(kernel_size) == 3 else torch.channels_last
    if converted == "layer":
        nn.ModuleList([layer, conv]).to(memory_format=memory_format)
    elif converted == "input":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    assert layer.weight.shape == (6, 3, 4, *kernel_size)
    assert (layer.stride, layer.padding) == (conv.stride, conv.padding)
    actual, expected = layer(x), conv(x)
    assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_channels": 0}, "in_channels.*got 0"),
        ({"groups": 4}, "out_channels=6, got 4"),
        ({"groups": 0}, "groups.*got 0"),
        ({"kernel_size": (3, 3, 3)}, r"kernel_size.*got \(3, 3, 3\)"),
        ({"kernel_size": 2.5}, "kernel_size.*got 2.5"),
        ({"stride": 0}, "stride.*got 0"),
        ({"dilation": (1, -1)}, "dilation.*got -1"),
        ({"padding": -1}, "padding.*got -1"),
        ({"padding": "full"}, "padding.*got 'full'"),
        ({"padding": "same", "stride": 2}, r"got \(2, 2\)"),
        ({"padding_mode": "edge"}, "padding_mode.*got 'edge'"),
        ({"base": "elu"}, "base.*got 'elu'"),
        ({"kernel_size": 2**20}, "at most 2,000,000,000 weights"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        kk.KANConv2d(**{"in_channels": 4, "out_channels": 6, "kernel_size": 3} | options)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 3, 9, 9), r"4 channels.*got \(2, 3, 9, 9\)"),
        ((4, 9), r"got \(4, 9\)"),
        ((2, 4, 0, 9), "at least 1"),
        ((2, 4, 2, 9), r"dilated kernel \[5, 5\], got sizes \(4, 11\)"),
        ((2, 4, 9, 1), "reflect padding.*size 1"),
    ],
)
def test_bad_input_shapes_raise_the_errors_of_both_libraries(shape, message):
    layer = kk.KANConv2d(4, 6, 5, padding=1, padding_mode="reflect")
    with pytest.raises(ValueError, match=message) as error:
        layer(torch.ones(shape))
    assert error.errisinstance(RuntimeError)


def test_functional_equals_the_layer_and_checks_shapes():
    layer, x = make_small_case()
    arguments = (x, layer.weight, layer.basis.description, layer.basis.tensors())
    options = {name: getattr(layer, name) for name in ("base_weight", "bias", "mask", "padding")}
    assert_close(kk.functional.kan_conv2d(*arguments, groups=2, **options), layer(x))
    with pytest.raises(ValueError, match=r"bias of shape \(2,\), got \(3,\)"):
        kk.functional.kan_conv2d(*arguments, groups=2, bias=x.new_ones(3))
    with pytest.raises(ValueError, match="1 kernel sizes"):
        kk.functional.kan_conv1d(*arguments)
    with pytest.raises(ValueError, match=r"dtype torch\.float64, got torch\.float32"):
        layer(x.float())


def test_edge_functions_sum_to_the_output():
    layer, _ = make_small_case()
    values = torch.randn(1, 4, device=DEVICE).double()
    y = layer(values[..., None, None].expand(-1, -1, 2, 3))[..., 0, 1]
    assert_close(layer.edge_functions(values).sum((2, 3, 4)) + layer.bias, y)


def test_grid_tools_keep_the_function_and_the_state_loads():
    layer, x = make_small_case()
    fresh, x = copy.deepcopy(layer), x[:1, :, :, :1] + 5
    layer.refine(4)
    assert_close(layer(x - 5), fresh(x - 5))
    kk.update_grids(nn.Sequential(layer), x)
    assert_close(layer(x), fresh(x), atol=1e-3, rtol=0)  # the padding is in the sample
    assert not layer.share_outside_grid(x).any()
    fresh.load_state_dict(layer.state_dict())
    assert_close(fresh(x), layer(x), atol=0, rtol=0)


def test_pruned_edges_contribute_nothing_and_plots_draw():
    layer, x = make_small_case()
    active_count = layer.mask.sum()
    assert layer.edge_strengths(x).shape == layer.mask.shape
    assert layer.prune_edges(float("inf"), x) == active_count
    assert_close(layer(x), layer.bias.view(2, 1, 1).expand(2, 2, 1, 2))
    assert len(kk.plot(layer, x, most=1).axes) == 3


def test_higher_derivatives_and_transforms():
    layer, x = make_small_case("sine")
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True, nondet_tol=1e-12)
    assert_close(torch.func.vmap(layer)(x), layer(x))
    assert_close(torch.func.jacfwd(layer)(x), torch.autograd.functional.jacobian(layer, x))


def test_export_fx_and_meta():
    layer, x = make_small_case("sine")
    dynamic = torch.export.Dim.AUTO
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: dynamic, 3: dynamic}])
    assert "kan_kernels" not in program.graph_module.code
    x = make_input(layer, 3, 2, 5)
    assert_close(program.module()(x), layer(x))
    assert_close(torch.fx.symbolic_trace(layer)(x), layer(x))
    assert copy.deepcopy(layer).to("meta")(x.to("meta")).shape == layer(x).shape


def test_format_2_loads_and_saves():
    saved = torch.load(DATA / "saved" / "v2_vision_layers.pt", "cpu", weights_only=False)
    model, buffer = build_stored_model(), io.BytesIO()
    model.load_state_dict(saved["state"])
    torch.save(saved["model"], buffer)
    for loaded in (model, torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)):
        assert_close(loaded(saved["x"]), saved["y"])


def test_mnist_example_learns_the_small_digits():
    example = runpy.run_path(str(ROOT / "examples" / "conv_mnist.py"))
    assert min(example["main"](["--epochs", "2"]).values()) > 0.8
