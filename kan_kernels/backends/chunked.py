"""The chunked path: PyTorch operators evaluate all terms of a block of rows, again in backward."""

import torch
from torch import Tensor

from ..bases import Basis
from ..bases.layout import allocate_terms, flatten_terms, sum_rows, sum_terms
from ..utils.operands import Gradients, Operands, Required, cast
from ..utils.problem import Problem, cdiv, round_up
from . import blocks
from .plan import Plan

_CPU_BLOCK_VALUES = 2**19  # terms in a block, which with their temporaries stay in the cache
_ACCELERATOR_BLOCK_VALUES = 2**24  # larger, since each operator is a launch
_MAX_BLOCK_VALUES = 2**22  # on a CPU, for wide layers
_ROW_MULTIPLE = 16
# A block has its rows innermost if it has fewer features and more rows than these.
_MIN_INNER_FEATURES, _MIN_INNER_CURVES, _MIN_INNER_ROWS = 32, 128, 64


def get_block_rows(problem: Problem) -> int:
    """The number of rows whose terms are in memory at a time."""
    row_values = problem.in_features * problem.term_count
    if problem.device.type == "cpu":
        # BLAS packs the weight once for each block, so a wide layer takes more rows.
        wide_rows = min(2 * problem.out_features, _MAX_BLOCK_VALUES // row_values)
        max_rows = max(_CPU_BLOCK_VALUES // row_values, wide_rows)
    else:
        max_rows = _ACCELERATOR_BLOCK_VALUES // row_values
    if problem.form == "edgewise":
        # Every block reads the weight and updates its gradient, so it is at least as large.
        max_rows = max(max_rows, problem.out_features)
    row_count = max(problem.row_count, 1)
    block_count = cdiv(row_count, max(max_rows, _ROW_MULTIPLE))
    return round_up(cdiv(row_count, block_count), _ROW_MULTIPLE)


def forward(plan: Plan, basis: Basis, operands: Operands) -> Tensor:
    return blocks.forward(DenseContraction, plan, basis, operands)


def backward(
    plan: Plan, basis: Basis, operands: Operands, grad_y: Tensor, required: Required
) -> Gradients:
    return blocks.backward(DenseContraction, plan, basis, operands, grad_y, required)


class DenseContraction(blocks.Contraction):
    def transpose_block(self, rows: Tensor) -> Tensor:
        # A short innermost dimension would not fill the CPU's vectors.
        row_count, in_features = rows.shape
        x = cast(rows, self.coefficients.dtype).T
        is_narrow = in_features < (_MIN_INNER_FEATURES if self.is_edgewise else _MIN_INNER_CURVES)
        return x.contiguous() if is_narrow and row_count > _MIN_INNER_ROWS else x

    def evaluate_edges(self, x: Tensor) -> Tensor:
        terms = self.basis.evaluate_terms(x, *self.parameters)
        return blocks.multiply_weight(self.coefficients.flatten(1), flatten_terms(terms))

    def evaluate_curves(self, x: Tensor) -> Tensor:
        return sum_terms(self.basis.evaluate_terms(x, *self.parameters), self.coefficients)

    def differentiate(self, x: Tensor, grad: Tensor, required: Required) -> blocks.BlockGradients:
        flags = (required.x, *required.parameters)
        curves = pullback = None
        if any(flags):
            terms, pullback = self.basis.linearize(flags, x, *self.parameters)
        elif required.weight or required.amplitude:
            terms = self.basis.evaluate_terms(x, *self.parameters)
        if required.weight and self.is_edgewise:
            self.total = blocks.accumulate_matmul(self.total, grad, flatten_terms(terms).T)
        elif required.weight:
            curves = sum_terms(terms, self.coefficients)
        if required.amplitude:
            self.total = blocks.accumulate(self.total, sum_rows(terms, grad))
        if pullback is None:
            return blocks.BlockGradients(None, [None] * len(self.parameters), curves)
        del terms  # unless the pullback holds them, their memory is reused while it is cached
        grad_terms = allocate_terms(x, self.basis.terms)
        if self.is_edgewise:
            torch.mm(self.coefficients.flatten(1).T, grad, out=grad_terms.flatten(0, 1))
        else:
            torch.mul(self.coefficients, grad, out=grad_terms)
        grad_x, *grad_parameters = pullback(grad_terms)
        return blocks.BlockGradients(grad_x, grad_parameters, curves)
