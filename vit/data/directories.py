"""Finds and scans image files that are stored in one directory per class."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torchvision.datasets.folder import make_dataset
from tqdm import tqdm

from .. import processes
from .decoding import has_image_extension
from .images import ImageRecord, scan_image
from .splits import FileSplit

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing")
HELD_OUT_NAMES = ("val", "valid", "validation", *TEST_NAMES)  # in order of precedence


def list_subdirectories(directory: Path) -> list[str]:
    names = (path.name for path in directory.iterdir() if path.is_dir())
    return sorted(name for name in names if not name.startswith((".", "__MACOSX")))


def find_train_directory(root: Path) -> Path:
    """Returns root/train, or `root` itself if the class directories are at its top."""
    if directory := _find_split_directory(root, TRAIN_NAMES):
        return directory
    names = {name.lower() for name in list_subdirectories(root)}
    only_split_names = names <= {*TRAIN_NAMES, *HELD_OUT_NAMES}
    if len(names) < 2 or only_split_names or _find_split_directory(root, HELD_OUT_NAMES):
        raise FileNotFoundError(
            f"expected images in {root / 'train'}/<class>/ or {root}/<class>/, "
            f"got the directories {list_subdirectories(root)}"
        )
    return root


def find_held_out_directory(root: Path, names: Sequence[str]) -> Path:
    if directory := _find_split_directory(root, names):
        return directory
    raise FileNotFoundError(
        f"expected held-out images in {root / names[0]}/<class>/ (or {', '.join(names[1:])}). "
        "To hold out N training images instead, train with --validation N."
    )


def _find_split_directory(root: Path, names: Sequence[str]) -> Path | None:
    """A split has subdirectories, which tells it from a class that is named `train` or `valid`."""
    existing = list_subdirectories(root)[::-1]  # lower case first
    matches = (root / entry for name in names for entry in existing if entry.lower() == name)
    return next(filter(list_subdirectories, matches), None)


def scan_directory(
    directory: Path, classes: list[str], image_size: int, device: torch.device
) -> FileSplit:
    """Decodes every image once, so a damaged file is reported before training."""
    names = list_subdirectories(directory)
    if unknown := sorted(set(names) - set(classes)):
        raise ValueError(f"{directory / unknown[0]} is not a class of the training set")

    def is_visible_image(path: str) -> bool:
        # macOS leaves a hidden `._name.jpg` beside each image.
        parts = Path(path).relative_to(directory).parts
        return has_image_extension(path) and not any(part.startswith(".") for part in parts)

    class_indices = {name: classes.index(name) for name in names}
    try:
        samples = make_dataset(directory, class_indices, is_valid_file=is_visible_image)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"in {directory}: {error}") from error
    paths, labels = zip(*samples, strict=True)
    return FileSplit(_scan_images(paths), torch.tensor(labels), image_size, device, {})


def _scan_images(paths: Sequence[str]) -> list[ImageRecord]:
    """Shares `paths` among the ranks and their threads, and returns every record to each rank."""
    rank, world_size = processes.get_rank(), processes.get_world_size()
    local_paths = paths[rank::world_size]
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        records = executor.map(scan_image, local_paths)
        progress = tqdm(
            records, "scanning", len(local_paths), leave=False, disable=rank > 0, delay=1
        )
        shards = processes.all_gather(list(progress))
    return [shards[index % world_size][index // world_size] for index in range(len(paths))]
