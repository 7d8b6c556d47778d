"""Autograd for terms whose derivatives have a formula of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def attach_derivatives(x: Tensor, terms: Tensor, derivatives: Sequence[Tensor]) -> Tensor:
    """`terms`, as a function of x with `derivatives` of orders 1, 2, …, and 0 after those.

    Each order costs autograd one multiplication and one sum, however long the formula is.
    """
    if not derivatives:
        return terms
    derivative = attach_derivatives(x, derivatives[0], derivatives[1:])
    return _KnownDerivative.apply(x, terms, derivative)


def attach_identity(x: Tensor, value: Tensor) -> Tensor:
    """`value`, which equals x, as a function of x with a derivative of 1."""
    return attach_derivatives(x, value, [x.new_ones(())])


class _KnownDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, terms: Tensor, derivative: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        ctx.shape = x.shape
        ctx.save_for_backward(derivative)
        return terms.view_as(terms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:  # the node of a higher order, in a pass that does not use it
            return None, None, None
        (derivative,) = ctx.saved_tensors
        return (grad * derivative).sum_to_size(ctx.shape), None, None
