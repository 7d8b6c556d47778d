"""The tensors of one call of a layer, and records with one field for each of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Operands(NamedTuple):
    x: Tensor  # (rows, in)
    weight: Tensor  # edge-wise (out, terms, in); dimension-wise (out, in)
    amplitude: Tensor | None  # dimension-wise only: (terms, in)
    base_weight: Tensor | None  # edge-wise (out, in); dimension-wise (in,)
    bias: Tensor | None  # (out,)
    mask: Tensor | None  # (out, in), boolean, False where an edge is pruned
    parameters: Sequence[Tensor]  # of the basis, each (its rows, in or 1)


class PerOperand(NamedTuple, Generic[T]):
    """One value for each field of `Operands`."""

    x: T
    weight: T
    amplitude: T
    base_weight: T
    bias: T
    mask: T
    parameters: Sequence[T]


Required = PerOperand[bool]  # whether the caller requires each gradient
Gradients = PerOperand[Tensor | None]  # None where the gradient is not required

Record = TypeVar("Record", Operands, PerOperand)
_FIELD_COUNT = len(Operands._fields) - 1


def flatten_record(record: Operands | PerOperand) -> list[Any]:
    """Autograd and custom operators take flat lists."""
    return [*record[:_FIELD_COUNT], *record.parameters]


def unflatten_record(record_type: type[Record], values: Sequence[Any]) -> Record:
    return record_type(*values[:_FIELD_COUNT], tuple(values[_FIELD_COUNT:]))  # type: ignore[call-arg]


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # a no-op `to` still dispatches


def apply_mask(weight: Tensor, mask: Tensor | None) -> Tensor:
    """Zeroes the pruned edges of an (out, in) or (out, terms, in) tensor."""
    if mask is None:
        return weight
    return torch.where(mask if weight.dim() == 2 else mask[:, None], weight, 0)
