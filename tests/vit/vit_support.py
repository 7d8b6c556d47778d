"""Image directories and command wrappers for the ViT's tests."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from vit import evaluate, runs, train
from vit.checkpoints import load_checkpoint

CPU = torch.device("cpu")
SMALL_MODEL = ["--width", "4", "--depth", "1", "--image-size", "8", "--patch-size", "4"]


def make_pixels(label, seed):
    """Returns 8x8 noise whose half number `label` is brighter, with values from 0 to 255."""
    pixels = np.random.default_rng([label, seed]).integers(1, 160, (8, 8))
    pixels[4 * label : 4 * label + 4] += 95
    pixels[0, :3], pixels[-1, :3] = 0, 255
    return pixels


def write_classes(directory, seeds, encode=np.uint8, suffix=".png"):
    for label, name in enumerate(["top", "under"]):
        (directory / name).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            image = Image.fromarray(encode(make_pixels(label, seed)))
            image.save(directory / name / f"{seed:02}{suffix}")


def write_dataset(root, **options):
    write_classes(root / "train", range(8), **options)
    write_classes(root / "val", range(8, 11), **options)
    return root


def train_on_files(root, run_directory, *arguments):
    paths = ["--dataset", "folder", "--data", str(root), "--out", str(run_directory)]
    schedule = ["--epochs", "2", "--batch-size", "4", "--lr", "0.02", "--device", "cpu"]
    train.main([*paths, *SMALL_MODEL, *schedule, *arguments])


def stop_after_first_epoch(function, *arguments):
    save_checkpoint = runs.save_checkpoint

    def save_and_interrupt(*args):
        save_checkpoint(*args)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs, "save_checkpoint", save_and_interrupt)
        function(*arguments)


def load_held_out(run_directory, root, **options):
    return evaluate.load_held_out_data(load_checkpoint(run_directory), root, CPU, **options).test


def read_split(split):
    """Returns the images and labels of a whole split."""
    return next(iter(split.iterate_batches(torch.arange(len(split)), [len(split)])))


def read_metrics(run_directory):
    entries = json.loads((run_directory / "metrics.json").read_text())
    assert all(entry.pop("seconds") > 0 and entry.pop("dataset") for entry in entries)
    return entries


def assert_same_weights(actual_run, expected_run, tolerance=0):
    actual, expected = (load_checkpoint(run)["model"] for run in (actual_run, expected_run))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
