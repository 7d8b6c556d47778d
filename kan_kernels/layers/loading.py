"""Validation of a state_dict before any tensor of the layer is written."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..numerics.initialization import get_basis_shapes
from ..utils.parameters import has_values, is_distributed
from .basis_state import BasisState


def find_load_errors(
    state: Mapping[str, Any],
    prefix: str,
    current: Mapping[str, Tensor],
    shapes: Mapping[str, tuple[int, ...]],
    assign: bool,
) -> list[str]:
    """The reasons why PyTorch would fail to load `state` into `current`, resized to `shapes`."""
    errors = []
    for name, tensor in current.items():
        key = prefix + name
        if key not in state:
            continue
        value, shape = state[key], tuple(shapes.get(name, tensor.shape))
        if not isinstance(value, Tensor):
            errors.append(f"expected {key} to be a tensor, got {type(value).__name__}")
        elif value.is_nested or value.layout != tensor.layout or value.is_quantized:
            errors.append(f"expected {key} to be a dense, unquantized tensor")
        elif value.shape != shape:
            errors.append(f"size mismatch for {key}: expected {shape}, got {tuple(value.shape)}")
        elif value.is_complex() or (
            assign and tensor.is_floating_point() > value.is_floating_point()
        ):
            errors.append(f"expected {key} of dtype {tensor.dtype}, got {value.dtype}")
        elif not assign and value.is_meta and not tensor.is_meta:
            errors.append(f"expected {key} to have values, got a tensor on the meta device")
        elif not assign and is_distributed(value) != is_distributed(tensor):
            errors.append(f"expected {key} of type {type(tensor)}, got {type(value)}")
    return errors


def check_basis_shapes(
    basis: BasisState, terms: int, state: Mapping[str, Any], prefix: str
) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the basis tensors for `terms`, and requires `state` to have them."""
    description = basis.description
    if terms != description.terms:
        description = description.with_terms(terms)
    shapes = get_basis_shapes(description, basis.in_features)
    for name, shape in shapes.items():
        actual = state[f"{prefix}basis.{name}"].shape
        if actual != shape or description.terms != terms:
            raise ValueError(
                f"expected {prefix}basis.{name} of shape {tuple(shape)} for {description} and "
                f"{terms} stored terms, got {tuple(actual)}"
            )
    return {f"basis.{name}": shape for name, shape in shapes.items()}


def convert_basis_tensors(
    basis: BasisState, state: dict[str, Any], prefix: str, assign: bool
) -> None:
    """Casts the stored basis tensors to the dtypes that they will have, and validates them."""
    tensors, keys = [], [f"{prefix}basis.{name}" for name in basis.names]
    for name, key, current in zip(basis.names, keys, basis.tensors(), strict=True):
        if key in state and not assign:
            state[key] = state[key].to(current.dtype)
        elif key in state and name in basis._buffers:
            state[key] = state[key].to(torch.promote_types(state[key].dtype, torch.float32))
        tensors.append(state.get(key, current))
    if any(key in state for key in keys) and all(map(has_values, tensors)):
        basis.description.check_parameters(*[tensor.detach() for tensor in tensors])


def check_keys(state: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Raises the error of a strict load, which PyTorch raises only after it has written."""
    differences = {
        "Missing": [key for key in current if key not in state],
        "Unexpected": [key for key in state if key not in current],
    }
    errors = [f"{kind} key(s) in state_dict: {keys}." for kind, keys in differences.items() if keys]
    if errors:
        raise RuntimeError(" ".join(errors))
