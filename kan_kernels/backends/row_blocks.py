"""What the paths with scratch share: blocks of rows, and the weight gradient through cuBLAS."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..kernels.arguments import allocate_parts, get_kernel_operands, get_part_order
from ..kernels.expand_forward import ScratchLayout
from ..kernels.packing import (
    GradientPacking,
    WeightPacking,
    count_gradient_splits,
    is_packed,
    launch_pack,
)
from ..kernels.reduction import GradientBuffers
from ..utils.operands import Gradients, Operands, Required
from ..utils.problem import ALIGNMENT, round_up
from .cublas import matmul, matmul_parts
from .plan import Plan


def split_blocks(block_rows: int, operands: Operands, *tensors: Tensor | None) -> Iterator[Any]:
    """Whether each block is the first, its operands, and its rows of each tensor."""
    x = operands.x
    if x.shape[0] <= block_rows:
        yield True, operands, *tensors
        return
    for start in range(0, x.shape[0], block_rows):
        rows = slice(start, start + block_rows)
        yield (
            start == 0,
            operands._replace(x=x[rows]),
            *[t if t is None else t[rows] for t in tensors],
        )


def take_rows(buffer: Tensor, row_count: int) -> Tensor:
    return buffer if buffer.shape[0] == row_count else buffer[:row_count]


class BlockedBackward:
    """A backward pass in which the caller writes the terms of each block to `scratch`.

    `grad_order` is the order of the parts of a split grad_y, and starts with "hl".
    """

    def __init__(
        self, plan: Plan, operands: Operands, grad_y: Tensor, required: Required, grad_order: str
    ) -> None:
        self.problem = problem = plan.problem
        self.buffers = GradientBuffers(problem, operands, required)
        self.operands, self.grad_y = get_kernel_operands(operands), grad_y
        self.requires_terms = required.weight or (required.base_weight and not problem.is_dimwise)
        self.term_order = get_part_order(problem, "hl")
        self.grad_order = get_part_order(problem, grad_order)
        requires_packing = not is_packed(problem, grad_y)
        block_rows = plan.packed_block_rows if requires_packing else plan.block_rows
        assert block_rows is not None
        self.block_rows, depth = block_rows, problem.padded_depth
        self.width = round_up(problem.out_features, ALIGNMENT)
        self.layout = ScratchLayout(depth, problem.in_features, 1, block_rows * depth, 0)
        self.scratch = allocate_parts(problem, len(self.term_order) * block_rows, depth)
        self._packed_grad_y = self._grad_weights = None
        if requires_packing:
            shape = (block_rows, len(self.grad_order) * self.width)
            self._packed_grad_y = allocate_parts(problem, *shape)
        if self.requires_terms:
            dtype = problem.dtype if problem.row_count <= block_rows else torch.float32
            self._grad_weights = self.scratch.new_empty(self.width, depth, dtype=dtype)

    def iterate_blocks(
        self, weights: tuple[WeightPacking, Tensor] | None, table: Tensor | None = None
    ) -> Iterator[tuple[bool, Operands, Tensor, Tensor | None]]:
        """Yields (is_first, operands, packed grad_y, grad_x), with `weights` and `table` packed."""
        problem, buffers, packed_grad_y = self.problem, self.buffers, self._packed_grad_y
        split_count = count_gradient_splits(problem, self.block_rows)
        bias_partials = buffers.get_target(buffers.gradients.bias, split_count)
        blocks = split_blocks(self.block_rows, self.operands, self.grad_y, buffers.gradients.x)
        for is_first, block, grad_y, grad_x in blocks:
            row_count, grad = grad_y.shape[0], None
            if packed_grad_y is not None or bias_partials is not None:
                packing = GradientPacking(
                    row_count, grad_y.stride(), self.grad_order, split_count, not is_first
                )
                grad = (packing, grad_y, packed_grad_y, bias_partials)
            if grad or weights:
                launch_pack(problem, block, weights=weights, table=table, grad=grad)
            weights = table = None
            if packed_grad_y is not None:
                grad_y = take_rows(packed_grad_y, row_count)
            yield is_first, block, grad_y, grad_x
            if self._grad_weights is not None:
                self._accumulate_weight_gradient(self._grad_weights, grad_y, is_first)

    def _accumulate_weight_gradient(self, total: Tensor, grad_y: Tensor, is_first: bool) -> None:
        row_count, width = grad_y.shape[0], self.width
        terms = take_rows(self.scratch, row_count)
        if self.problem.precision == "float32":
            grad_parts = (grad_y[:, :width].t(), grad_y[:, width : 2 * width].t())
            low_terms = self.scratch[self.block_rows : self.block_rows + row_count]
            matmul_parts(total, grad_parts, (terms, low_terms), accumulate=not is_first)
        else:
            matmul(total, grad_y.t(), terms, None if is_first else total)

    def finalize(self) -> Gradients:
        return self.buffers.finalize(self._grad_weights)
