"""The layers inside transformers, PEFT and accelerate."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import kan_kernels as kk
from support import BASES, DEVICE, FORMS, bases, forms, make_inputs, make_layer, prune_half

accelerate, peft, transformers = map(pytest.importorskip, ("accelerate", "peft", "transformers"))


class HeadConfig(transformers.PretrainedConfig):
    model_type = "kan_head"

    def __init__(self, form=None, basis=None, **kwargs):
        super().__init__(**kwargs)
        self.form, self.basis = form, basis


class HeadModel(transformers.PreTrainedModel):
    config_class = HeadConfig

    def __init__(self, config):
        super().__init__(config)
        self.body = nn.Linear(5, 5)
        self.head = FORMS[config.form](5, 3, BASES[config.basis]) if config.form else nn.Identity()
        self.post_init()

    def forward(self, x):
        return self.head(self.body(x))


class ResettingModel(HeadModel):
    def _init_weights(self, module):
        super()._init_weights(module)
        if isinstance(module, kk.KANLayer):
            module.reset_parameters()
            nn.init.zeros_(module.bias)


def make_pruned_model(form, basis):
    model = HeadModel(HeadConfig(form, basis))
    model.head = prune_half(make_layer(form, basis, device="cpu"))
    return model


@forms
@bases
@pytest.mark.parametrize("model_type", [HeadModel, ResettingModel])
def test_from_pretrained_restores_a_pruned_layer(form, basis, model_type, tmp_path):
    model, x = make_pruned_model(form, basis), torch.randn(9, 5)
    model.save_pretrained(tmp_path)
    loaded = model_type.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(x), model(x))
    loaded.head.reset_parameters()
    assert loaded.head.mask.all() and not torch.equal(loaded.head.weight, model.head.weight)


@forms
@bases
@pytest.mark.parametrize("model_type", [HeadModel, ResettingModel])
def test_from_pretrained_initializes_a_new_head(
    form, basis, model_type, tmp_path, nan_filled_memory
):
    HeadModel(HeadConfig()).save_pretrained(tmp_path)
    head = model_type.from_pretrained(tmp_path, form=form, basis=basis).head
    expected = FORMS[form](5, 3, BASES[basis])
    assert_close(dict(head.named_buffers()), dict(expected.named_buffers()))
    assert 0.05 < head(torch.randn(200, 5)).std() < 2
    assert head.bias.any() == (model_type is HeadModel)


@forms
def test_from_pretrained_loads_format_1(form, tmp_path, nan_filled_memory):
    model = HeadModel(HeadConfig(form, "cubic"))
    model.save_pretrained(tmp_path)
    state = model.state_dict() | {"head.version": torch.tensor(1)}
    del state["head.mask"]
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    assert_close(HeadModel.from_pretrained(tmp_path).state_dict(), model.state_dict())
    state["head.version"] = torch.tensor(3)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="later release"):
        HeadModel.from_pretrained(tmp_path)


def test_from_pretrained_in_bfloat16_keeps_the_knots(tmp_path):
    model = make_pruned_model("edgewise", "nonuniform_cubic")
    model.save_pretrained(tmp_path)
    head = HeadModel.from_pretrained(tmp_path, dtype=torch.bfloat16).head
    assert head.weight.dtype == torch.bfloat16
    assert_close(dict(head.named_buffers()), dict(model.head.named_buffers()), rtol=0, atol=0)


@forms
@pytest.mark.parametrize("basis", ["cubic", "sine"])
def test_peft_saves_a_pruned_head(form, basis, tmp_path):
    original, x = HeadModel(HeadConfig(form, basis)), torch.randn(9, 5)
    config = peft.LoraConfig(r=2, target_modules=["body"], modules_to_save=["head"])
    model = peft.get_peft_model(copy.deepcopy(original), config)
    head = prune_half(model.head.modules_to_save["default"])
    if basis == "cubic":
        head.update_grid(x)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(original, tmp_path, torch_device="cpu")
    assert torch.equal(loaded(x), model(x))


@forms
@bases
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerate_offloading(form, basis, offload_buffers):
    layer = prune_half(make_layer(form, basis))
    x = make_inputs(layer, 9)[0]
    expected = layer(x)
    model = nn.Sequential(layer).cpu()
    accelerate.cpu_offload(model, torch.device(DEVICE), offload_buffers)
    for _ in range(2):
        assert all(parameter.is_meta for parameter in model.parameters())
        assert torch.equal(model(x), expected)
