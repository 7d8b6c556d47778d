"""The linear layers as two opaque operators, for torch.compile and other tracers.

One autograd Function joins them. `register_autograd` alone would give silent zeros in forward mode,
and `triton_op` cannot carry the jit functions of a basis. The layer's description travels as a
string of its content, so a saved graph runs in another process.
"""

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import reference
from ..backends.plan import Constraints, Plan
from ..bases import Basis
from ..bases.identity import decode_basis
from ..utils.operands import Operands, unflatten_record
from ..utils.torch_modes import is_backward_transformed, mark_constant
from .execution import (
    allocate_gradients,
    differentiate_formula,
    run_backward,
    run_forward,
    scatter_gradients,
)
from .signature import get_plan


class Description(NamedTuple):
    """The choices of a forward pass, which its backward pass repeats."""

    form: str
    basis_key: str
    activation: str
    allow_tf32: bool
    backend: str
    path: str | None


@mark_constant
def encode_description(*fields: object) -> str:
    return repr(fields)


@lru_cache(maxsize=256)
def decode_description(text: str) -> Description:
    return Description(*ast.literal_eval(text))


def _get_plan(tensors: Sequence[Any], text: str, dtype: torch.dtype) -> tuple[Plan, Basis]:
    form, basis_key, activation, allow_tf32, backend, path = decode_description(text)
    basis, operands = decode_basis(basis_key), unflatten_record(Operands, tensors)
    # The gradient flags of the operator's arguments are not those of the call.
    operands = operands._replace(parameters=[tensor.detach() for tensor in operands.parameters])
    constraints = Constraints(backend, path)
    return get_plan(form, basis, activation, operands, dtype, allow_tf32, constraints), basis


def _make_dense(tensors: Sequence[Any]) -> list[Any]:
    return [tensors[0].contiguous(), *tensors[1:]]  # a compiler may choose the strides of x


@torch.library.custom_op("kan_kernels::forward", mutates_args=())
def forward_op(tensors: Sequence[Tensor | None], description: str, dtype: torch.dtype) -> Tensor:
    plan, basis = _get_plan(tensors, description, dtype)
    return run_forward(plan, basis, unflatten_record(Operands, _make_dense(tensors)))


@torch.library.custom_op("kan_kernels::backward", mutates_args=())
def backward_op(
    grad_y: Tensor, tensors: Sequence[Tensor | None], flags: Sequence[bool], description: str
) -> list[Tensor]:
    plan, basis = _get_plan(tensors, description, grad_y.dtype)
    gradients = run_backward(plan, basis, _make_dense(tensors), grad_y, flags)
    return [gradient for gradient in gradients if gradient is not None]


@forward_op.register_fake
def _allocate_output(tensors: Sequence[Any], description: str, dtype: torch.dtype) -> Tensor:
    operands = unflatten_record(Operands, tensors)
    return operands.x.new_empty(operands.x.shape[0], operands.weight.shape[0], dtype=dtype)


backward_op.register_fake(lambda grad_y, tensors, flags, _: allocate_gradients(tensors, flags))


class TracedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, description: str, dtype: torch.dtype, *tensors: Any) -> Tensor:
        ctx.description = description
        ctx.save_for_backward(*tensors)
        return forward_op(list(tensors), description, dtype)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tensors, flags = list(ctx.saved_tensors), list(ctx.needs_input_grad[2:])
        if is_backward_transformed(grad_y):
            form, basis_key, activation, *_ = decode_description(ctx.description)
            basis = decode_basis(basis_key)
            return None, None, *differentiate_layer(form, basis, activation, tensors, grad_y, flags)
        gradients = backward_op(grad_y, tensors, flags, ctx.description)
        return None, None, *scatter_gradients(gradients, flags)


def differentiate_layer(
    form: str,
    basis: Basis,
    activation: str | None,
    tensors: Sequence[Any],
    grad_y: Tensor,
    flags: Sequence[bool],
) -> list[Tensor | None]:
    def evaluate(views: list[Any]) -> Tensor:
        operands = unflatten_record(Operands, views)
        return reference.evaluate_layer(form, basis, activation, operands, grad_y.dtype)

    return differentiate_formula(evaluate, tensors, grad_y, flags)
