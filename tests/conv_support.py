"""Convolutions for the tests, and their oracle: the linear layer's, on unfolded patches."""

import copy
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

import kan_kernels as kk
import oracle
from support import BASES, DEVICE, run_forward_backward


def make_conv(in_channels, out_channels, kernel_size, basis="nonuniform_cubic", **options):
    """Each input channel has its own basis tensors, and a third of the edges is pruned."""
    layer_type = getattr(kk, f"KANConv{len(kernel_size)}d")
    options = {"device": DEVICE, "basis": BASES.get(basis, basis), **options}
    layer = layer_type(in_channels, out_channels, kernel_size, **options)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        if basis == "nonuniform_cubic":
            layer.basis.knots += 0.7 * torch.rand_like(layer.basis.knots)
        layer.mask = torch.rand(layer.mask.shape, device=layer.mask.device) > 1 / 3
    return layer


def make_input(layer, batch_size, *sizes):
    x = layer.weight.new_empty(batch_size, layer.in_channels, *sizes).normal_()
    return x.requires_grad_()


def make_torch_conv(layer, **changes):
    names = "in_channels out_channels kernel_size stride padding dilation groups padding_mode"
    options = {name: getattr(layer, name) for name in names.split()} | changes
    return getattr(nn, f"Conv{layer.dim_count}d")(**options)


def unfold_patches(layer, x):
    """(batch, *output sizes, in · taps), from a PyTorch convolution with one-hot kernels."""
    count, tap_count = layer.in_channels, np.prod(layer.kernel_size)
    conv = make_torch_conv(layer, out_channels=count * tap_count, groups=count, bias=False)
    conv.weight.data = torch.eye(tap_count).repeat(count, 1).view(conv.weight.shape).double()
    return conv(x).movedim(1, -1)


def build_linear_state(layer):
    """The float64 state of the equivalent KANLinear, as a function of the layer's tensors."""
    state = {name: t.double() for name, t in layer.state_dict(keep_vars=True).items()}
    is_own_group = torch.eye(layer.groups).repeat_interleave(layer.out_channels // layer.groups, 0)
    for name in state.keys() & {"weight", "base_weight", "mask"}:
        planes = state[name].reshape(layer.out_channels, -1, 1, layer.mask[0].numel())
        state[name] = (planes * is_own_group[:, None, :, None]).flatten(2)
        state[name] = state[name] if name == "weight" else state[name][:, 0]
    for name in layer.basis.names:
        tensor = state[f"basis.{name}"].expand(-1, layer.in_channels)
        state[f"basis.{name}"] = tensor.repeat_interleave(layer.mask[0, 0].numel(), 1)
    return state


def assert_matches_patches(layer, x, call=None, dtype=None):
    """Compares the output and all gradients, and returns them."""
    exact_layer, exact_x = copy.deepcopy(layer).cpu().double(), x.detach().cpu().double()
    patches = unfold_patches(layer, exact_x.requires_grad_())
    shape = (len(x), layer.out_channels, *patches.shape[1:-1])
    grad_y = torch.randn(shape, device=x.device, dtype=dtype or x.dtype)
    actual = run_forward_backward(layer, x, grad_y, call)
    state = build_linear_state(exact_layer)
    linear = SimpleNamespace(
        state_dict=lambda: state,
        in_features=patches.shape[-1],
        out_features=layer.out_channels,
        terms=layer.terms,
        base_activation=layer.base_activation,
    )
    results, sizes = oracle.results(linear, patches, grad_y.movedim(1, -1))
    leaves = {"x": exact_x, **dict(exact_layer.named_parameters())}
    for name, tensor in actual.items():
        expected = torch.from_numpy(results[name])
        if name == "y":
            expected = expected.view(*patches.shape[:-1], -1).movedim(-1, 1)
        else:
            image = patches if name == "x" else state[name]
            (expected,) = torch.autograd.grad(image, leaves[name], expected.view(image.shape))
        assert tensor.shape == expected.shape
        error = (tensor.cpu().double() - expected).norm() / max(expected.norm(), sizes[name], 1e-30)
        assert error <= oracle.TOLERANCE[dtype or x.dtype], f"{name} is off by {error:.1e}"
    return actual
