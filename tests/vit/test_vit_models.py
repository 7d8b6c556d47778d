import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.profiler import profile

import kan_kernels as kk
from baselines import with_reference_layers
from support import DEVICE
from vit.data import load_data
from vit.settings import PRESETS, Settings
from vit.trainer import Trainer
from vit.variants import VARIANTS, build_model

SETTINGS = Settings(dataset="digits", image_size=8, epochs=3, batch_size=64)


@pytest.fixture(scope="module")
def digits():
    return load_data(SETTINGS, Path("unused"), torch.device(DEVICE))


def measure_train_accuracy(model, settings, split):
    trainer = Trainer(model, settings, split)
    for epoch in range(settings.epochs):
        assert len(list(trainer.iterate_steps(epoch))) == 23
    return trainer.get_loss_and_accuracy()[1]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_learns(variant, digits):
    settings = replace(SETTINGS, variant=variant, lr=0.01)
    assert (
        measure_train_accuracy(build_model(settings, 1, 10).to(DEVICE), settings, digits.train)
        > 0.7
    )


@pytest.mark.parametrize("variant", ["flash", "flashkan", "vit"])
def test_flash_attention_runs(variant):
    model = build_model(replace(SETTINGS, variant=variant), 1, 10).to(DEVICE)
    with profile(acc_events=True) as profiler:
        model(torch.rand(2, 1, 8, 8, device=DEVICE))
    assert any("flash_attention" in event.name for event in profiler.events()) == (variant != "vit")


@pytest.mark.parametrize(("variant", "form"), [("sine", "dimwise"), ("efficient", "edgewise")])
def test_training_on_the_kernels_follows_the_reference(variant, form, digits, kernels):
    settings = replace(SETTINGS, variant=variant, form=form, batch_size=2, epochs=1, depth=1)
    kernel_model, losses = build_model(settings, 1, 10).to(DEVICE), []
    for model in (with_reference_layers(kernel_model), kernel_model):
        trainer = Trainer(model, settings, digits.train.subset(torch.arange(6)))
        losses.append([trainer.get_loss_and_accuracy()[0] for _ in trainer.iterate_steps(0)])
    assert len(losses[0]) == 3 and losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert sum("backward" in name for name in kernels) >= 3


def test_the_tiny_preset_has_vit_tinys_sizes():
    assert build_model(PRESETS["tiny"], 1, 10).position.shape == (197, 192)


def test_the_wide_mlp_vit_is_as_large_as_the_sine_one():
    def count_parameters(variant):
        model = build_model(replace(PRESETS["wide"], variant=variant, image_size=28), 1, 10)
        return sum(parameter.numel() for parameter in model.parameters())

    assert count_parameters("vit") == pytest.approx(count_parameters("sine"), rel=0.01)


def test_basis_overrides_the_variants_basis():
    model = build_model(replace(SETTINGS, variant="flashkan", basis="rbf"), 1, 10)
    assert model.blocks[0].feed_forward[1].kan.basis.description == kk.RBF()


def test_every_basis_name_of_the_library_is_accepted():
    with pytest.raises(ValueError, match="'unknown'") as error:
        build_model(replace(SETTINGS, basis="unknown"), 1, 10)
    names = set(re.findall(r"'([^']+)'", str(error.value))) - {"unknown"}
    assert {"sine", "bspline", "chebyshev"} <= names
    for name in names:
        model = build_model(replace(SETTINGS, basis=name), 1, 10)
        assert model(torch.rand(2, 1, 8, 8)).isfinite().all()


@pytest.mark.parametrize("expansion", [0, 2])
def test_the_rational_form_learns(expansion, digits):
    settings = replace(SETTINGS, form="rational", expansion=expansion, lr=0.01)
    model = build_model(settings, 1, 10).to(DEVICE)
    assert any(isinstance(module, kk.GroupRational) for module in model.modules())
    assert measure_train_accuracy(model, settings, digits.train) > 0.7
