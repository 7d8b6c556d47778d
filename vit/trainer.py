"""The training loop. Nothing is read back from the device within an epoch."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.parallel import DistributedDataParallel

from . import processes
from .data import Split, normalize_images
from .graphs import CUDAGraphRunner
from .settings import Settings

_WARM_UP_FRACTION = 0.05  # of the cosine schedule


def create_autocast(settings: Settings, device: torch.device) -> torch.autocast:
    enabled = settings.precision != "float32"
    dtype = getattr(torch, settings.precision) if enabled else None
    # A cached cast would become stale inside a CUDA graph.
    return torch.autocast(device.type, dtype, enabled=enabled, cache_enabled=False)


class TrainingLoss(nn.Module):
    """Everything from uint8 images to the loss, in one module so that it compiles as one graph."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    def forward(
        self, images: Tensor, labels: Tensor, shifts: Tensor, loss_weight: Tensor, totals: Tensor
    ) -> Tensor:
        """Returns the weighted loss. Adds the loss, correct count and image count to `totals`."""
        if self.settings.shift:
            images = _shift_images(images, shifts, self.settings.shift)
        with create_autocast(self.settings, images.device):
            logits = self.model(normalize_images(images))
        loss = cross_entropy(logits.float(), labels, reduction="sum")
        correct_count = (logits.argmax(1) == labels).sum(dtype=torch.float32)
        image_count = torch.full_like(correct_count, len(labels))
        totals.addcmul_(
            torch.stack([loss.detach(), correct_count, image_count]), loss_weight.sign()
        )
        return loss * loss_weight


class Trainer:
    """The batch and learning rate of a step depend only on the settings and the step's index.

    `cuda_graphs` replays each step from a CUDA graph, if there is one process and it uses a GPU.
    `compile_model` compiles the model with its loss, once per batch size; `model` is not modified.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        train_split: Split,
        *,
        cuda_graphs: bool = True,
        compile_model: bool = False,
    ) -> None:
        self.model, self.settings, self.train_split = model, settings, train_split
        self.device = next(model.parameters()).device
        is_cuda, single_process = self.device.type == "cuda", processes.get_world_size() == 1
        loss_module = TrainingLoss(model, settings)
        if compile_model:
            loss_module.compile(fullgraph=True, dynamic=False)
        self.compute_loss = loss_module if single_process else DistributedDataParallel(loss_module)
        self.lr = torch.tensor(settings.lr, device=self.device)
        self.optimizer = torch.optim.AdamW(
            model.parameters(),
            self.lr,
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=is_cuda,
        )
        self.scaler = torch.amp.GradScaler(
            self.device.type, enabled=settings.precision == "float16"
        )
        self.totals = torch.zeros(3, device=self.device)
        self.steps_per_epoch = math.ceil(len(train_split) / settings.batch_size)
        self.run_step: Callable[..., None] = self._run_step
        if cuda_graphs and is_cuda and single_process:
            self.run_step = CUDAGraphRunner(self._run_step)

    def iterate_steps(self, epoch: int) -> Iterator[None]:
        """Trains one epoch, counted from 0, and yields after each step."""
        settings, rank, world_size = self.settings, processes.get_rank(), processes.get_world_size()
        generator = torch.Generator().manual_seed(hash((settings.seed, epoch)) % 2**63)
        order = torch.randperm(len(self.train_split), generator=generator)
        shifts = torch.randint(2 * settings.shift + 1, (len(order), 2), generator=generator)
        local_batches, step_scalars = [], []
        global_batches = torch.arange(len(order)).split(settings.batch_size)
        for step, batch in enumerate(global_batches, epoch * self.steps_per_epoch):
            # A rank with no image of a batch must still step, so it gets one with weight 0.
            has_images = len(batch) > rank
            local_batches.append(batch[rank::world_size] if has_images else batch[:1])
            loss_weight = world_size / len(batch) if has_images else 0.0
            step_scalars.append((self._get_learning_rate(step), loss_weight))
        batch_sizes = [len(batch) for batch in local_batches]
        local_indices = torch.cat(local_batches)
        self.model.train()
        self.totals.zero_()
        for (images, labels), batch_shifts, scalars in zip(
            self.train_split.iterate_batches(order[local_indices], batch_sizes),
            shifts[local_indices].to(self.device).split(batch_sizes),
            torch.tensor(step_scalars, device=self.device),
            strict=True,
        ):
            self.run_step(images, labels, batch_shifts, scalars)
            yield

    def _run_step(self, images: Tensor, labels: Tensor, shifts: Tensor, scalars: Tensor) -> None:
        learning_rate, loss_weight = scalars
        self.lr.copy_(learning_rate)
        loss = self.compute_loss(images, labels, shifts, loss_weight, self.totals)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def _get_learning_rate(self, step: int) -> float:
        if self.settings.schedule == "constant":
            return self.settings.lr
        progress = (step + 0.5) / (self.steps_per_epoch * self.settings.epochs)
        cosine_decay = (1 + math.cos(math.pi * progress)) / 2
        return self.settings.lr * min(progress / _WARM_UP_FRACTION, cosine_decay)

    def get_loss_and_accuracy(self) -> tuple[float, float]:
        """Returns the running means over the batches of this epoch so far."""
        totals = torch.stack(processes.all_gather(self.totals.cpu())).sum(0)
        loss, correct_count, image_count = totals.tolist()
        return loss / image_count, correct_count / image_count

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        # Keep the current param_groups: they depend on the device and reference self.lr.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        self.optimizer.param_groups[0]["lr"] = self.lr
        self.scaler.load_state_dict(state["scaler"])


def _shift_images(images: Tensor, shifts: Tensor, max_shift: int) -> Tensor:
    image_size = images.shape[-1]
    windows = pad(images, (max_shift,) * 4).unfold(2, image_size, 1).unfold(3, image_size, 1)
    return windows[torch.arange(len(images), device=images.device), :, shifts[:, 0], shifts[:, 1]]
