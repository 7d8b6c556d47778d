"""Runs a plan on its backend, or differentiates the formula."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..backends.plan import Plan
from ..bases import Basis
from ..utils.operands import Operands, PerOperand, flatten_record, unflatten_record
from ..utils.torch_modes import disable_autocast, get_autocast_dtype


@cache
def _import_backend(path: str) -> Any:
    return import_module(f"..backends.{path}", __package__)  # late, since some import Triton


def run_forward(plan: Plan, basis: Basis, operands: Operands) -> Tensor:
    problem = plan.problem
    if problem.row_count == 0:
        return operands.x.new_empty(0, problem.out_features, dtype=problem.dtype)
    if get_autocast_dtype(problem.device) is None:  # even a null context takes a microsecond
        return _import_backend(plan.path).forward(plan, basis, operands)
    with disable_autocast(problem.device):
        return _import_backend(plan.path).forward(plan, basis, operands)


def run_backward(
    plan: Plan, basis: Basis, tensors: Sequence[Any], grad_y: Tensor, flags: Sequence[bool]
) -> list[Tensor | None]:
    """`tensors`, `flags` and the result are flat records."""
    if plan.problem.row_count == 0:
        return [
            t.new_zeros(t.shape) if flag else None for t, flag in zip(tensors, flags, strict=True)
        ]
    operands, required = unflatten_record(Operands, tensors), unflatten_record(PerOperand, flags)
    with disable_autocast(plan.problem.device):
        backend = _import_backend(plan.backward_path)
        return flatten_record(backend.backward(plan, basis, operands, grad_y, required))


def differentiate_formula(
    formula: Callable[[list[Any]], Tensor],
    tensors: Sequence[Any],
    grad_y: Tensor,
    flags: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of formula(tensors), for a backward pass that is differentiated or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views end the graph traversal at this layer, even if x came from the same weights.
        views = [t.view_as(t) if flag else t for t, flag in zip(tensors, flags, strict=True)]
        y = formula(views)
    inputs = [view for view, flag in zip(views, flags, strict=True) if flag]
    if not y.requires_grad:  # a basis whose derivative is zero
        return scatter_gradients([torch.zeros_like(tensor) for tensor in inputs], flags)
    gradients = torch.autograd.grad(
        y, inputs, grad_y, create_graph=create_graph, materialize_grads=True
    )
    return scatter_gradients(gradients, flags)


def scatter_gradients(gradients: Sequence[Tensor], flags: Sequence[bool]) -> list[Tensor | None]:
    iterator = iter(gradients)
    return [next(iterator) if flag else None for flag in flags]


def allocate_gradients(tensors: Sequence[Any], flags: Sequence[bool]) -> list[Tensor]:
    """The fake implementation of a backward operator."""
    return [t.new_empty(t.shape) for t, flag in zip(tensors, flags, strict=True) if flag]


def snapshot_buffers(operands: Operands) -> Operands:
    """Copies the buffers in distributed training, and otherwise changes nothing.

    DDP rewrites every buffer before each forward pass, so after two forward passes autograd would
    refuse the backward pass of the first.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return operands
    copies: list[Any] = [
        t if t is None or t.requires_grad or isinstance(t, torch.nn.Parameter) else t.clone()
        for t in (operands.mask, *operands.parameters)
    ]
    return operands._replace(mask=copies[0], parameters=copies[1:])


def apply_nested(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a function of dense rows to a nested tensor."""
    if x.layout == torch.jagged:
        values = function(x.values())
        jagged_dim = next(dim for dim, size in enumerate(x.shape) if not isinstance(size, int))
        return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths(), jagged_dim)  # type: ignore[attr-defined]
    components = x.unbind()
    rows = [
        component.flatten(0, -2) if component.dim() > 1 else component[None]
        for component in components
    ]
    y = function(torch.cat(rows))
    blocks = zip(y.split([len(block) for block in rows]), components, strict=True)
    return torch.nested.as_nested_tensor(
        [block.view(*component.shape[:-1], y.shape[1]) for block, component in blocks]
    )
