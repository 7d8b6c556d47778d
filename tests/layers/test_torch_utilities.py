"""The layers inside PyTorch's checkpointing, averaging, pruning and transformer modules."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils
from torch.testing import assert_close

import kan_kernels as kk
from support import DEVICE, bases, forms, make_inputs, make_layer, prune_half


@forms
@bases
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint(form, basis, tmp_path):
    source, layer = prune_half(make_layer(form, basis)), make_layer(form, basis)
    distributed_checkpoint.save(source.state_dict(), checkpoint_id=tmp_path)
    distributed_checkpoint.load(layer.state_dict(), checkpoint_id=tmp_path)
    x = make_inputs(layer, 9)[0]
    assert torch.equal(layer(x), source(x))


@forms
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.999)},
    ],
    ids=["swa", "ema", "foreach_ema"],
)
def test_averaged_model_follows_pruning(form, use_buffers, options):
    # On a GPU, PyTorch's default average rejects any integer buffer, BatchNorm's too.
    layer = make_layer(form, "nonuniform_cubic", device=DEVICE if options else "cpu")
    average = swa_utils.AveragedModel(layer, use_buffers=use_buffers, **options)
    for step in range(200):
        average.update_parameters(prune_half(layer) if step == 2 else layer)
    assert_close(average.module.state_dict(), layer.state_dict())
    x = make_inputs(layer, 9)[0]
    assert_close(average(x), layer(x))


@forms
def test_torch_prune_on_weights_and_basis(form):
    layer = make_layer(form, "sine")
    expected, x = copy.deepcopy(layer), make_inputs(layer, 9)[0]
    for module, reference, name in (
        (layer, expected, "weight"),
        (layer.basis, expected.basis, "frequency"),
    ):
        prune.l1_unstructured(module, name, 0.5)
        getattr(module, f"{name}_orig").data.mul_(2)  # as an optimizer step would
        getattr(reference, name).data.mul_(2 * getattr(module, f"{name}_mask"))
    assert_close(layer.edge_strengths(), expected.edge_strengths())
    for _ in range(2):
        layer(x).sum().backward()
    assert_close(layer(x), expected(x))
    grad = layer.basis.frequency_orig.grad
    assert grad.any() and not grad[layer.basis.frequency_mask == 0].any()


@forms
@pytest.mark.parametrize("name", ["linear1", "linear2"])
def test_transformer_encoder_layer_calls_the_layer_in_evaluation(form, name):
    block = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True, device=DEVICE)
    setattr(block, name, make_layer(form, "cubic", 8, 8))
    x = torch.randn(3, 5, 8, device=DEVICE)
    expected = block(x)
    with torch.no_grad():
        assert_close(copy.deepcopy(block).eval()(x), expected, atol=1e-4, rtol=0)


@forms
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_encoder_with_a_padding_mask(form):
    block = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True, device=DEVICE)
    block.linear2 = make_layer(form, "cubic", 8, 8)
    encoder, x = nn.TransformerEncoder(block, 2), torch.randn(2, 5, 8, device=DEVICE)
    padding = torch.arange(5, device=DEVICE) >= torch.tensor([[5], [3]], device=DEVICE)
    expected = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():  # the encoder now passes nested tensors to its layers
        actual = encoder.eval()(x, src_key_padding_mask=padding)
    assert_close(actual[~padding], expected[~padding], atol=1e-4, rtol=0)
    kk.update_grids(encoder, x, src_key_padding_mask=padding)
    assert not torch.equal(encoder.layers[0].linear2.basis.knots, block.linear2.basis.knots)
