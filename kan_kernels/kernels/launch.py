"""The one place where a kernel is launched."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from triton import knobs

from ..utils.problem import KernelConfig
from ..utils.torch_modes import get_current_device_index, get_raw_stream
from .intrinsics import INTERPRETED, suppress_numpy_warnings

# Each is called with every Launch and its run-time arguments. Tests and reports append to it.
launch_observers: list[Callable[["Launch", tuple], None]] = []
# For the functions that build a Launch. Each batch size takes one entry.
cache_launch = lru_cache(maxsize=1024)


class Launch:
    """A kernel with its grid, sizes and constexprs bound. Call it with the leading arguments.

    It holds no tensor. After the first call it bypasses Triton's argument binding, which takes
    longer than most of these kernels. On the meta device it only notifies the observers.
    """

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        grid: tuple[int, ...],
        config: KernelConfig | None = None,
        **static_arguments: Any,
    ) -> None:
        self.kernel, self.device, self.config = kernel, device, config
        self.name: str = kernel.fn.__name__
        self.grid = (*grid, 1, 1)[:3]
        self.keywords = dict(static_arguments)
        if config is not None:
            self.keywords |= {
                "num_warps": config.num_warps,
                "num_stages": config.num_stages,
                "maxnreg": config.max_registers,
            }
        trailing_names = kernel.arg_names[len(kernel.arg_names) - len(static_arguments) :]
        self._trailing = tuple(static_arguments[name] for name in trailing_names)
        self._device_index = device.index if device.type == "cuda" else -1
        self._compiled: dict[tuple, Any] = {}

    def __call__(self, *arguments: Any) -> None:
        for observer in launch_observers:
            observer(self, arguments)
        key, index = tuple(_append_specialization([], arguments)), self._device_index
        compiled = self._compiled.get(key)
        if compiled is not None and index == get_current_device_index() and not _is_profiled():
            compiled.run(
                *self.grid, get_raw_stream(index), compiled.function, compiled.packed_metadata,
                None, None, None, *arguments, *self._trailing,
            )  # fmt: skip
        elif self.device.type != "meta":
            # Triton launches on the current device, whichever device the tensors are on.
            with torch.cuda.device(index), suppress_numpy_warnings():
                compiled = self.kernel[self.grid](*arguments, **self.keywords)
            if not INTERPRETED:
                self._compiled[key] = compiled


def _append_specialization(key: list, arguments: tuple) -> list:
    """At least what Triton specialises on: dtypes, alignment, integers and absent operands."""
    key.append(len(arguments))
    for argument in arguments:
        if argument is None or argument.__class__ is int:
            key.append(argument)
        elif isinstance(argument, tuple):
            _append_specialization(key, argument)
        else:
            key += (argument.dtype, argument.data_ptr() & 15)
    return key


def _is_profiled() -> bool:
    """Whether a profiler such as Proton has registered a hook, which only Triton's path calls."""
    hook = knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
