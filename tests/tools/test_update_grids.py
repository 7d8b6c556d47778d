import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kan_kernels as kk


def make_model():
    return nn.Sequential(
        kk.KANLinear(2, 4),
        nn.BatchNorm1d(4),
        kk.KANLinear(4, 4, "rbf"),
        kk.DimwiseKANLinear(4, 1, "bspline"),
    )


def test_one_call_updates_every_spline_layer():
    model, x = make_model(), 3 * torch.randn(100, 2)
    hidden = copy.deepcopy(model)[:3].eval()(x)
    kk.update_grids(model, x)
    assert model[1].training and model[1].num_batches_tracked == 0
    for layer, rows in ((model[0], x), (model[3], hidden)):
        assert_close(
            layer.basis.knots[[3, -4]], torch.stack(rows.aminmax(dim=0)), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize(
    "make_invalid",
    [
        lambda model: model[2].register_forward_hook(lambda *call: call[2] * torch.nan),
        lambda model: nn.utils.parametrizations.weight_norm(model[3], "amplitude"),
    ],
)
def test_an_error_in_one_layer_changes_no_layer(make_invalid):
    model = make_model()
    make_invalid(model)
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="layer '3'"):
        kk.update_grids(model, torch.randn(100, 2))
    assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_sample_is_its_rows(layout):
    layer, x = kk.KANLinear(2, 3), torch.randn(50, 2)
    expected = copy.deepcopy(layer)
    layer.update_grid(torch.nested.nested_tensor([x[:20], x[20:]], layout=layout))
    expected.update_grid(x)
    assert_close(layer.state_dict(), expected.state_dict())
