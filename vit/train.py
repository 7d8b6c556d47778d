"""Trains a model. With --out, the same command resumes a run that was stopped."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import torch
from tqdm import tqdm

from . import cli, processes, runs
from .checkpoints import CHECKPOINT_FILE, Checkpoint, check_format_1_data, load_checkpoint
from .data import Data, Split, fingerprints, load_data
from .metrics import compute_scores, format_scores
from .settings import Settings, add_arguments, parse_settings
from .trainer import Trainer
from .variants import build_model


def train_model(
    settings: Settings,
    data: Data,
    device: torch.device,
    output_directory: Path | None,
    *,
    compile_model: bool = False,
) -> list[dict]:
    """Runs the remaining epochs, and returns the metrics of every epoch."""
    settings, is_rank_zero = data.resolve_settings(settings), processes.get_rank() == 0
    model = build_model(settings, data.channels, len(data.classes)).to(device)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    name = f"{settings.variant} on {data.format_name()}"
    metadata = {"settings": asdict(settings), "classes": data.classes, "channels": data.channels}
    run_directory = output_directory if is_rank_zero else None  # only rank 0 writes files
    with runs.lock_run_directory(run_directory, settings) if run_directory else nullcontext():
        if checkpoint := processes.all_gather(_find_checkpoint(run_directory, metadata))[0]:
            data = _restore_data(data, checkpoint, device)
        fingerprint = fingerprints.compute_fingerprint(data)
        test_split = fingerprints.exclude_training_images(data.test, fingerprint)
        checkpoint_header = metadata | {
            "images": [len(data.train), len(data.test)],
            "fingerprint": fingerprint,
            "pixel_ranges": data.pixel_ranges,
        }
        trainer = Trainer(model, settings, data.train, compile_model=compile_model)
        metrics = []
        if checkpoint:
            trainer.load_state_dict(checkpoint)
            metrics = checkpoint["metrics"]
        if is_rank_zero:
            print(f"{name}: {parameter_count:,} parameters, {device}, {len(metrics)} epochs done")
        for epoch in range(len(metrics), settings.epochs):
            try:
                entry = _run_epoch(trainer, test_split, epoch)
            except FloatingPointError as error:
                message = f"stopped in epoch {epoch + 1}: {error}."
                if output_directory and epoch:
                    message += f" The checkpoint of epoch {epoch} is kept."
                raise FloatingPointError(f"{message} Try a lower --lr.") from error
            metrics.append(entry | {"dataset": data.name, "parameters": parameter_count})
            if run_directory:
                state = trainer.state_dict() | {"metrics": metrics}
                runs.save_checkpoint(run_directory, checkpoint_header | state)
            if is_rank_zero:
                print(f"{name}, {_format_epoch(entry)}", flush=True)
    return metrics


def _find_checkpoint(run_directory: Path | None, metadata: dict) -> Checkpoint | None:
    if not (run_directory and (run_directory / CHECKPOINT_FILE).exists()):
        return None
    checkpoint = load_checkpoint(run_directory)
    for key, value in metadata.items():
        if checkpoint[key] != value:
            raise ValueError(
                f"{run_directory} contains another run: "
                f"its {key} are {checkpoint[key]}, not {value}"
            )
    runs.save_metrics(run_directory, checkpoint["metrics"])  # a kill can leave the file stale
    return checkpoint


def _restore_data(data: Data, checkpoint: Checkpoint, device: torch.device) -> Data:
    """Returns `data` with the split, order and pixel ranges of the run, or raises ValueError."""
    if checkpoint["fingerprint"]:
        data = fingerprints.restore_split(data, checkpoint["fingerprint"])
    data = data.replace_pixel_ranges(checkpoint["pixel_ranges"])
    if not checkpoint["fingerprint"]:
        check_format_1_data(checkpoint, data, device)
    return data


def _run_epoch(trainer: Trainer, test_split: Split, epoch: int) -> dict:
    start_time, title = time.perf_counter(), f"epoch {epoch + 1}/{trainer.settings.epochs}"
    steps, hide_progress = trainer.iterate_steps(epoch), processes.get_rank() > 0
    for _ in tqdm(steps, title, trainer.steps_per_epoch, leave=False, disable=hide_progress):
        pass
    loss, accuracy = trainer.get_loss_and_accuracy()
    seconds = time.perf_counter() - start_time
    if not math.isfinite(loss):
        raise FloatingPointError("the loss is NaN or infinite")
    entry = {"epoch": epoch + 1, "loss": loss, "train_accuracy": accuracy, "seconds": seconds}
    return entry | compute_scores(trainer.model, trainer.settings, test_split)


def _format_epoch(entry: dict) -> str:
    return (
        f"epoch {entry['epoch']}: loss {entry['loss']:.4f}, train accuracy "
        f"{entry['train_accuracy']:.2%}, {format_scores(entry)}, {entry['seconds']:.1f} s"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.create_parser(__doc__)
    parser.add_argument("--out", type=Path, help="the directory for the checkpoint and the metrics")
    parser.add_argument("--compile", action="store_true", help="train under torch.compile")
    add_arguments(parser)
    arguments = parser.parse_args(argv)
    with cli.exit_on_input_error(), processes.init_process_group(arguments.device) as device:
        settings = parse_settings(arguments)
        data = load_data(settings, arguments.data, device)
        train_model(settings, data, device, arguments.out, compile_model=arguments.compile)


if __name__ == "__main__":
    main()
