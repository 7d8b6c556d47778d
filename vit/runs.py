"""The run directory: settings.json, checkpoint.pt and metrics.json.

The checkpoint contains everything, and each file is replaced atomically, so a kill at any moment
leaves the last finished epoch.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .checkpoints import CHECKPOINT_FILE, Checkpoint, serialize_checkpoint
from .settings import Settings

_SETTINGS_FILE, _METRICS_FILE, _LOCK_FILE = "settings.json", "metrics.json", ".lock"
_PARTIAL_SUFFIX = ".partial"


@contextmanager
def lock_run_directory(directory: Path, settings: Settings) -> Iterator[None]:
    """Locks `directory`, which must be empty or contain a run with these `settings`."""
    _check_run_directory(directory, settings)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_FILE).acquire(timeout=0)
    except Timeout as error:
        raise ValueError(f"{directory} is locked by another training process") from error
    with lock:
        _check_run_directory(directory, settings)  # another run may have finished before the lock
        _write_json(directory / _SETTINGS_FILE, asdict(settings))
        yield


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    _write_atomically(directory / CHECKPOINT_FILE, serialize_checkpoint(checkpoint))
    save_metrics(directory, checkpoint["metrics"])


def save_metrics(directory: Path, metrics: list[dict]) -> None:
    _write_json(directory / _METRICS_FILE, metrics)


def _check_run_directory(directory: Path, settings: Settings) -> None:
    startup_files = {_LOCK_FILE, _SETTINGS_FILE + _PARTIAL_SUFFIX}
    if (directory / _SETTINGS_FILE).is_file():
        stored = _read_json(directory / _SETTINGS_FILE)
        differences = "; ".join(
            f"{name} is {stored.get(name)!r} there and {value!r} here"
            for name, value in asdict(settings).items()
            if stored.get(name) != value
        )
        if differences:
            raise ValueError(f"{directory} contains another run: {differences}. Use a new --out.")
    elif directory.exists() and set(os.listdir(directory)) - startup_files:
        raise ValueError(f"{directory} has files that do not belong to a run. Use a new --out.")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _write_json(path: Path, value: object) -> None:
    _write_atomically(path, (json.dumps(value, indent=1) + "\n").encode())


def _write_atomically(path: Path, content: bytes) -> None:
    partial_path = path.with_name(path.name + _PARTIAL_SUFFIX)
    with partial_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial_path.replace(path)
