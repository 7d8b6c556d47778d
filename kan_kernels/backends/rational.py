"""The group-rational activation in PyTorch: a differentiable formula, and passes over blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..utils.operands import cast

NUMERATOR_SIZE, DENOMINATOR_SIZE = 6, 4
_CPU_BLOCK_VALUES = 2**16  # for each thread; with their temporaries they stay in its cache
_ACCELERATOR_BLOCK_VALUES = 2**24


def get_limit(dtype: torch.dtype) -> float:
    """Beyond this |x| the result grows in proportion to x, since x⁵ would overflow."""
    return 2.0**190 if dtype == torch.float64 else 2.0**22


def evaluate_rational(x: Tensor, numerator: Tensor, denominator: Tensor) -> Tensor:
    """x is (*, features), numerator (1 or groups, 6) and denominator (groups, 4)."""
    dtype, limit = torch.promote_types(x.dtype, torch.float32), get_limit(x.dtype)
    groups = denominator.shape[0]
    values = cast(x, dtype).reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    u = values.clamp(-limit, limit)
    a, b = cast(numerator, dtype), _take_absolute(cast(denominator, dtype))
    ratio = _evaluate_polynomial(a, u) / _evaluate_denominator(b, _take_absolute(u))
    scale = torch.where(u == values, 1.0, values.abs() / limit)
    return cast(_saturate(ratio * scale, x.dtype), x.dtype).flatten(-2)


def forward(x: Tensor, numerator: Tensor, denominator: Tensor) -> Tensor:
    """The result of `evaluate_rational` for contiguous x, without autograd."""
    y, (a, b) = torch.empty_like(x), _prepare_coefficients(x, numerator, denominator)
    for x_block, y_block in _split_blocks(len(b), x, y):
        u, magnitude, scale = _clamp_block(x_block)
        ratio = _evaluate_polynomial(a, u).div_(_evaluate_denominator(b, magnitude))
        y_block.copy_(_saturate(ratio.mul_(scale), x.dtype))
    return y


def backward(
    tensors: Sequence[Tensor], grad_y: Tensor, flags: Sequence[bool]
) -> list[Tensor | None]:
    """The gradient of each of x, numerator and denominator whose flag is set."""
    x, numerator, denominator = tensors
    a, b = _prepare_coefficients(x, numerator, denominator)
    degrees = torch.arange(1, NUMERATOR_SIZE, device=x.device)
    a_slope, b_slope = a[:, 1:] * degrees, b * degrees[:DENOMINATOR_SIZE]
    grad_x = torch.empty_like(x) if flags[0] else grad_y
    grad_a, grad_b = b.new_zeros(len(b), NUMERATOR_SIZE), torch.zeros_like(b)
    for x_block, grad, grad_x_block in _split_blocks(len(b), x, grad_y, grad_x):
        u, magnitude, scale = _clamp_block(x_block)
        q = _evaluate_denominator(b, magnitude)
        ratio = _evaluate_polynomial(a, u).div_(q)
        if x.dtype == torch.float16:
            grad = grad.masked_fill(ratio.abs() > torch.finfo(x.dtype).max, 0)
        if flags[0]:
            signed_ratio = u.sign().add_(0.5).sign_().mul_(ratio)  # faster than `where`
            slope = _evaluate_polynomial(a_slope, u)
            slope.addcmul_(signed_ratio, _evaluate_polynomial(b_slope, magnitude), value=-1).div_(q)
            slope.lerp_(signed_ratio.div_(get_limit(x.dtype)), (scale - 1).sign_())
            grad_x_block.copy_(slope.mul_(grad))
        weight = scale.mul_(grad).div_(q)
        if flags[2]:
            _add_moments(grad_b, ratio.mul_(weight).mul_(magnitude), magnitude)
        if flags[1]:
            _add_moments(grad_a, weight, u)
    grad_a, grad_b = grad_a.sum_to_size(a.shape), torch.where(denominator < 0, grad_b, -grad_b)
    results = zip((grad_x, grad_a, grad_b), tensors, flags, strict=True)
    return [cast(gradient, tensor.dtype) if flag else None for gradient, tensor, flag in results]


def _prepare_coefficients(x: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return cast(a, dtype), cast(b, dtype).abs()


def _split_blocks(groups: int, *tensors: Tensor) -> zip:
    """Each block is (rows, groups, features of a group)."""
    x = tensors[0]
    size = _CPU_BLOCK_VALUES * torch.get_num_threads() if x.is_cpu else _ACCELERATOR_BLOCK_VALUES
    shape, block_rows = (-1, groups, x.shape[-1] // groups), max(1, size // x.shape[-1])
    return zip(*(tensor.view(shape).split(block_rows) for tensor in tensors), strict=True)


def _clamp_block(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x within the limit, its absolute value, and the factor that extends the result."""
    values, limit = cast(x, torch.promote_types(x.dtype, torch.float32)), get_limit(x.dtype)
    u = values.clamp(-limit, limit)
    return u, u.abs(), values.abs().mul_(1 / limit).clamp_(min=1)


def _add_moments(totals: Tensor, weight: Tensor, x: Tensor) -> None:
    """totals[group, k] += Σ weight · xᵏ. It overwrites `weight`."""
    for degree, total in enumerate(totals.unbind(1)):
        total += (weight.mul_(x) if degree else weight).sum(0).sum(1)


def _take_absolute(x: Tensor) -> Tensor:
    """Its derivative at 0 is 1. With that of `abs`, a coefficient of 0 would never change."""
    return torch.where(x < 0, -x, x)


def _saturate(y: Tensor, dtype: torch.dtype) -> Tensor:
    return y.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max) if dtype == torch.float16 else y


def _evaluate_denominator(b: Tensor, magnitude: Tensor) -> Tensor:
    return _evaluate_polynomial(torch.nn.functional.pad(b, (1, 0), value=1.0), magnitude)


def _evaluate_polynomial(coefficients: Tensor, x: Tensor) -> Tensor:
    """`coefficients` is (1 or groups, degree + 1), and x is (*, groups, features of a group)."""
    # A CPU vectorises `addcmul` only if at most one operand has a stride of 0 along the features.
    columns = coefficients.T[..., None].expand(-1, *x.shape[-2:]).contiguous()
    *lower, result = columns.unbind()
    for coefficient in reversed(lower):
        result = torch.addcmul(coefficient, result, x)
    return result
