from functools import partial

import pytest
import torch
from timm.layers import Mlp
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import kan_kernels as kk
from support import DEVICE, forms


class CustomMLP(nn.Module):
    """Registers its Linears in the reverse of their call order, and has no activation module."""

    def __init__(self, activation, is_residual=False):
        super().__init__()
        self.down, self.up = nn.Linear(24, 6), nn.Linear(6, 24)
        self.activation, self.is_residual = activation, is_residual

    def forward(self, x):
        return self.down(self.activation(self.up(x))) + self.is_residual * x


def make_mlp(*middle, outputs=4, bias=True):
    return nn.Sequential(nn.Linear(6, 24, bias), *middle, nn.Linear(24, outputs, bias))


MLPS = {
    "timm": lambda: Mlp(6, 24),
    "relu": lambda: make_mlp(nn.ReLU(inplace=True), bias=False),
    "silu": lambda: make_mlp(nn.SiLU()),
    "tanh": lambda: make_mlp(nn.Tanh()),
    "identity": make_mlp,
    "tanh_gelu": lambda: make_mlp(nn.GELU("tanh")),
    "quick_gelu": lambda: CustomMLP(lambda x: x * torch.sigmoid(1.702 * x)),
    "functional": lambda: CustomMLP(functional.gelu),
}


@forms
@pytest.mark.parametrize("build", MLPS.values(), ids=MLPS)
def test_from_mlp_keeps_the_function_and_learns(form, build):
    mlp = build().to(DEVICE)
    block = kk.KANFeedForward.from_mlp(mlp, form=form)
    x = torch.randn(300, 6, device=DEVICE) * torch.logspace(-1, 1.3, 300, device=DEVICE)[:, None]
    assert (block(x) - mlp(x)).norm() <= 1e-4 * mlp(x).norm()
    x = x.double()
    assert_close(block.double()(x), mlp.double()(x), atol=1e-4, rtol=0)
    block(x).square().sum().backward()
    assert block.kan.coefficients.grad.any()


def test_from_mlp_keeps_dtype_mode_dropout_and_frozen_parameters():
    mlp = Mlp(6, 24, drop=(0.1, 0.2)).double().eval()
    mlp.fc1.requires_grad_(False)
    block = kk.KANFeedForward.from_mlp(mlp, basis="rbf")
    x = torch.randn(9, 6, dtype=torch.float64)
    assert_close(block(x), mlp(x))
    assert (block.expand[1].p, block.drop.p, block.kan.basis.description) == (0.1, 0.2, kk.RBF())
    frozen = [name for name, parameter in block.named_parameters() if not parameter.requires_grad]
    assert frozen == ["expand.0.weight", "expand.0.bias"]
    pointers = {parameter.data_ptr() for parameter in mlp.parameters()}
    assert not pointers & {parameter.data_ptr() for parameter in block.parameters()}


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (partial(nn.Linear, 2, 2), {}, "got 1 nn.Linear"),
        (lambda: Mlp(6, 24, norm_layer=nn.LayerNorm), {}, "parameter norm.weight"),
        (lambda: make_mlp(nn.Softmax(-1)), {}, "is not one|differs"),
        (lambda: make_mlp(nn.ReLU()).append(nn.Tanh()), {}, "is not one"),
        (lambda: CustomMLP(torch.relu, is_residual=True), {}, "is not one"),
        (lambda: nn.Sequential(nn.Linear(2, 8), nn.GLU(), nn.Linear(4, 2)), {}, "is not one"),
        (lambda: make_mlp(nn.LeakyReLU()), {}, "differs by"),
        (lambda: make_mlp(nn.GELU("tanh")), {"basis": "sine"}, "differs by"),
        (lambda: make_mlp(nn.GELU()).to("meta"), {}, "meta"),
        (make_mlp, {"form": "rational"}, "form"),
    ],
)
def test_from_mlp_rejects_what_it_cannot_reproduce(build, options, message):
    with pytest.raises(ValueError, match=message):
        kk.KANFeedForward.from_mlp(build(), **options)


@forms
def test_base_reaches_the_layer(form):
    assert kk.KANFeedForward(4, 8, form=form, base="relu").kan.base_activation == "relu"


@pytest.mark.parametrize("hidden_features", [None, 48])
@pytest.mark.parametrize("in_features", [16, 6])
def test_rational_form_starts_as_a_gelu_mlp(in_features, hidden_features):
    block = kk.KANFeedForward(in_features, hidden_features, 5, form="rational", device=DEVICE)
    x = (2 * torch.rand(2, 9, in_features, device=DEVICE) - 1).requires_grad_()
    y = block(x)
    assert_close(y, block.fc2(functional.gelu(block.fc1(x))), atol=1e-2, rtol=0)
    y.square().sum().backward()
    assert all(parameter.grad.any() for parameter in block.parameters())
    rationals = [module for module in block.modules() if isinstance(module, kk.GroupRational)]
    assert len(rationals) == 1 + (hidden_features is not None)
