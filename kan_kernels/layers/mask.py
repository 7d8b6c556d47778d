"""The pruning mask of a layer: boolean for users, but int8 in `buffers()`.

Weight averaging does arithmetic on every buffer. On booleans, subtraction raises an error and a
weighted sum is a logical or, which would undo pruning. On integers, any average below 1 truncates
to 0, so the averaged model is pruned along with its source.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy


class MaskedModule(nn.Module):
    @property
    def mask(self) -> Tensor:
        stored: Any = self._buffers.get("mask")
        if stored is None:
            raise AttributeError("mask")
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return stored != 0  # exporters do not support a view with another dtype
        return stored.view(torch.bool) if stored.itemsize == 1 else stored != 0

    @mask.setter
    def mask(self, value: Tensor) -> None:
        self.register_buffer("mask", value)  # as nn.Module.__setattr__ does

    def _get_mask(self, x: Tensor) -> Tensor:
        """`mask`, for a call on x. FX records a buffer by name only if it gets that very object."""
        return self._buffers["mask"] if isinstance(x, Proxy) else self.mask  # type: ignore[return-value]

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name == "mask" and isinstance(tensor, Tensor) and tensor.dtype != torch.int8:
            attributes, tensor = vars(tensor), tensor.bool().view(torch.int8)
            vars(tensor).update(attributes)  # transformers marks the tensors that it has loaded
        super().register_buffer(name, tensor, persistent)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not keep_vars:
            state[prefix + "mask"] = self.mask

    def __getstate__(self) -> dict[str, Any]:
        # torch.save refuses one storage under two dtypes, as in a model beside its state_dict.
        mask = None if self.mask is None else self.mask.clone()
        return super().__getstate__() | {"_buffers": self._buffers | {"mask": mask}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.register_buffer("mask", self._buffers["mask"])
