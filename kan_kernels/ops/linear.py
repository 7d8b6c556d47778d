"""A call of a linear KAN layer, from any input under any of PyTorch's modes to a backend."""

from typing import Any

import torch
from torch import Tensor

from ..backends import reference, traced
from ..backends.constraints import get_constraints
from ..backends.plan import Constraints, Plan
from ..backends.planner import is_traced, requires_triton
from ..bases import Basis, BSpline
from ..bases.identity import decode_basis
from ..utils.operands import Operands, flatten_record
from ..utils.torch_modes import (
    can_skip_dispatcher,
    get_autocast_dtype,
    get_direct_apply,
    is_backward_transformed,
    is_counting_flops,
    is_tf32_enabled,
    is_transform_active,
    mark_constant,
)
from .execution import apply_nested, run_backward, run_forward, snapshot_buffers
from .linear_operators import TracedLinearFunction, differentiate_layer, encode_description
from .signature import (
    check_operands,
    describe_kernel_support,
    get_learned_flags,
    get_output_dtype,
    get_plan,
    requires_fixed_gradient,
)


class LinearFunction(torch.autograd.Function):
    """Keeps only the input and the parameters for backward."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Basis, Operands], *tensors: Any) -> Tensor:
        ctx.plan, ctx.basis, operands = call
        ctx.save_for_backward(*tensors)
        return run_forward(*call)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        plan, basis, tensors, flags = (
            ctx.plan,
            ctx.basis,
            ctx.saved_tensors,
            ctx.needs_input_grad[1:],
        )
        # Compiled autograd traces this function, and must not trace into the launches.
        if is_backward_transformed(grad_y) or not can_skip_dispatcher(grad_y):
            form, activation = plan.problem.form, plan.problem.activation
            return None, *differentiate_layer(form, basis, activation, tensors, grad_y, flags)
        return None, *run_backward(plan, basis, tensors, grad_y, flags)


_apply_function = get_direct_apply(LinearFunction)


def apply_layer(form: str, basis: Basis, activation: str, operands: Operands) -> Tensor:
    """(*, in) -> (*, out)"""
    x = operands.x
    if not isinstance(x, Tensor):
        raise ValueError(f"expected a tensor as input, got {type(x).__name__}")
    if x.is_nested:
        return apply_nested(
            lambda rows: apply_layer(form, basis, activation, operands._replace(x=rows)), x
        )
    if torch.is_grad_enabled():
        operands = snapshot_buffers(operands)
    if can_skip_dispatcher(x) and not is_transform_active():
        plan = explain_layer(form, basis, activation, operands)
        operands = _flatten_rows(operands)
        if plan.path == "reference":
            y = reference.evaluate_layer(form, basis, activation, operands, plan.problem.dtype)
        elif torch.is_grad_enabled():
            y = _apply_function((plan, basis, operands), *flatten_record(operands))
        else:
            y = run_forward(plan, basis, operands)
    else:
        y = _apply_traced(form, basis, activation, operands)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def explain_layer(form: str, basis: Basis, activation: str, operands: Operands) -> Plan:
    autocast_dtype = get_autocast_dtype(operands.x.device)
    return get_plan(
        form, basis, activation, operands, autocast_dtype, is_tf32_enabled(), get_constraints()
    )


def get_backend(basis: Basis, weight: Tensor) -> str:
    """ "triton" if the kernels can run a layer with this basis and weight now, or else "torch"."""
    constraints = get_constraints()
    support = describe_kernel_support(basis, weight.device, weight.dtype, constraints)
    reason = support.get("unsupported_reason")
    if reason is not None and requires_triton(constraints):
        raise RuntimeError(f"the Triton backend cannot run: {reason}")
    return "triton" if reason is None else "torch"


def _flatten_rows(operands: Operands) -> Operands:
    x = operands.x
    if x.dim() == 2 and x.is_contiguous():
        return operands
    return Operands(x.reshape(-1, x.shape[-1]).contiguous(), *operands[1:])


def _apply_traced(form: str, basis: Basis, activation: str, operands: Operands) -> Tensor:
    """Under a tracer or a transform, where sizes may be symbolic and no plan can be made yet."""
    x, constraints = operands.x, get_constraints()
    if not torch.jit.is_tracing():  # where sizes are tensors
        check_operands(form, basis, activation, operands)
    dtype = get_output_dtype(x, operands.weight, get_autocast_dtype(x.device))
    operands = Operands(x.reshape(-1, x.shape[-1]), *operands[1:])
    if (key := get_operator_key(basis, operands, constraints)) is None:
        return reference.evaluate_layer(form, basis, activation, operands, dtype)
    spline_terms = basis.terms if isinstance(basis, BSpline) else 0
    if torch.compiler.is_compiling() and is_traced(x.device, spline_terms, constraints):
        return traced.evaluate_layer(form, basis, activation, operands, dtype)
    description = encode_description(
        form, key, activation, is_tf32_enabled(), constraints.backend, constraints.path
    )
    return TracedLinearFunction.apply(description, dtype, *flatten_record(operands))


def get_operator_key(basis: Basis, operands: Operands, constraints: Constraints) -> str | None:
    """The basis as an operator's argument, or None if the call requires the reference path."""
    if is_transform_active() or is_counting_flops() or constraints.path == "reference":
        return None
    key = basis.content_key
    if key is None or requires_fixed_gradient(_get_learned_flags(key), operands.parameters):
        return None
    return key


@mark_constant
def _get_learned_flags(basis_key: str) -> tuple[bool, ...]:
    return get_learned_flags(decode_basis(basis_key))
