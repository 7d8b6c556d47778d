"""MNIST, Fashion-MNIST, CIFAR-10 and scikit-learn's digits."""

import socket
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torchvision.datasets import CIFAR10, MNIST, FashionMNIST
from torchvision.datasets.mnist import read_image_file, read_label_file
from torchvision.datasets.utils import check_integrity, extract_archive

from .splits import Batch

PUBLIC_DATASETS = ("mnist", "fashion-mnist", "cifar10", "digits")
Contents = tuple[Batch, Batch, list[str]]  # training set, test set, class names

_IDX_FILES = [
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]
_NETWORK_TIMEOUT_SECONDS = 5


def read_public_dataset(name: str, root: Path) -> Contents:
    if name == "digits":
        return _read_digits()
    if name == "cifar10":
        return _read_cifar(root)
    return _read_idx_dataset(MNIST if name == "mnist" else FashionMNIST, root)


def download_dataset(dataset_class: type, root: Path) -> None:
    # Without a timeout, a firewall that drops packets would block for minutes.
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_NETWORK_TIMEOUT_SECONDS)
    try:
        dataset_class(root, download=True)
    finally:
        socket.setdefaulttimeout(previous_timeout)


def _download_missing(dataset_class: type, root: Path, paths: list[Path]) -> None:
    if missing := [path for path in paths if not path.is_file()]:
        try:
            download_dataset(dataset_class, root)
        except (OSError, RuntimeError) as error:
            raise FileNotFoundError(
                f"{dataset_class.__name__} could be neither found nor downloaded: {missing[0]} is "
                f"missing. Put the files {', '.join(path.name for path in paths)} in "
                f"{paths[0].parent}, or pass --data."
            ) from error


def _read_digits() -> Contents:
    digits = load_digits()
    images = (torch.tensor(digits.images)[:, None] * 255 / 16).round().byte()
    labels = torch.tensor(digits.target).long()
    is_test = torch.arange(len(labels)) % 5 == 0
    classes = [str(digit) for digit in range(10)]
    return (images[~is_test], labels[~is_test]), (images[is_test], labels[is_test]), classes


def _read_cifar(root: Path) -> Contents:
    files = [
        *CIFAR10.train_list,
        *CIFAR10.test_list,
        (CIFAR10.meta["filename"], CIFAR10.meta["md5"]),
    ]
    checksums = {root / CIFAR10.base_folder / name: md5 for name, md5 in files}
    _download_missing(CIFAR10, root, list(checksums))
    for path, md5 in checksums.items():
        if not check_integrity(path, md5):  # torchvision's own error does not name the file
            raise ValueError(f"{path} is damaged; delete it to have it downloaded again")
    datasets = [CIFAR10(root, train=is_train) for is_train in (True, False)]
    train, test = (
        (torch.from_numpy(dataset.data).permute(0, 3, 1, 2), torch.tensor(dataset.targets))
        for dataset in datasets
    )
    return train, test, datasets[0].classes


def _read_idx_dataset(dataset_class: type[MNIST], root: Path) -> Contents:
    paths = _locate_idx_files(dataset_class, root)
    arrays = [_read_idx_file(path) for path in paths]
    for index in (0, 2):
        if len(arrays[index]) != len(arrays[index + 1]):
            raise ValueError(
                f"expected one label per image, got {len(arrays[index])} images in {paths[index]} "
                f"and {len(arrays[index + 1])} labels in {paths[index + 1]}"
            )
    return (arrays[0][:, None], arrays[1]), (arrays[2][:, None], arrays[3]), dataset_class.classes


def _locate_idx_files(dataset_class: type[MNIST], root: Path) -> list[Path]:
    download_directory = root / dataset_class.__name__ / "raw"
    candidates = [
        [_find_idx_file(directory, name) for name in _IDX_FILES]
        for directory in (download_directory, download_directory.parent, root)
    ]
    for paths in candidates:
        if all(path.is_file() for path in paths):
            return paths
    for paths in candidates[1:]:  # only in download_directory can a download complete the set
        missing = [path for path in paths if not path.is_file()]
        if len(missing) < len(paths):
            raise ValueError(f"expected four IDX files, gzipped or not: {missing[0]} is missing")
    _download_missing(dataset_class, root, candidates[0])
    return candidates[0]


def _find_idx_file(directory: Path, name: str) -> Path:
    """Returns the first existing spelling of `name`, or else the standard one."""
    stems = (name, name.replace("-idx", ".idx"))
    paths = [directory / (stem + suffix) for suffix in ("", ".gz") for stem in stems]
    return next(filter(Path.is_file, paths), paths[0])


def _read_idx_file(path: Path) -> Tensor:
    is_labels = "labels" in path.name
    read_file = read_label_file if is_labels else read_image_file
    try:
        with TemporaryDirectory() as directory:  # the data directory may be read-only
            if path.suffix == ".gz":
                extract_archive(path, directory)
            array = read_file(str(next(Path(directory).iterdir(), path)))
    except (
        AssertionError,
        EOFError,
        KeyError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        zlib.error,
    ) as error:
        raise ValueError(f"{path} is damaged or unreadable: {error}") from error
    if is_labels and array.max() > 9:
        raise ValueError(f"{path} is damaged: expected labels from 0 to 9, got {int(array.max())}")
    return array
