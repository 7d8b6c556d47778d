"""The convolution as an autograd Function, and as two opaque operators for tracers."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..backends import conv_blocks
from ..backends.conv_planner import ConvPlan
from ..backends.conv_reference import evaluate_convolution
from ..backends.plan import Constraints
from ..bases import Basis
from ..bases.identity import decode_basis
from ..utils.conv_geometry import Geometry, allocate_batch
from ..utils.operands import Operands, PerOperand, flatten_record, unflatten_record
from ..utils.torch_modes import can_skip_dispatcher, disable_autocast, is_backward_transformed
from .conv_signature import get_conv_plan
from .execution import allocate_gradients, differentiate_formula, scatter_gradients
from .linear_operators import decode_description


@cache
def _import_expansion(path: str) -> type[conv_blocks.Expansion]:
    return import_module(f"..backends.conv_{path}", __package__).BlockExpansion


def run_forward(plan: ConvPlan, basis: Basis, operands: Operands) -> Tensor:
    if not plan.blocks:
        return _allocate_output(operands, plan.geometry, plan.problem.dtype)
    with disable_autocast(plan.problem.device):
        return conv_blocks.forward(_import_expansion(plan.path), plan, basis, operands)


def _run_backward(
    plan: ConvPlan, basis: Basis, tensors: Sequence[Any], grad_y: Tensor, flags: Sequence[bool]
) -> list[Tensor]:
    """The required gradients alone."""
    if not plan.blocks:
        return [t.zero_() for t in _allocate_gradients(tensors, flags, plan.geometry)]
    operands, required = unflatten_record(Operands, tensors), unflatten_record(PerOperand, flags)
    expansion_type = _import_expansion(plan.path)
    with disable_autocast(plan.problem.device):
        gradients = conv_blocks.backward(expansion_type, plan, basis, operands, grad_y, required)
    return [gradient for gradient in flatten_record(gradients) if gradient is not None]


def _allocate_output(operands: Operands, geometry: Geometry, dtype: torch.dtype) -> Tensor:
    shape = geometry.get_output_shape(operands.x.shape, operands.weight.shape)
    return allocate_batch(operands.x, shape, dtype, geometry)


def _allocate_gradients(
    tensors: Sequence[Any], flags: Sequence[bool], geometry: Geometry
) -> list[Tensor]:
    x, gradients = tensors[0], allocate_gradients(tensors[1:], flags[1:])
    return [allocate_batch(x, x.shape, x.dtype, geometry), *gradients] if flags[0] else gradients


def _differentiate_convolution(
    basis: Basis,
    activation: str | None,
    geometry: Geometry,
    tensors: Sequence[Any],
    grad_y: Tensor,
    flags: Sequence[bool],
) -> list[Tensor | None]:
    def evaluate(views: list[Any]) -> Tensor:
        operands = unflatten_record(Operands, views)
        return evaluate_convolution(basis, activation, operands, geometry, grad_y.dtype)

    return differentiate_formula(evaluate, tensors, grad_y, flags)


class ConvFunction(torch.autograd.Function):
    """Keeps only the input and the parameters for backward."""

    @staticmethod
    def forward(ctx: Any, call: tuple[ConvPlan, Basis, Operands], *tensors: Any) -> Tensor:
        ctx.call = call[:2]
        ctx.save_for_backward(*tensors)
        return run_forward(*call)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (plan, basis), flags = ctx.call, ctx.needs_input_grad[1:]
        arguments = (ctx.saved_tensors, grad_y, flags)
        if is_backward_transformed(grad_y) or not can_skip_dispatcher(grad_y):
            activation = plan.problem.activation
            return None, *_differentiate_convolution(basis, activation, plan.geometry, *arguments)
        return None, *scatter_gradients(_run_backward(plan, basis, *arguments), flags)


def encode_geometry(geometry: Geometry) -> list[int]:
    """An operator's schema has no records."""
    sizes = [size for field in geometry[:4] for size in field]
    return [*sizes, geometry.groups, int(geometry.is_channels_last)]


def _decode_geometry(values: Sequence[int]) -> Geometry:
    count = (len(values) - 2) // 4
    fields: Any = [tuple(values[index * count : (index + 1) * count]) for index in range(4)]
    return Geometry(*fields, values[-2], bool(values[-1]))  # type: ignore[call-arg]


def _get_plan(
    tensors: Sequence[Any], text: str, geometry: Sequence[int], dtype: torch.dtype
) -> tuple[ConvPlan, Basis]:
    description = decode_description(text)
    basis, constraints = decode_basis(description.basis_key), Constraints(*description[-2:])
    # The gradient flags of the operator's arguments are not those of the call.
    operands = unflatten_record(Operands, [t if t is None else t.detach() for t in tensors])
    arguments = (description.activation, operands, _decode_geometry(geometry), dtype, constraints)
    return get_conv_plan(basis, *arguments), basis


@torch.library.custom_op("kan_kernels::conv_forward", mutates_args=())
def forward_op(
    tensors: Sequence[Tensor | None], description: str, geometry: Sequence[int], dtype: torch.dtype
) -> Tensor:
    plan, basis = _get_plan(tensors, description, geometry, dtype)
    return run_forward(plan, basis, unflatten_record(Operands, tensors))


@torch.library.custom_op("kan_kernels::conv_backward", mutates_args=())
def backward_op(
    grad_y: Tensor,
    tensors: Sequence[Tensor | None],
    flags: Sequence[bool],
    description: str,
    geometry: Sequence[int],
) -> list[Tensor]:
    plan, basis = _get_plan(tensors, description, geometry, grad_y.dtype)
    return _run_backward(plan, basis, tensors, grad_y, flags)


forward_op.register_fake(
    lambda tensors, _, geometry, dtype: _allocate_output(
        unflatten_record(Operands, tensors), _decode_geometry(geometry), dtype
    )
)
backward_op.register_fake(
    lambda grad_y, tensors, flags, _, geometry: _allocate_gradients(
        tensors, flags, _decode_geometry(geometry)
    )
)


class TracedConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, description: str, geometry: list[int], dtype: torch.dtype, *tensors: Any
    ) -> Tensor:
        ctx.description, ctx.geometry = description, geometry
        ctx.save_for_backward(*tensors)
        return forward_op(list(tensors), description, geometry, dtype)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tensors, flags = list(ctx.saved_tensors), list(ctx.needs_input_grad[3:])
        if is_backward_transformed(grad_y):
            description, geometry = (
                decode_description(ctx.description),
                _decode_geometry(ctx.geometry),
            )
            call = (decode_basis(description.basis_key), description.activation, geometry)
            return None, None, None, *_differentiate_convolution(*call, tensors, grad_y, flags)
        gradients = backward_op(grad_y, tensors, flags, ctx.description, ctx.geometry)
        return None, None, None, *scatter_gradients(gradients, flags)
