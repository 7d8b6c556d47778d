"""Identifies a run's images and its split by content, so that paths and order do not matter."""

import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .. import processes
from .loading import Data
from .splits import FileSplit, Split

# For "train" and "test", an int64 (images, 2) tensor of each image's digest and label, in order.
Fingerprint = dict[str, Tensor]


def compute_fingerprint(data: Data) -> Fingerprint:
    return {"train": _compute_rows(data.train), "test": _compute_rows(data.test)}


def restore_split(data: Data, fingerprint: Fingerprint) -> Data:
    """Returns `data` in the split and order of `fingerprint`, whose images it must have exactly."""
    groups = [(data.train, ["train"]), (data.test, ["test"])]
    splits: dict[str, Split] = {}
    for source, names in groups if data.unsplit is None else [(data.unsplit, ["train", "test"])]:
        actual = _list_rows(_compute_rows(source))
        expected = _list_rows(torch.cat([fingerprint[name] for name in names]))
        added, removed = Counter(actual) - Counter(expected), Counter(expected) - Counter(actual)
        if added or removed:
            example = _format_example(source, actual.index(next(iter(added)))) if added else ""
            raise ValueError(
                f"the run was trained on other data: {removed.total()} of its {len(expected)} "
                f"{' and '.join(names)} images are missing, and {added.total()} are new, edited or "
                f"relabelled{example}. Pass the original --data, or use a new --out."
            )
        indices = _match_keys(actual, expected).split([len(fingerprint[name]) for name in names])
        splits |= {name: source.subset(part) for name, part in zip(names, indices, strict=True)}
    return replace(data, train=splits["train"], test=splits["test"])


def select_held_out_images(source: Split, fingerprint: Fingerprint) -> Split:
    """Returns the images of `source` that the run held out."""
    expected = fingerprint["test"][:, 0].tolist()
    indices = _match_keys(source.digests.tolist(), expected)
    if missing_count := len(expected) - len(indices):
        message = f"{missing_count} of the run's {len(expected)} held-out images are not in --data"
        if not len(indices):
            raise ValueError(message)
        _print_note(f"{message}; scoring the other {len(indices)}.")
    return source.subset(indices)


def exclude_training_images(test: Split, fingerprint: Fingerprint) -> Split:
    """Returns `test` without the images that have the pixels of a training image."""
    is_copy = torch.isin(test.digests, fingerprint["train"][:, 0])
    if not is_copy.any():
        return test
    message = (
        f"{int(is_copy.sum())} of the {len(test)} held-out images are copies of training images"
        + _format_example(test, int(is_copy.nonzero()[0]))
    )
    if is_copy.all():
        raise ValueError(f"{message}. Hold out other images, or train with --validation N.")
    _print_note(f"{message}; they are not scored.")
    return test.subset((~is_copy).nonzero()[:, 0])


def _compute_rows(split: Split) -> Tensor:
    return torch.stack([split.digests, split.labels.cpu()], 1)


def _list_rows(rows: Tensor) -> list[tuple[int, ...]]:
    return list(map(tuple, rows.tolist()))


def _match_keys(actual: Sequence[Hashable], expected: Sequence[Hashable]) -> Tensor:
    """Returns a distinct index into `actual` for each key of `expected` that it contains."""
    indices = defaultdict(list)
    for index, key in enumerate(actual):
        indices[key].append(index)
    return torch.tensor([indices[key].pop() for key in expected if indices[key]], dtype=torch.int64)


def _format_example(split: Split, index: int) -> str:
    return f", such as {split.records[index].path}" if isinstance(split, FileSplit) else ""


def _print_note(message: str) -> None:
    if processes.get_rank() == 0:
        print(message, file=sys.stderr, flush=True)
