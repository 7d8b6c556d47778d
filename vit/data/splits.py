"""Labelled images, on the device or in files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .images import ImageRecord, read_image
from .pixel_ranges import PixelRanges

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class TensorSplit:
    """A split that stays on the device. `digests` is on the CPU."""

    images: Tensor
    labels: Tensor
    digests: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def iterate_batches(self, order: Tensor, sizes: Sequence[int]) -> Iterator[Batch]:
        order = order.to(self.labels.device)
        return zip(self.images[order].split(sizes), self.labels[order].split(sizes), strict=True)

    def subset(self, indices: Tensor) -> "TensorSplit":
        return TensorSplit(self.images[indices], self.labels[indices], self.digests[indices])


@dataclass(frozen=True)
class FileSplit(Dataset):
    """A split that is read batch by batch."""

    records: list[ImageRecord]
    labels: Tensor
    image_size: int
    device: torch.device
    pixel_ranges: PixelRanges

    @property
    def digests(self) -> Tensor:
        return torch.tensor([record.digest for record in self.records], dtype=torch.int64)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = read_image(self.records[index].path, 3, self.image_size, self.pixel_ranges)
        return image, int(self.labels[index])

    def iterate_batches(self, order: Tensor, sizes: Sequence[int]) -> Iterator[Batch]:
        # On a CPU the model uses every core.
        worker_count = 0 if self.device.type == "cpu" else min(8, os.cpu_count() or 1)
        indices = [batch.tolist() for batch in order.split(sizes)]
        for images, labels in DataLoader(self, batch_sampler=indices, num_workers=worker_count):
            yield images.to(self.device), labels.to(self.device)

    def subset(self, indices: Tensor) -> "FileSplit":
        records = [self.records[index] for index in indices.tolist()]
        return replace(self, records=records, labels=self.labels[indices])


Split = TensorSplit | FileSplit


def normalize_images(images: Tensor) -> Tensor:
    return images.float().div_(255)
