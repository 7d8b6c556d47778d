"""The module that holds the tensors of a basis for one layer."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..bases import Basis
from ..numerics.initialization import get_basis_shapes, make_basis_parameters
from ..utils.parameters import assign_parameter
from .huggingface import is_loaded_by_transformers


class BasisState(nn.Module):
    """Learned tensors are parameters in the layer's dtype; others are buffers, never in half.

    Attributes:
        description: the basis object.
        names: the names of its tensors, in the order of `description.initial_parameters`.
    """

    def __init__(
        self, description: Basis, in_features: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.description, self.in_features = description, in_features
        shapes = get_basis_shapes(description, in_features)
        self.names = tuple(shapes)
        for name, shape in shapes.items():
            if name in description.learned and name not in description.fixed:
                empty = torch.empty(shape, device=device, dtype=dtype)
                self.register_parameter(name, nn.Parameter(empty))
            else:
                buffer_dtype = torch.promote_types(dtype, torch.float32)
                self.register_buffer(name, torch.empty(shape, device=device, dtype=buffer_dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, value in make_basis_parameters(self.description, self.in_features).items():
            if not is_loaded_by_transformers(getattr(self, name)):
                assign_parameter(getattr(self, name), value)

    def forward(self, x: Tensor | None = None) -> list[Tensor]:
        """Returns the tensors. Offloading libraries fetch them only when this module is called.

        The layer's input x is passed only because profiling hooks expect an argument.
        """
        return self.tensors()

    def tensors(self) -> list[Tensor]:
        return get_tensors(self, self.names)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> BasisState:
        originals = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, original in originals.items():
            converted = getattr(self, name)
            if converted.dtype.itemsize < 4 and converted.dtype != original.dtype:
                setattr(self, name, original.to(converted.device, torch.float32))
        return self

    def extra_repr(self) -> str:
        return repr(self.description)


def get_tensors(module: nn.Module, names: tuple[str, ...]) -> list:
    """`getattr` for each name, without the microsecond that `nn.Module.__getattr__` takes."""
    stored = {**module._parameters, **module._buffers}
    return [stored[name] if name in stored else getattr(module, name) for name in names]
