"""The checkpoint format: serialisation, verification, and migration from format 1."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .data import Data
from .metrics import compute_scores
from .settings import Settings
from .variants import build_model

Checkpoint = dict[str, Any]

CHECKPOINT_VERSION = 2
CHECKPOINT_FILE = "checkpoint.pt"
_ZIP_DIRECTORY_ATTRIBUTE = 0x10
_SCORE_TOLERANCE = 0.01  # another device or release rounds differently


def serialize_checkpoint(checkpoint: Checkpoint) -> bytes:
    content = io.BytesIO()
    torch.save(checkpoint | {"version": CHECKPOINT_VERSION}, content)
    return content.getvalue()


def load_checkpoint(path: Path) -> Checkpoint:
    """Returns a verified checkpoint in the current format, given its file or its run directory."""
    path = path / CHECKPOINT_FILE if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    content = path.read_bytes()
    try:
        _verify_archive(content)
        checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # on damaged input, both readers raise many unrelated types
        raise ValueError(f"{path} is damaged or is not a checkpoint") from error
    if not isinstance(checkpoint, dict) or not {"version", "settings"} <= checkpoint.keys():
        raise ValueError(f"{path} is not a checkpoint of vit.train")
    if checkpoint["version"] > CHECKPOINT_VERSION:
        raise ValueError(
            f"{path} has version {checkpoint['version']}, from a later release; "
            f"this one reads up to {CHECKPOINT_VERSION}"
        )
    return _migrate_format_1(checkpoint) if checkpoint["version"] == 1 else checkpoint


def restore_model(checkpoint: Checkpoint, device: torch.device) -> tuple[nn.Module, Settings]:
    settings = Settings(**checkpoint["settings"])
    model = build_model(settings, checkpoint["channels"], len(checkpoint["classes"]))
    model.load_state_dict(checkpoint["model"])
    return model.to(device), settings


def check_format_1_data(checkpoint: Checkpoint, data: Data, device: torch.device) -> None:
    """Format 1 has no fingerprint, so `data` must reproduce its image counts and last scores."""
    expected: dict[str, Any] = {"images": checkpoint["images"]}
    actual: dict[str, Any] = {"images": [len(data.train), len(data.test)]}
    # The content of digits is fixed, and that of CIFAR-10 has checksums.
    if actual == expected and data.name not in ("digits", "cifar10"):
        scores = compute_scores(*restore_model(checkpoint, device), data.test)
        for key in ("test_accuracy", "f1", "roc_auc"):
            recorded = checkpoint["metrics"][-1][key]
            if abs((scores[key] or 0) - (recorded or 0)) > _SCORE_TOLERANCE:
                actual[key], expected[key] = scores[key], recorded
    if actual != expected:
        raise ValueError(
            f"the run was trained on other data: its format 1 checkpoint records {expected}, "
            f"and this data gives {actual}. Pass the original --data."
        )


def _verify_archive(content: bytes) -> None:
    """torch.load ignores the CRC-32 of each entry, and skips one that is marked as a directory."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        attributes = (entry.external_attr for entry in archive.infolist())
        if archive.testzip() or any(bits & _ZIP_DIRECTORY_ATTRIBUTE for bits in attributes):
            raise zipfile.BadZipFile("an entry does not match its header")


def _migrate_format_1(checkpoint: Checkpoint) -> Checkpoint:
    # A model that was trained on files must keep receiving the pixels that it was trained on.
    pixel_ranges: dict | None = None if checkpoint["settings"]["dataset"] == "folder" else {}
    added = {"fingerprint": None, "pixel_ranges": pixel_ranges}
    return checkpoint | added | {"version": CHECKPOINT_VERSION}
