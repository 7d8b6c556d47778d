"""Validation and splitting of the tables that models are fitted to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MIN_ROW_COUNT = 8


def convert_table(name: str, values: Any, column_count: int | None = None) -> Tensor:
    """A finite floating-point tensor (rows, columns) from a tensor, array, data frame or list."""
    try:
        if not isinstance(values, Tensor) and hasattr(values, "__array__"):
            array = values.__array__()
            # The copy has positive strides and is writable, as PyTorch requires.
            values = array.astype(float) if array.dtype == object else array.copy()
        dtype = torch.float64 if isinstance(values, list | tuple) else None
        table = torch.as_tensor(values, dtype=dtype).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"expected {name} to be a table of numbers: {error}") from error
    if table.is_complex():
        raise ValueError(f"expected {name} to be real, got {table.dtype}")
    table = table if table.is_floating_point() else table.double()
    shape, table = tuple(table.shape), table[:, None] if table.dim() == 1 else table
    if table.dim() != 2 or table.numel() == 0 or column_count not in (None, table.shape[1]):
        expected = f"(rows, {column_count or 'columns'})"
        raise ValueError(f"expected {name} of shape {expected}, and not empty, got {shape}")
    if not table.isfinite().all():
        row, column = (~table.isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"expected {name} to be finite, without NaN or inf, got {table[row, column].item()} "
            f"in row {row}, column {column}"
        )
    return table


def check_row_counts(x: Tensor, y: Tensor, minimum: int = MIN_ROW_COUNT) -> None:
    if len(x) != len(y):
        raise ValueError(f"expected x and y with equal numbers of rows, got {len(x)} and {len(y)}")
    if len(x) < minimum:
        raise ValueError(f"expected at least {minimum} rows, got {len(x)}")


def split_rows(
    row_count: int, fraction: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Shuffled indices of the training rows and of the held-out rows."""
    if not 0 <= fraction < 1:
        raise ValueError(f"expected validation_fraction in [0, 1), got {fraction}")
    held_out_count = min(max(round(fraction * row_count), fraction > 0), row_count - 2)
    indices = torch.randperm(row_count, generator=generator, device="cpu")
    return indices[held_out_count:], indices[:held_out_count]


def compute_moments(table: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation in float64. A constant column's deviation is 0."""
    table = table.double()
    size = table.abs().amax(0).clamp(min=1e-300)  # keeps the squares in range
    deviation, mean = torch.std_mean(table / size, 0, correction=0)
    return mean * size, torch.where(deviation > 1e-14, deviation * size, 0)


def get_feature_names(x: Any, names: Sequence[str] | None, count: int) -> list[str]:
    """The given names, or else a data frame's column names, or else x0, x1, …"""
    if names is None:
        columns = list(getattr(x, "columns", ()))
        is_named = len(set(columns)) == count and all(isinstance(name, str) for name in columns)
        return columns if is_named else [f"x{index}" for index in range(count)]
    result = [] if isinstance(names, str) else list(names)
    is_text = all(isinstance(name, str) and name for name in result)
    if not is_text or len(result) != count or len(set(result)) != count:
        raise ValueError(f"expected feature_names to be {count} distinct strings, got {names!r}")
    return list(map(str, result))
