"""A call of the group-rational activation, under any of PyTorch's modes."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..backends import rational
from ..backends.constraints import get_constraints
from ..backends.plan import Constraints
from ..backends.planner import requires_triton
from ..backends.rational import DENOMINATOR_SIZE, NUMERATOR_SIZE, evaluate_rational
from ..utils.torch_modes import (
    can_skip_dispatcher,
    get_direct_apply,
    is_backward_transformed,
    is_transform_active,
    mark_constant,
)
from ..utils.validation import MAX_FEATURES, check_input_type
from .execution import allocate_gradients, apply_nested, differentiate_formula, scatter_gradients
from .signature import check_tensor, get_device_unsupported_reason


@cache
def _import_kernels() -> Any:
    return import_module("..kernels.rational", __package__)


def _run_forward(x: Tensor, numerator: Tensor, denominator: Tensor, uses_kernels: bool) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape)
    tensors = x.contiguous(), numerator.contiguous(), denominator.contiguous()
    if uses_kernels:
        return _import_kernels().launch_rational_forward(*tensors, rational.get_limit(x.dtype))
    return rational.forward(*tensors)


def _run_backward(
    grad_y: Tensor, tensors: Sequence[Tensor], flags: Sequence[bool], uses_kernels: bool
) -> list[Tensor]:
    if grad_y.numel() == 0:
        return [gradient.zero_() for gradient in allocate_gradients(tensors, flags)]
    arguments = [tensor.contiguous() for tensor in tensors], grad_y.contiguous(), flags
    if uses_kernels:
        limit = rational.get_limit(grad_y.dtype)
        gradients = _import_kernels().launch_rational_backward(*arguments, limit)
    else:
        gradients = rational.backward(*arguments)
    return [gradient for gradient in gradients if gradient is not None]


forward_op = torch.library.custom_op("kan_kernels::rational_forward", _run_forward, mutates_args=())
backward_op = torch.library.custom_op(
    "kan_kernels::rational_backward", _run_backward, mutates_args=()
)
forward_op.register_fake(lambda x, *_: x.new_empty(x.shape))
backward_op.register_fake(lambda grad_y, tensors, flags, _: allocate_gradients(tensors, flags))


def _evaluate_formula(tensors: Sequence[Tensor]) -> Tensor:
    return evaluate_rational(*tensors)


class RationalFunction(torch.autograd.Function):
    """Keeps only the input and the coefficients for backward."""

    @staticmethod
    def forward(
        ctx: Any, uses_kernels: bool, x: Tensor, numerator: Tensor, denominator: Tensor
    ) -> Tensor:
        ctx.uses_kernels = uses_kernels
        ctx.save_for_backward(x, numerator, denominator)
        run = _run_forward if can_skip_dispatcher(x) else forward_op
        return run(x, numerator, denominator, uses_kernels)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tensors, flags = list(ctx.saved_tensors), list(ctx.needs_input_grad[1:])
        if is_backward_transformed(grad_y):
            return None, *differentiate_formula(_evaluate_formula, tensors, grad_y, flags)
        run = _run_backward if can_skip_dispatcher(grad_y) else backward_op
        return None, *scatter_gradients(run(grad_y, tensors, flags, ctx.uses_kernels), flags)


_apply_function = get_direct_apply(RationalFunction)


@cache
def _select_backend(device: torch.device, dtype: torch.dtype, constraints: Constraints) -> str:
    reason = get_device_unsupported_reason(device, dtype, constraints)
    if reason is not None and requires_triton(constraints):
        raise RuntimeError(f"the Triton backend cannot run: {reason}")
    return "triton" if reason is None else "torch"


@mark_constant  # so its arguments are plain values
def get_rational_backend(
    device: torch.device, dtype: torch.dtype, backend: str, path: str | None
) -> str:
    return _select_backend(device, dtype, Constraints(backend, path))


def apply_rational(x: Tensor, numerator: Tensor, denominator: Tensor) -> Tensor:
    if not torch.jit.is_tracing():  # where sizes are tensors
        _check_operands(x, numerator, denominator)
    if x.is_nested:
        return apply_nested(lambda rows: apply_rational(rows, numerator, denominator), x)
    if is_transform_active() or x.is_meta:
        return evaluate_rational(x, numerator, denominator)
    constraints = get_constraints()
    backend = get_rational_backend(x.device, x.dtype, constraints.backend, constraints.path)
    if can_skip_dispatcher(x):
        return _apply_function(backend == "triton", x, numerator, denominator)
    if backend == "triton":
        return RationalFunction.apply(True, x, numerator, denominator)
    return evaluate_rational(x, numerator, denominator)


def _check_operands(x: Tensor, numerator: Tensor, denominator: Tensor) -> None:
    check_input_type(x, denominator)
    device = denominator.device
    groups = max(1, denominator.shape[0]) if denominator.dim() else 1
    check_tensor("denominator", denominator, [(groups, DENOMINATOR_SIZE)], device)
    check_tensor("numerator", numerator, [(1, NUMERATOR_SIZE), (groups, NUMERATOR_SIZE)], device)
    width = x.size(-1) if x.dim() else 0
    if not 0 < width <= MAX_FEATURES or width % groups:
        raise ValueError(
            f"expected input with 1 to {MAX_FEATURES:,} features, a multiple of groups={groups}, "
            f"got {width}"
        )
