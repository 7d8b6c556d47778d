"""Scores a saved model on held-out images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from . import cli, processes
from .checkpoints import Checkpoint, check_format_1_data, load_checkpoint, restore_model
from .data import Data, fingerprints, load_data
from .data.directories import HELD_OUT_NAMES, TEST_NAMES
from .metrics import compute_scores, format_scores
from .settings import Settings


def load_held_out_data(
    checkpoint: Checkpoint, root: Path, device: torch.device, *, use_test_set: bool = False
) -> Data:
    """Returns data whose `test` has no image that the run was trained on."""
    settings, fingerprint = Settings(**checkpoint["settings"]), checkpoint["fingerprint"]
    settings = replace(settings, validation=0) if use_test_set else settings
    names = TEST_NAMES if use_test_set else HELD_OUT_NAMES
    data = load_data(settings, root, device, held_out_names=names, test_only=bool(fingerprint))
    if data.classes != checkpoint["classes"]:
        raise ValueError(f"expected the classes {checkpoint['classes']}, got {data.classes}")
    stored_ranges = checkpoint["pixel_ranges"]
    data = data.replace_pixel_ranges(
        None if stored_ranges is None else data.pixel_ranges | stored_ranges
    )
    if fingerprint is None:
        train_count, test_count = checkpoint["images"]
        files_moved = len(data.train) < train_count and len(data.test) > test_count
        if settings.validation or files_moved:
            check_format_1_data(checkpoint, data, device)
        fingerprint = fingerprints.compute_fingerprint(data)
    elif settings.validation:
        data = replace(data, test=fingerprints.select_held_out_images(data.test, fingerprint))
    return replace(data, test=fingerprints.exclude_training_images(data.test, fingerprint))


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.create_parser(__doc__)
    parser.add_argument("run", type=Path, help="a run directory or its checkpoint file")
    parser.add_argument(
        "--test-set",
        action="store_true",
        help="score the test set, even if the run held out val/ or --validation images",
    )
    arguments = parser.parse_args(argv)
    with cli.exit_on_input_error(), processes.init_process_group(arguments.device) as device:
        checkpoint = load_checkpoint(arguments.run)
        model, settings = restore_model(checkpoint, device)
        data = load_held_out_data(
            checkpoint, arguments.data, device, use_test_set=arguments.test_set
        )
        scores = compute_scores(model, settings, data.test)
        if processes.get_rank() == 0:
            print(f"{settings.variant} on {data.format_name()}: {format_scores(scores)}")


if __name__ == "__main__":
    main()
