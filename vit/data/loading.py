"""Loads a dataset and splits it."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torchvision.transforms.v2.functional import resize

from .. import processes
from ..settings import Settings
from . import directories
from .images import compute_digest
from .pixel_ranges import PixelRanges, fit_pixel_range
from .public import PUBLIC_DATASETS, read_public_dataset
from .splits import FileSplit, Split, TensorSplit

DATASETS = (*PUBLIC_DATASETS, "folder")
_DEFAULT_FILE_IMAGE_SIZE = 64


@dataclass(frozen=True)
class Data:
    name: str
    train: Split
    test: Split
    classes: list[str]
    channels: int
    image_size: int
    test_name: str = ""  # where `test` comes from, unless it is the dataset's own test set
    unsplit: Split | None = None  # with --validation, `train` and `test` together
    pixel_ranges: PixelRanges = field(default_factory=dict)

    def resolve_settings(self, settings: Settings) -> Settings:
        """Returns `settings` with this dataset's name and image size."""
        return replace(settings, dataset=self.name, image_size=self.image_size)

    def format_name(self) -> str:
        return f"{self.name} ({self.test_name})" if self.test_name else self.name

    def replace_pixel_ranges(self, pixel_ranges: PixelRanges) -> "Data":
        train, test = (
            replace(split, pixel_ranges=pixel_ranges) if isinstance(split, FileSplit) else split
            for split in (self.train, self.test)
        )
        return replace(self, train=train, test=test, pixel_ranges=pixel_ranges)


def load_data(
    settings: Settings,
    root: Path,
    device: torch.device,
    *,
    held_out_names: Sequence[str] = directories.HELD_OUT_NAMES,
    test_only: bool = False,
) -> Data:
    """Loads `settings.dataset`; if that is empty, MNIST, or digits if MNIST is unavailable.

    With `test_only`, only `test` is valid: it has every image that can be held out, which with
    `settings.validation` is the whole training set. Under torchrun, every rank must call this.
    """
    name = settings.dataset or "mnist"
    if name not in DATASETS:
        raise ValueError(f"expected dataset to be one of {list(DATASETS)}, got {name!r}")
    if name == "folder":
        data = _load_directories(settings, root, device, held_out_names, test_only)
    else:
        try:
            data = _load_public(name, settings, root, device)
        except FileNotFoundError as error:
            if settings.dataset:
                raise
            print(f"{error}\nRunning on digits instead.", file=sys.stderr, flush=True)
            data = _load_public("digits", settings, root, device)
    if settings.validation:
        data = replace(data, test=data.train, unsplit=data.train, test_name="validation split")
        data = data if test_only else _hold_out(data, settings.validation)
    return data.replace_pixel_ranges(_fit_pixel_ranges(data))


def _load_public(name: str, settings: Settings, root: Path, device: torch.device) -> Data:
    *batches, classes = processes.run_on_rank_zero_first(lambda: read_public_dataset(name, root))
    _, channels, _, width = batches[0][0].shape
    size = settings.image_size or width
    train, test = (
        TensorSplit(
            resize(images, [size, size]).contiguous().to(device),
            labels.to(device),
            torch.tensor([compute_digest(image) for image in images.numpy()]),
        )
        for images, labels in batches
    )
    return Data(name, train, test, list(classes), channels, size)


def _load_directories(
    settings: Settings,
    root: Path,
    device: torch.device,
    held_out_names: Sequence[str],
    test_only: bool,
) -> Data:
    size = settings.image_size or _DEFAULT_FILE_IMAGE_SIZE
    train_directory = test_directory = directories.find_train_directory(root)
    if not settings.validation:
        test_directory = directories.find_held_out_directory(root, held_out_names)
    classes = directories.list_subdirectories(train_directory)
    train = test = directories.scan_directory(test_directory, classes, size, device)
    if not (settings.validation or test_only):
        train = directories.scan_directory(train_directory, classes, size, device)
    return Data("folder", train, test, classes, 3, size, f"{test_directory.name}/")


def _hold_out(data: Data, count: int) -> Data:
    if count >= len(data.train):
        raise ValueError(f"expected validation under the {len(data.train)} images, got {count}")
    order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))
    train, test = data.train.subset(order[count:]), data.train.subset(order[:count])
    return replace(data, train=train, test=test)


def _fit_pixel_ranges(data: Data) -> PixelRanges:
    """Held-out images decide only the range of a dtype that no training image has."""
    splits = [split for split in (data.test, data.train) if isinstance(split, FileSplit)]
    mixed_dtypes = len({record.dtype for split in splits for record in split.records}) > 1
    pixel_ranges = {}
    for split in splits:
        extrema = defaultdict(list)
        for record in split.records:
            if record.extrema:
                extrema[record.dtype].append(record.extrema)
        for dtype, values in extrema.items():
            pixel_ranges[dtype] = fit_pixel_range(values, mixed_dtypes=mixed_dtypes)
    return pixel_ranges
