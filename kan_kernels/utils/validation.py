"""The sizes that a layer accepts. The kernels' 32-bit offsets within a tile rely on them."""

import math
from numbers import Integral

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_FEATURES = 2**20
MAX_TERMS = 2**14
MAX_WEIGHTS = 2_000_000_000  # under 2³¹, leaving a margin for the extra rows of knots


def check_size(name: str, value: object, maximum: int, minimum: int = 1) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not minimum <= int(value) <= maximum
    ):
        raise ValueError(
            f"expected {name} to be an integer from {minimum} to {maximum:,}, got {value!r}"
        )


def check_weight_count(*shape: int) -> None:
    if math.prod(map(int, shape)) > MAX_WEIGHTS:
        raise ValueError(f"expected at most {MAX_WEIGHTS:,} weights in a tensor, got shape {shape}")


def parse_range(value: tuple[float, float]) -> tuple[float, float]:
    if len(value) != 2 or not -math.inf < value[0] < value[1] < math.inf:
        raise ValueError(f"expected grid_range to be finite (low, high), low < high, got {value!r}")
    return float(value[0]), float(value[1])


def check_input(x: Tensor, weight: Tensor) -> None:
    check_input_type(x, weight)
    if x.dim() == 0 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(f"expected input of shape (..., {weight.shape[-1]}), got {tuple(x.shape)}")


def check_input_type(x: Tensor, weight: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise ValueError(f"expected a tensor as input, got {type(x).__name__}")
    if x.device != weight.device:
        raise ValueError(f"expected input on the layer's device {weight.device}, got {x.device}")
    if x.dtype not in FLOAT_DTYPES:
        raise ValueError(f"expected floating-point input ({weight.dtype}), got {x.dtype}")


def check_sample(rows: Tensor) -> None:
    """Requires a sample of shape (rows, features) to be finite and not empty."""
    if len(rows) == 0:
        raise ValueError("expected a sample with at least one row, got none")
    if not rows.isfinite().all():
        row, feature = (~rows.isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"expected a finite sample, without NaN or inf, got {rows[row, feature].item()} "
            f"in row {row}, feature {feature}"
        )


def check_threshold(threshold: float) -> None:
    if not threshold >= 0:
        raise ValueError(f"expected a threshold of at least 0, got {threshold}")
