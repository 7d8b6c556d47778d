"""The processes of a run: one, or several under torchrun."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@contextmanager
def init_process_group(device_name: str | None) -> Iterator[torch.device]:
    """Yields this rank's device. Under torchrun, also initialises the process group."""
    try:
        device = torch.device(device_name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device="cpu" if device.type == "cuda" else device)
    except RuntimeError as error:
        raise ValueError(f"cannot use the device {device_name}: {error}") from error
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError("cannot use the device cuda: PyTorch finds no GPU")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
        torch.cuda.set_device(device)
    if "WORLD_SIZE" not in os.environ:
        yield device
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather(value: T) -> list[T]:
    """Returns every rank's `value`, in rank order."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def run_on_rank_zero_first(function: Callable[[], T]) -> T:
    """Calls `function` on rank 0 and then on the other ranks, so that only one downloads."""
    try:
        result = function() if get_rank() == 0 else None
    finally:
        all_gather(None)  # a barrier; the caller may recover from an exception on rank 0
    return function() if result is None else result
