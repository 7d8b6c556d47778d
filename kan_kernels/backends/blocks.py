"""The loop over blocks of rows that the chunked and lookup paths share.

It applies the mask, the base term, the bias and a dimension-wise layer's matmul. The terms are left
to a `Contraction`. Dispatch dominates the time of a small layer, so it calls few operators.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..bases import Basis
from ..bases.activations import ACTIVATIONS
from ..utils.operands import Gradients, Operands, PerOperand, Required, apply_mask, cast
from ..utils.torch_modes import disable_autograd_dispatch
from .plan import Plan
from .reference import prepare_operands

_MIN_INNER_OUTPUTS = 32


class BlockGradients(NamedTuple):
    x: Tensor | None  # (in, rows)
    parameters: Sequence[Tensor | None]
    curves: Tensor | None  # not a gradient: the result of `evaluate_curves`, if `weight` needs it


class Contraction(ABC):
    """The sum over the terms, for the blocks of one call. x is (in, rows) in every method.

    Attributes:
        coefficients: an edge-wise weight (out, terms, in), or an amplitude (terms, in, 1).
    """

    def __init__(self, basis: Basis, operands: Operands, is_edgewise: bool) -> None:
        coefficients = operands.weight if is_edgewise else operands.amplitude
        assert coefficients is not None
        self.basis, self.parameters, self.is_edgewise = basis, operands.parameters, is_edgewise
        self.coefficients = coefficients
        self.total: Tensor | None = None  # the coefficients' gradient, summed over blocks

    @abstractmethod
    def transpose_block(self, rows: Tensor) -> Tensor:
        """(rows, in) -> (in, rows), in the dtype of `coefficients` and either memory layout."""

    @abstractmethod
    def evaluate_edges(self, x: Tensor) -> Tensor:
        """The terms' contribution to an edge-wise output, as a new (out, rows) tensor."""

    @abstractmethod
    def evaluate_curves(self, x: Tensor) -> Tensor:
        """The terms' contribution to dimension-wise curves, as a new (in, rows) tensor."""

    @abstractmethod
    def differentiate(self, x: Tensor, grad: Tensor, required: Required) -> BlockGradients:
        """Back-propagates the gradient of either result, and adds to `total`."""

    def get_gradient(self) -> Tensor | None:
        """`total` in the element order of `coefficients`."""
        return self.total


def forward(
    contraction_type: type[Contraction],
    plan: Plan,
    basis: Basis,
    operands: Operands,
) -> Tensor:
    problem = plan.problem
    is_edgewise = problem.form == "edgewise"
    with disable_autograd_dispatch():
        y = operands.x.new_empty(operands.x.shape[0], problem.out_features, dtype=problem.dtype)
        operands = prepare_operands(problem.form, _drop_full_mask(operands))
        contraction = contraction_type(basis, operands, is_edgewise)
        weight, base_weight, bias = operands.weight, operands.base_weight, operands.bias
        for x_block, y_block in _split_rows(plan.block_rows, operands.x, y):
            x = contraction.transpose_block(x_block)
            result = (contraction.evaluate_edges if is_edgewise else contraction.evaluate_curves)(x)
            if base_weight is not None:
                add_product = result.addmm_ if is_edgewise else result.addcmul_
                add_product(base_weight, ACTIVATIONS[str(problem.activation)].forward(x))
            if not is_edgewise:
                result = multiply_weight(weight, result)
            if bias is None:
                y_block.copy_(result.T)
            else:
                torch.add(result.T, bias, out=y_block)
    return y


