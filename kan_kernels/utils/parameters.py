"""Writing to the parameters and buffers of a module."""

from functools import cache

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor takes a second


def has_values(tensor: Tensor) -> bool:
    """Whether all the values of `tensor` can be read in this process."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def distribute_like(tensor: Tensor, value: Tensor) -> Tensor:
    """`value` with the shape, device and dtype of `tensor`, and its sharding under FSDP."""
    value = value.to(tensor.device, tensor.dtype).expand(tensor.shape)
    if not is_distributed(tensor):
        return value
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(tensor, DTensor)
    return distribute_tensor(value.contiguous(), tensor.device_mesh, tensor.placements)


@torch.no_grad()
def assign_parameter(parameter: Tensor, value: Tensor, *, reallocate: bool = False) -> None:
    """Gives a parameter or buffer the values and shape of `value`, and keeps the object.

    With a new shape or `reallocate` it gets new storage, so earlier views keep their values.
    """
    if parameter.shape != value.shape:
        _register_optimizer_check()
        vars(parameter)["_previous_shapes"] = (
            *_get_previous_shapes(parameter),
            (*parameter.shape,),
        )
    if reallocate or parameter.shape != value.shape:
        storage = parameter.new_empty(value.shape)
        parameter.grad = None
        # Only a change of dtype discards the gradient accumulator, which records the old shape.
        parameter.data = parameter.new_empty(0, dtype=torch.complex64)
        parameter.data = storage
    parameter.copy_(distribute_like(parameter, value))


def _get_previous_shapes(parameter: Tensor) -> tuple[tuple[int, ...], ...]:
    return getattr(parameter, "_previous_shapes", ())


@cache
def _register_optimizer_check() -> None:
    # A parameter does not know its optimizers, so the hook has to be global.
    register_optimizer_step_pre_hook(_check_optimizer_state)


def _check_optimizer_state(optimizer: Optimizer, *_: object) -> None:
    """Fused optimizers do not compare shapes, and would write outside state of an old shape."""
    for parameter, state in optimizer.state.items():
        for shape in _get_previous_shapes(parameter):
            if shape != parameter.shape and any(
                isinstance(value, Tensor) and value.shape == shape for value in state.values()
            ):
                raise RuntimeError(
                    f"{type(optimizer).__name__} holds state of shape {shape} for a parameter that "
                    f"now has shape {tuple(parameter.shape)}: build a new optimizer after "
                    "refine, drop_terms, or loading another number of terms"
                )
