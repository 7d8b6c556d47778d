"""Which of PyTorch's modes is active. Every private name of PyTorch that we use is here."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

F = TypeVar("F", bound=Callable)


def is_transform_active() -> bool:
    """Whether a transform or an exporter is active that requires standard operators."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        # The public is_exporting() is also true under torch.compile on 2.11.
        or torch.compiler._is_exporting_flag
        or torch.jit.is_tracing()
    )


def is_backward_transformed(grad: Tensor) -> bool:
    """Whether this backward pass is itself being differentiated or batched."""
    if torch.compiler.is_compiling():
        return False
    return (
        torch.is_grad_enabled()
        or is_transform_active()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
    )


def can_skip_dispatcher(x: Tensor) -> bool:
    """Whether no tracer, tensor subclass or dispatch mode has to see this call."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and not x.is_meta
        and torch._C._len_torch_dispatch_stack() == 0
    )


def disable_autograd_dispatch() -> AbstractContextManager:
    """Skips autograd's dispatch keys. Unlike inference mode, it creates normal tensors."""
    return torch._C._AutoDispatchBelowADInplaceOrView()  # type: ignore[attr-defined]


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    device_type = device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return None
    return torch.get_autocast_dtype(device_type)


def disable_autocast(device: torch.device) -> AbstractContextManager:
    # Entered only when needed, since it leaves a node in an exported graph.
    if get_autocast_dtype(device) is None:
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def mark_constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import Dynamo and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_counting_flops() -> bool:
    if torch.compiler.is_compiling():
        return False
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def get_direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, for calls under no transform."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@mark_constant  # Dynamo guards on this setting
def is_tf32_enabled() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def get_raw_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def get_current_device_index() -> int:
    return torch._C._cuda_getDevice()