def backward(
    contraction_type: type[Contraction],
    plan: Plan,
    basis: Basis,
    operands: Operands,
    grad_y: Tensor,
    required: Required,
) -> Gradients:
    problem = plan.problem
    is_edgewise = problem.form == "edgewise"
    with disable_autograd_dispatch():
        operands = _drop_full_mask(operands)
        prepared = prepare_operands(problem.form, operands)
        contraction = contraction_type(basis, prepared, is_edgewise)
        weight, base_weight = prepared.weight, prepared.base_weight
        activation = ACTIVATIONS[problem.activation or "identity"]
        grad_x = torch.empty_like(operands.x) if required.x else None
        grad_weight = grad_base = grad_bias = None
        grad_parameters: list[Tensor | None] = [None] * len(operands.parameters)
        blocks = _split_rows(
            plan.block_rows, operands.x, grad_y, grad_y if grad_x is None else grad_x
        )
        for x_block, grad_block, grad_x_block in blocks:
            x = contraction.transpose_block(x_block)
            grad_block = cast(grad_block, x.dtype).contiguous()
            grad = grad_output = grad_block.T
            if not is_edgewise:
                grad = torch.mm(weight.T, grad_output, out=torch.empty_like(x))
            block = contraction.differentiate(x, grad, required)
            grad_parameters = list(map(accumulate, grad_parameters, block.parameters))
            if base_weight is not None and (required.base_weight or block.curves is not None):
                base = activation.forward(x)
                if block.curves is not None:
                    block.curves.addcmul_(base_weight, base)
                if required.base_weight and is_edgewise:
                    grad_base = accumulate_matmul(grad_base, grad, base.T)
                elif required.base_weight:
                    grad_base = accumulate(grad_base, base.mul_(grad).sum(1))
            if block.curves is not None:
                grad_weight = accumulate_matmul(grad_weight, grad_output, block.curves.T)
            if required.bias:
                grad_bias = accumulate(grad_bias, grad_block.sum(0))
            if block.x is not None and base_weight is not None:
                if is_edgewise:
                    grad = torch.mm(base_weight.T, grad, out=torch.empty_like(x))
                else:
                    grad.mul_(base_weight)
                torch.add(activation.backward(grad, x), block.x, out=grad_x_block.T)
            elif block.x is not None:
                grad_x_block.copy_(block.x.T)
        grad_coefficients, mask = contraction.get_gradient(), operands.mask
        return PerOperand(
            x=grad_x,
            weight=_finish(
                grad_coefficients if is_edgewise else grad_weight, operands.weight, mask
            ),
            amplitude=_finish(grad_coefficients, operands.amplitude),
            base_weight=_finish(grad_base, operands.base_weight, mask if is_edgewise else None),
            bias=_finish(grad_bias, operands.bias),
            mask=None,
            parameters=[
                _finish(total, parameter) if flag else None
                for total, parameter, flag in zip(
                    grad_parameters, operands.parameters, required.parameters, strict=True
                )
            ],
        )


def multiply_weight(weight: Tensor, features: Tensor) -> Tensor:
    """weight @ features, (out, rows), with the longer of the two dimensions innermost."""
    # BLAS is several times slower if the result's innermost dimension is very short.
    if weight.shape[0] < min(_MIN_INNER_OUTPUTS, features.shape[1]):
        return torch.mm(weight, features)
    return torch.mm(features.T, weight.T).T


def accumulate(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return part if total is None or part is None else total.add_(part)


def accumulate_matmul(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right) if total is None else total.addmm_(left, right)


def _drop_full_mask(operands: Operands) -> Operands:
    """Removes a mask that prunes nothing. Only on a CPU: an accelerator would synchronise."""
    mask = operands.mask
    # The minimum of bytes is vectorised, and `all` is not.
    if mask is not None and mask.is_cpu and mask.view(torch.uint8).min():
        return operands._replace(mask=None)
    return operands


def _split_rows(block_rows: int | None, *tensors: Tensor) -> Sequence[Sequence[Tensor]]:
    """The tensors in blocks of at most `block_rows` rows."""
    row_count = tensors[0].shape[0]
    if block_rows is None or row_count <= block_rows:
        return [tensors]
    return list(zip(*(tensor.split(block_rows) for tensor in tensors), strict=True))


def _finish(
    total: Tensor | None, operand: Tensor | None, mask: Tensor | None = None
) -> Tensor | None:
    """The gradient of `operand`: in its shape and dtype, masked and contiguous."""
    if total is None or operand is None:
        return None
    if total.numel() != operand.numel():
        total = total.sum_to_size(*operand.shape, 1)
    if total.shape != operand.shape:
        total = total.reshape(operand.shape)
    return cast(apply_mask(total, mask), operand.dtype).contiguous()
