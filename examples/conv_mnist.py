"""Trains a small convolutional KAN and a CNN of the same size on handwritten digits.

python examples/conv_mnist.py --data data    # MNIST, which is downloaded if it is not there
python examples/conv_mnist.py --epochs 2     # scikit-learn's 8×8 digits, in seconds on a CPU
"""

import argparse
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import kan_kernels as kk
from vit.data.public import read_public_dataset

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTHS = (16, 32, 32, 32)


def build_model(is_kan: bool, image_size: int) -> nn.Module:
    # An edge of the KAN has 9 weights, so the CNN is 3 times as wide.
    widths = [1, *(width if is_kan else 3 * width for width in WIDTHS)]
    layers: list[nn.Module] = []
    for index, channels in enumerate(pairwise(widths)):
        conv = (kk.KANConv2d if is_kan else nn.Conv2d)(*channels, 3, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(channels[1])]
        layers += [] if is_kan else [nn.ReLU()]
        layers += [] if index == 2 else [nn.MaxPool2d(2)]
    head = nn.Linear(widths[-1] * (image_size // 8) ** 2, 10)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), head)
    return model.to(DEVICE).to(memory_format=torch.channels_last)


def shift_images(images: Tensor, max_shift: int) -> Tensor:
    """Translates each image by its own random offset."""
    count, size = len(images), images.shape[-1]
    padded = functional.pad(images[:, 0], (max_shift,) * 4)
    offsets = torch.randint(2 * max_shift + 1, (2, count, 1), device=DEVICE)
    rows, columns = offsets + torch.arange(size, device=DEVICE)
    samples = torch.arange(count, device=DEVICE)[:, None, None]
    return padded[samples, rows[:, :, None], columns[:, None, :]][:, None]


def train_model(model: nn.Module, images: Tensor, labels: Tensor, epoch_count: int) -> None:
    batch_size = min(250, len(images) // 20)
    batch_count = len(images) // batch_size
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epoch_count * batch_count)
    for _ in range(epoch_count):
        order = torch.randperm(len(images), device=DEVICE)
        shifted = shift_images(images[order], images.shape[-1] // 14)
        batches = zip(shifted.split(batch_size), labels[order].split(batch_size), strict=True)
        for x, targets in list(batches)[:batch_count]:
            optimizer.zero_grad()
            functional.cross_entropy(model(x / 255), targets, label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def measure_accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    predictions = torch.cat([model.eval()(x / 255).argmax(1) for x in images.split(250)])
    return (predictions == labels).float().mean().item()


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="the directory that holds MNIST/")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args(argv)
    if arguments.epochs < 1:
        parser.error(f"expected --epochs to be at least 1, got {arguments.epochs}")
    *splits, _ = read_public_dataset("mnist" if arguments.data else "digits", arguments.data)
    train_set, test_set = (
        (images.to(DEVICE), labels.to(DEVICE).long()) for images, labels in splits
    )
    accuracies = {}
    for name in ("KAN", "CNN"):
        torch.manual_seed(0)
        model, start = build_model(name == "KAN", train_set[0].shape[-1]), time.perf_counter()
        train_model(model, *train_set, arguments.epochs)
        accuracies[name] = measure_accuracy(model, *test_set)
        print(
            f"{name}: {sum(p.numel() for p in model.parameters()):,} parameters, "
            f"test accuracy {accuracies[name]:.2%}, {time.perf_counter() - start:.0f} s",
            flush=True,
        )
    return accuracies


if __name__ == "__main__":
    main()
