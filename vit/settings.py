"""The hyperparameters of a run, and the presets."""

import argparse
import math
from dataclasses import dataclass, field, fields, replace
from typing import Any


def _field(default: Any, help_text: str, minimum: float | None = None, **options: Any) -> Any:
    return field(default=default, metadata={"help": help_text, "minimum": minimum, **options})


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's."""

    variant: str = _field("sine", "the model")
    basis: str = _field("", "any basis name of kan_kernels; overrides the variant's basis")
    form: str = _field(
        "dimwise", "the KAN layers' form", choices=("dimwise", "edgewise", "rational")
    )
    dataset: str = _field("", "mnist, fashion-mnist, cifar10, folder or digits")
    width: int = _field(8, "the tokens' width", 1)
    depth: int = _field(2, "transformer blocks", 1)
    heads: int = _field(2, "attention heads", 1)
    expansion: int = _field(0, "hidden width over width, for a Linear before each KAN layer", 0)
    image_size: int = _field(0, "side length; 0 is the dataset's, or 64 for image files", 0)
    patch_size: int = _field(0, "side length; 0 gives 4 by 4 patches", 0)
    head: str = _field(
        "flatten", "the classifier's input", choices=("flatten", "flatten-norm", "mean", "cls")
    )
    epochs: int = _field(10, "passes over the training set", 1)
    batch_size: int = _field(128, "images per step, summed over all ranks", 1)
    lr: float = _field(0.005, "AdamW's learning rate", 0)
    weight_decay: float = _field(0.0, "AdamW's weight decay; 0 is Adam", 0)
    schedule: str = _field("cosine", "learning rate schedule", choices=("constant", "cosine"))
    shift: int = _field(0, "maximum random translation of training images, in pixels", 0)
    precision: str = _field(
        "float32",
        "16-bit values select mixed precision",
        choices=("float32", "bfloat16", "float16"),
    )
    validation: int = _field(0, "hold out this many training images as the test set", 0)
    seed: int = _field(0, "seed of the initial weights and the batch order", 0)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, minimum = getattr(self, setting.name), setting.metadata["minimum"]
            choices = setting.metadata.get("choices")
            if minimum is not None and not minimum <= value < math.inf:
                raise ValueError(f"expected {setting.name} to be at least {minimum}, got {value}")
            if choices and value not in choices:
                raise ValueError(f"expected {setting.name} to be one of {choices}, got {value!r}")
        if self.basis and self.form == "rational":
            raise ValueError(f"expected no basis with form='rational', got {self.basis!r}")
        if self.width % self.heads:
            raise ValueError(
                f"expected width to be a multiple of heads, got {self.width} and {self.heads}"
            )


PRESETS = {
    "paper": Settings(),
    "wide": Settings(
        width=32, expansion=2, head="flatten-norm", lr=0.01, weight_decay=0.05, shift=1
    ),
    # ViT-Tiny's sizes, with 197 tokens. It is for timing, and has not been tuned for accuracy.
    "tiny": Settings(
        width=192,
        depth=12,
        heads=3,
        expansion=4,
        image_size=28,
        patch_size=2,
        head="cls",
        lr=0.0005,
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, default="paper")
    for setting in fields(Settings):
        parser.add_argument(
            "--" + setting.name.replace("_", "-"),
            type=type(setting.default),
            choices=setting.metadata.get("choices"),
            help=setting.metadata["help"],
        )


def parse_settings(arguments: argparse.Namespace) -> Settings:
    overrides = {setting.name: getattr(arguments, setting.name) for setting in fields(Settings)}
    return replace(
        PRESETS[arguments.preset], **{k: v for k, v in overrides.items() if v is not None}
    )
