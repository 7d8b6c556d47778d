"""The paper's models, one table entry each."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import kan_kernels as kk

from .model import ViT
from .settings import Settings

Basis = kk.Basis | str


def _build_mlp(width: int, settings: Settings, basis: Basis) -> nn.Module:
    hidden = (settings.expansion or 4) * width
    if settings.expansion:
        # As many parameters as the KAN block, which has 25 more for each hidden unit with sines.
        hidden = round(hidden * (2 * width + 26) / (2 * width + 1))
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def _build_kan(width: int, settings: Settings, basis: Basis) -> nn.Module:
    hidden = settings.expansion * width or None
    return kk.KANFeedForward(width, hidden, form=settings.form, basis=basis)


class Hybrid(nn.Module):
    """A KAN on the first half of the dimensions and an MLP on the rest."""

    def __init__(self, width: int, settings: Settings, basis: Basis) -> None:
        super().__init__()
        if width < 2:
            raise ValueError(f"expected a width of at least 2 for hybrid, got {width}")
        self.widths = [width // 2, width - width // 2]
        self.kan = _build_kan(self.widths[0], settings, basis)
        self.mlp = _build_mlp(self.widths[1], settings, basis)

    def forward(self, x: Tensor) -> Tensor:
        kan_input, mlp_input = x.split(self.widths, -1)
        return torch.cat([self.kan(kan_input), self.mlp(mlp_input)], -1)


@dataclass(frozen=True)
class Transformer:
    feed_forward: Callable[[int, Settings, Basis], nn.Module]
    basis: Basis = ""
    flash: bool = False

    def __call__(self, settings: Settings, channels: int, class_count: int) -> nn.Module:
        def build_feed_forward() -> nn.Module:
            return self.feed_forward(settings.width, settings, settings.basis or self.basis)

        return ViT(settings, channels, class_count, build_feed_forward, self.flash)


def _build_perceptron(settings: Settings, channels: int, class_count: int) -> nn.Module:
    pixel_count = channels * settings.image_size**2
    return nn.Sequential(
        nn.Flatten(), nn.Linear(pixel_count, 128), nn.ReLU(), nn.Linear(128, class_count)
    )


def _build_lenet(settings: Settings, channels: int, class_count: int) -> nn.Module:
    if settings.image_size < 4:
        raise ValueError(f"expected an image_size of at least 4 for cnn, got {settings.image_size}")
    layers: list[nn.Module] = []
    for in_size, out_size in ((channels, 6), (6, 16)):
        layers += [nn.Conv2d(in_size, out_size, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()]
    layers.append(nn.Flatten())
    for in_size, out_size in ((16 * (settings.image_size // 4) ** 2, 120), (120, 84)):
        layers += [nn.Linear(in_size, out_size), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(84, class_count))


VARIANTS: dict[str, Callable[[Settings, int, int], nn.Module]] = {
    "vanilla": Transformer(_build_kan, kk.BSpline(grid_size=5, degree=1)),
    "sine": Transformer(_build_kan, kk.Sine(terms=8)),
    "fourier": Transformer(_build_kan, kk.Fourier(harmonics=8)),
    "fast": Transformer(_build_kan, kk.RBF(centers=5, grid_range=(0, 1), random=True)),
    "efficient": Transformer(_build_kan, kk.BSpline(grid_size=5, degree=3)),
    "flash": Transformer(_build_mlp, flash=True),
    "flashkan": Transformer(_build_kan, kk.Sine(terms=8), flash=True),
    "vit": Transformer(_build_mlp),
    "mlp": _build_perceptron,
    "cnn": _build_lenet,
    "hybrid": Transformer(Hybrid, kk.Sine(terms=8)),
}


def build_model(settings: Settings, channels: int, class_count: int) -> nn.Module:
    """The model of a run, on the CPU, with the weights of its seed."""
    if settings.variant not in VARIANTS:
        raise ValueError(
            f"expected variant to be one of {list(VARIANTS)}, got {settings.variant!r}"
        )
    variant = VARIANTS[settings.variant]
    if (settings.basis or settings.form == "rational") and not getattr(variant, "basis", ""):
        raise ValueError(
            f"variant {settings.variant} has no KAN layer for "
            f"basis={settings.basis!r} and form={settings.form!r}"
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        return variant(settings, channels, class_count)
