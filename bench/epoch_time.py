"""Times an epoch of ViT variants with KAN layers and with plain PyTorch reference layers.

Each is timed eagerly and under torch.compile. On a GPU, all but the eager reference are replayed
from a CUDA graph. The warm-up, which includes compilation, is timed separately.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

import epoch_report
import kan_kernels as kk
import measure
import options
import workers
from baselines import use_static_compilation, with_reference_layers
from vit.cli import exit_on_input_error
from vit.graphs import WARM_UP_CALLS
from vit.settings import PRESETS, Settings

# torchvision imports Triton, so these are imported only after configure_interpreter.
if TYPE_CHECKING:
    from vit.data import Data
    from vit.trainer import Trainer

_EAGER, _COMPILED = ("kan_kernels", "reference"), ("kan_kernels_compiled", "reference_compiled")
_CPU_SLICE_STEPS = 16  # the implementations alternate, so that drift affects both equally
_GPU_EPOCH_COUNT, _GPU_BUDGET = 5, 1.0  # epochs repeat until this count or these seconds
# --targets: the preset, the settings that differ from it, and the number of timed steps.
_TARGET_MODELS: tuple[tuple[str, dict, int | None], ...] = (
    ("paper", {"variant": "sine"}, None),
    ("tiny", {"variant": "flashkan", "form": "edgewise", "precision": "bfloat16"}, 10),
    ("paper", {"variant": "efficient"}, None),
)


class EpochJob(NamedTuple):
    preset: str
    settings: Settings
    step_count: int | None
    implementations: tuple[str, ...]


@cache
def _load_data(dataset: str, image_size: int, root: Path, device: torch.device) -> Data:
    from vit.data import load_data

    return load_data(Settings(dataset=dataset, image_size=image_size), root, device)


def prepare_job(
    job: EpochJob, root: Path, device: torch.device, backend: str
) -> Callable[[], list[dict]]:
    """Compiles and captures the training step, and returns the function that times it."""
    from vit.trainer import Trainer
    from vit.variants import build_model

    if device.type == "cuda":
        torch.cuda.set_device(device)
    data = _load_data(job.settings.dataset, job.settings.image_size, root, device)
    settings, trainers = data.resolve_settings(job.settings), {}
    for name in job.implementations:
        model = build_model(settings, data.channels, len(data.classes)).to(device)
        trainers[name] = Trainer(
            with_reference_layers(model) if name.startswith("reference") else model,
            settings,
            data.train,
            cuda_graphs=name != "reference",
            compile_model=name in _COMPILED,
        )
    # The eager reference compiles nothing and needs the most memory, so it warms up later, alone.
    with kk.use_backend(backend), use_static_compilation():
        warm_up_seconds = {
            name: _warm_up(trainer, job.step_count)
            for name, trainer in trainers.items()
            if name != "reference"
        }
    torch.cuda.empty_cache()

    def measure_job() -> list[dict]:
        with kk.use_backend(backend):
            if "reference" in trainers:
                warm_up_seconds["reference"] = _warm_up(trainers["reference"], job.step_count)
            rows = _time_trainers(trainers, job.step_count, device)
        trainers.clear()
        gc.collect()  # a trainer and its CUDA graphs form a reference cycle
        torch.cuda.empty_cache()
        return [row | {"warm_up_seconds": warm_up_seconds[row["implementation"]]} for row in rows]

    return measure_job


def _warm_up(trainer: Trainer, step_count: int | None) -> float:
    """Runs each batch size that will be timed often enough to compile and capture it."""
    split, batch_size = trainer.train_split, trainer.settings.batch_size
    has_last_batch = step_count is None or step_count >= trainer.steps_per_epoch
    image_count = min(len(split), batch_size + len(split) % batch_size * has_last_batch)
    trainer.train_split = split.subset(torch.arange(image_count))
    start = measure.read_clock(trainer.device)
    for _ in range(WARM_UP_CALLS + 1 if trainer.device.type == "cuda" else 1):
        list(trainer.iterate_steps(0))
    trainer.train_split = split
    return measure.read_clock(trainer.device) - start


def _time_epoch(trainers: dict[str, Trainer], step_count: int, device: torch.device) -> dict:
    epochs = {name: trainer.iterate_steps(0) for name, trainer in trainers.items()}
    seconds = dict.fromkeys(trainers, 0.0)
    slice_steps = _CPU_SLICE_STEPS if device.type == "cpu" else step_count
    for step in range(0, step_count, slice_steps):
        for name, epoch in epochs.items():
            start = measure.read_clock(device)
            list(itertools.islice(epoch, min(slice_steps, step_count - step)))
            seconds[name] += measure.read_clock(device) - start
    return seconds


def _time_trainers(
    trainers: dict[str, Trainer], step_count: int | None, device: torch.device
) -> list[dict]:
    steps_per_epoch = next(iter(trainers.values())).steps_per_epoch
    step_count = min(step_count or steps_per_epoch, steps_per_epoch)
    epochs = [_time_epoch(trainers, step_count, device)]
    losses = {name: trainer.get_loss_and_accuracy()[0] for name, trainer in trainers.items()}
    if device.type == "cuda":
        epoch_count = min(_GPU_EPOCH_COUNT, int(_GPU_BUDGET / max(epochs[0].values())))
        epochs += [_time_epoch(trainers, step_count, device) for _ in range(epoch_count - 1)]
    rows = []
    for name, trainer in trainers.items():
        backends = {str(m.backend) for m in trainer.model.modules() if isinstance(m, kk.KANLayer)}
        seconds = statistics.median(epoch[name] for epoch in epochs)
        rows.append(
            {
                "implementation": name,
                "seconds_per_epoch": seconds * steps_per_epoch / step_count,
                "extrapolated": step_count < steps_per_epoch,
                "steps": step_count,
                "loss": losses[name],
                "backend": "+".join(sorted(backends)) or "none",
            }
        )
    return rows


def _generate_jobs(arguments: argparse.Namespace, interpreted: bool) -> Iterator[EpochJob]:
    from vit.variants import VARIANTS

    for names in (arguments.variants, arguments.compiled_variants):
        if unknown := set(names or ()) - set(VARIANTS):
            raise ValueError(f"expected variants among {list(VARIANTS)}, got {sorted(unknown)}")
    on_gpu, compiled_variants = arguments.device.type == "cuda", arguments.compiled_variants
    if compiled_variants is None:
        compiles_all = on_gpu or arguments.variants or arguments.targets
        compiled_variants = [] if interpreted else VARIANTS if compiles_all else ["sine"]
    variants = arguments.variants or VARIANTS
    models: list = [(arguments.preset, {"variant": variant}, None) for variant in variants]
    overrides = {name: getattr(arguments, name) for name in ("form", "precision", "batch_size")}
    overrides = {name: value for name, value in overrides.items() if value}
    for preset, changes, step_count in _TARGET_MODELS if arguments.targets else models:
        settings = replace(PRESETS[preset], **(changes | overrides), dataset=arguments.dataset)
        pairs = [_EAGER, _COMPILED] if settings.variant in compiled_variants else [_EAGER]
        # On a GPU each implementation is a job, so that they compile in parallel.
        for group in [(name,) for pair in pairs for name in pair] if on_gpu else pairs:
            yield EpochJob(preset, settings, arguments.steps or step_count, group)


def run_benchmark(arguments: argparse.Namespace) -> None:
    device, root = arguments.device, arguments.data
    interpreted = options.configure_interpreter(arguments.backend, device)
    # Loaded before the workers start, so that only one process downloads or unpacks the files.
    data = _load_data(arguments.dataset, PRESETS[arguments.preset].image_size, root, device)
    arguments.dataset = data.name
    jobs = list(_generate_jobs(arguments, interpreted))
    environment = measure.get_environment(device) | {"interpreted": interpreted}
    print(f"Seconds per epoch of {len(data.train):,} images of {data.name}; {environment}")
    print(options.INTERPRETER_WARNING * interpreted, epoch_report.HEADER, sep="\n", flush=True)
    rows: list[dict] = []
    finished_count = 0
    for outcome in workers.run_jobs(
        [partial(prepare_job, job, root, device, arguments.backend) for job in jobs],
        options.get_worker_count(arguments),
        60 * arguments.minutes,
        compile_thread_count=4,  # a few jobs have most of the kernels
    ):
        job, finished_count = jobs[outcome.job_index], finished_count + 1
        labels = {key: getattr(job.settings, key) for key in epoch_report.MODEL_FIELDS[1:]}
        failures = [{"implementation": "+".join(job.implementations), "error": outcome.error}]
        for result in outcome.result or failures:
            rows.append({"preset": job.preset, **labels, **result, **environment})
            print(epoch_report.format_row(rows[-1]), flush=True)
        if arguments.json:
            measure.save_rows(arguments.json, rows)
    print(epoch_report.format_summary(rows, has_targets=device.type == "cuda"))
    workers.exit_with_status(len(jobs), finished_count, sum("error" in row for row in rows))


def main(argv: list[str] | None = None) -> None:
    parser = options.make_parser(__doc__)
    options.add_backend_argument(parser)
    options.add_job_arguments(parser)
    positive_int = options.parse_positive_int
    parser.add_argument("--data", type=Path, default=Path("data"), help="the datasets' directory")
    parser.add_argument("--dataset", default="", help="default: mnist, or digits if unavailable")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--variants", nargs="+", help="default: all")
    models.add_argument("--targets", action="store_true", help="time the speed targets' models")
    parser.add_argument(
        "--compiled-variants",
        nargs="*",
        help="those also timed under torch.compile; default: all, but on a CPU without --variants "
        "only sine, and none if the kernels are interpreted",
    )
    parser.add_argument("--preset", choices=PRESETS, default="paper")
    parser.add_argument("--form", choices=("dimwise", "edgewise"))
    parser.add_argument("--precision", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--batch-size", type=positive_int)
    parser.add_argument("--steps", type=positive_int, help="time this many steps, and extrapolate")
    parser.add_argument("--json", type=Path)
    with exit_on_input_error():
        run_benchmark(parser.parse_args(argv))


if __name__ == "__main__":
    main()
