"""Converts a stand-in with the attributes and the function of torch-conv-kan's spline layer."""

import copy

import pytest
import torch
from torch import nn

import kan_kernels as kk
import oracle
from support import DEVICE


class KANConvLayer(nn.Module):
    def __init__(self, dim_count, groups=1, degree=3, activation=nn.GELU, **options):
        super().__init__()
        conv_type, self.degree = getattr(nn, f"Conv{dim_count}d"), degree
        self.base_conv, self.spline_conv = (
            nn.ModuleList(conv_type(2 * count, 3, 3, bias=False, **options) for _ in range(groups))
            for count in (1, 4 + degree)
        )
        norm_type = getattr(nn, f"InstanceNorm{dim_count}d")
        self.layer_norm = nn.ModuleList(norm_type(3, affine=True) for _ in range(groups))
        self.prelus = nn.ModuleList(nn.PReLU(init=0.1 * index) for index in range(groups))
        self.base_activation, self.dropout = activation(), nn.Dropout(0.5)
        self.grid = torch.arange(-2.0 - degree, 3 + degree) / 2

    def forward(self, x):
        outputs = []
        for index, group in enumerate(x.chunk(len(self.prelus), 1)):
            knots, values = oracle.array(self.grid[:, None]), oracle.array(group).reshape(-1, 1)
            terms = torch.from_numpy(oracle.splines(knots, self.degree, values)).to(x)
            terms = terms.view(*group.shape, -1).movedim(-1, 2).flatten(1, 2)
            y = self.spline_conv[index](terms) + self.base_conv[index](self.base_activation(group))
            outputs.append(self.dropout(self.prelus[index](self.layer_norm[index](y))))
        return torch.cat(outputs, 1)


@pytest.mark.parametrize(
    ("dim_count", "options"),
    [
        (1, {"padding": "same", "dilation": 2, "degree": 2, "activation": nn.SiLU}),
        (2, {"padding": (1, 2), "stride": 2, "groups": 2}),
        (2, {}),
        (3, {"padding": 1, "activation": nn.Identity}),
    ],
)
def test_outputs_and_gradients_match_at_the_border_too(dim_count, options):
    original = KANConvLayer(dim_count, **options).to(DEVICE, torch.float64).eval()
    (converted,) = kk.convert(nn.Sequential(copy.deepcopy(original)))
    x = torch.randn(2, converted.conv.in_channels, *(5,) * dim_count, device=DEVICE).double()
    expected, actual = original(x), converted(x)
    torch.testing.assert_close(actual, expected)
    grad_y = torch.randn_like(expected)
    torch.autograd.backward([expected, actual], [grad_y, grad_y])
    torch.testing.assert_close(
        converted.conv.weight.grad.transpose(1, 2).flatten(1, 2),
        torch.cat([conv.weight.grad for conv in original.spline_conv]),
    )
    assert converted.dropout.p == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [({"activation": nn.ELU}, "got ELU"), ({"padding": 1, "padding_mode": "reflect"}, "differs")],
)
def test_other_functions_are_refused_by_name(options, message):
    model = nn.Sequential(KANConvLayer(2, **options))
    with pytest.raises(ValueError, match=rf"'0' \(KANConvLayer\).*{message}"):
        kk.convert(model)
    assert isinstance(model[0], KANConvLayer)
