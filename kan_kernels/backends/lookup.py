"""The lookup path: reads only the degree + 1 splines that can be non-zero at each input.

Each entry of x has a key, first term · in + feature. The key indexes the knots and coefficients
that the entry needs, and those of its k-th spline are k·in further on.

Every sum is a forward `embedding_bag`, which adds each bag sequentially on CPUs and CUDA. The
backward operators of `embedding_bag`, `gather` and `index_select` use atomics on CUDA.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..bases import Basis, BSpline, splines
from ..utils.operands import Gradients, Operands, Required, cast
from ..utils.problem import Problem
from . import blocks, chunked
from .plan import Plan


class _Limits(NamedTuple):
    block_entries: int  # of x
    block_rows: int  # bounds the length of a bag, and so its rounding error and its latency
    jacobian_values: int


_CPU_LIMITS = _Limits(2**15, 2**12, 2**19)
_CUDA_LIMITS = _Limits(2**19, 2**14, 2**24)


def get_block_rows(problem: Problem) -> int:
    """The number of rows whose splines are in memory at a time."""
    limits = _CPU_LIMITS if problem.device.type == "cpu" else _CUDA_LIMITS
    row_count = min(limits.block_entries // problem.in_features, limits.block_rows)
    # Each block updates the whole gradient of the coefficients, so it has more rows than terms.
    return max(row_count, min(4 * problem.term_count, limits.block_rows))


def is_faster_than_chunked(problem: Problem) -> bool:
    """Compares linear cost models of a spline layer, in nanoseconds on one CPU thread."""
    if problem.device.type not in ("cpu", "cuda"):
        return False
    outputs = problem.out_features if problem.form == "edgewise" else 0
    entry_count = problem.row_count * problem.in_features
    chunked_cost = entry_count * problem.term_count * (5 + 0.075 * outputs)
    table_cost = problem.term_count * problem.in_features * (40 + 12 * outputs)
    return entry_count * (190 + 2 * outputs) + table_cost + 400_000 < chunked_cost


def forward(plan: Plan, basis: Basis, operands: Operands) -> Tensor:
    return blocks.forward(SparseContraction, plan, basis, operands)


def backward(
    plan: Plan, basis: Basis, operands: Operands, grad_y: Tensor, required: Required
) -> Gradients:
    if any(required.parameters):  # a subclass that learns its knots needs the formula's autograd
        plan = plan._replace(block_rows=chunked.get_block_rows(plan.problem))
        return chunked.backward(plan, basis, operands, grad_y, required)
    return blocks.backward(SparseContraction, plan, basis, operands, grad_y, required)


class SparseContraction(blocks.Contraction):
    """Tensors over the entries of a block are flat, in the row-major order of (rows, in)."""

    def __init__(self, basis: Basis, operands: Operands, is_edgewise: bool) -> None:
        super().__init__(basis, operands, is_edgewise)
        assert isinstance(basis, BSpline)
        self.degree, self.in_features = basis.degree, operands.x.shape[1]
        knots = self.parameters[0][..., 0].expand(-1, self.in_features)
        self.interior_knots = splines.get_interior_knots(knots, self.degree)
        self.knot_windows = splines.make_windows(knots, 2 * self.degree + 2)
        self.key_count = self.knot_windows.shape[1]
        self.features = torch.arange(self.in_features, device=knots.device)
        self.shifts = torch.arange(self.degree + 1, device=knots.device)[:, None] * self.in_features

    @cached_property
    def table(self) -> Tensor:
        """An edge-wise weight as (terms·in, out), or the windows of an amplitude."""
        if self.is_edgewise:
            return self.coefficients.flatten(1).T.contiguous()
        return splines.make_windows(self.coefficients[..., 0], self.degree + 1)

    def transpose_block(self, rows: Tensor) -> Tensor:
        return cast(rows, self.coefficients.dtype).T

    def evaluate_edges(self, x: Tensor) -> Tensor:
        keys, (values,) = self._evaluate_splines(x, 0)
        indices = (keys + self.shifts).view(-1, self.in_features)
        sums = _sum_bags(self.table, indices, values.view(indices.shape))
        return sums.view(self.degree + 1, x.shape[1], -1).sum(0).T

    def evaluate_curves(self, x: Tensor) -> Tensor:
        keys, (values,) = self._evaluate_splines(x, 0)
        return self._sum_windows(self.table.index_select(1, keys), values)

    def differentiate(self, x: Tensor, grad: Tensor, required: Required) -> blocks.BlockGradients:
        keys, (values, *derivatives) = self._evaluate_splines(x, int(required.x))
        grad_x = curves = None
        if self.is_edgewise:
            if required.x:
                grad_x = self._pull_back_edges(keys, derivatives[0], grad.T)
            if required.weight:
                self._accumulate_weight(keys, values, grad.T)
        else:
            amplitudes = self.table.index_select(1, keys)
            if required.x:
                grad_x = self._sum_windows(amplitudes, derivatives[0]).mul_(grad)
            if required.weight:
                curves = self._sum_windows(amplitudes, values)
            if required.amplitude:
                self._accumulate_amplitude(keys, values.mul_(grad.T.flatten()))
        return blocks.BlockGradients(grad_x, [None], curves)

    def get_gradient(self) -> Tensor | None:
        return None if self.total is None else self.total.T.contiguous()

    def _evaluate_splines(self, x: Tensor, derivative_count: int) -> tuple[Tensor, list[Tensor]]:
        """The keys (entries,), and the splines and derivatives, each (degree + 1, entries)."""
        first_terms = splines.find_first_terms(x, self.interior_knots)
        keys = first_terms.T.contiguous().mul_(self.in_features).add_(self.features).view(-1)
        knots = self.knot_windows.index_select(1, keys).unsqueeze(1)
        results = splines.evaluate_recursion(x.T.view(1, -1), knots, self.degree, derivative_count)
        return keys, [result.squeeze(1) for result in results]

    def _sum_windows(self, amplitudes: Tensor, values: Tensor) -> Tensor:
        return (amplitudes * values).sum(0).view(-1, self.in_features).T

    def _pull_back_edges(self, keys: Tensor, derivatives: Tensor, grad_y: Tensor) -> Tensor:
        """The gradient of x, from the Jacobian (rows, in, out) of a few rows at a time."""
        row_count, out_features = grad_y.shape
        limit = (_CPU_LIMITS if keys.is_cpu else _CUDA_LIMITS).jacobian_values
        step = max(limit // (self.in_features * out_features), 1)
        grad_x = grad_y.new_empty(row_count, 1, self.in_features)
        indices = torch.stack((keys + self.shifts).unbind(), 1).split(step * self.in_features)
        weights = torch.stack(derivatives.unbind(), 1).split(step * self.in_features)
        parts = zip(indices, weights, grad_y[:, None].split(step), grad_x.split(step), strict=True)
        for index_part, weight_part, grad_part, output in parts:
            jacobian = _sum_bags(self.table, index_part, weight_part)
            torch.bmm(grad_part, jacobian.view(-1, self.in_features, out_features).mT, out=output)
        return grad_x.squeeze(1).T

    def _accumulate_weight(self, keys: Tensor, values: Tensor, grad_y: Tensor) -> None:
        order, offsets = self._sort_keys(keys)
        rows = order.div(self.in_features, rounding_mode="trunc")
        for index, weights in enumerate(values.index_select(1, order)):
            self._accumulate(index, _sum_bags(grad_y, rows, weights, offsets))

    def _accumulate_amplitude(self, keys: Tensor, products: Tensor) -> None:
        order, offsets = self._sort_keys(keys)
        sums = _sum_bags(torch.stack(products.unbind(), 1), order, None, offsets)
        for index, column in enumerate(sums.split(1, dim=1)):
            self._accumulate(index, column)

    def _accumulate(self, spline_index: int, sums: Tensor) -> None:
        """Adds sums over the entries of each key to the rows of their `spline_index`-th spline."""
        if self.total is None:
            self.total = sums.new_zeros(self.basis.terms * self.in_features, sums.shape[1])
        self.total.narrow(0, spline_index * self.in_features, self.key_count).add_(sums)

    def _sort_keys(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The entries in order of their keys, and the offset at which each key starts."""
        sorted_keys, order = keys.int().sort(stable=True)
        all_keys = torch.arange(self.key_count, dtype=torch.int32, device=keys.device)
        return order, torch.searchsorted(sorted_keys, all_keys)


def _sum_bags(
    table: Tensor, indices: Tensor, weights: Tensor | None, offsets: Tensor | None = None
) -> Tensor:
    """Σ weights · table[indices] over each row of `indices`, or between `offsets`."""
    return embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)
