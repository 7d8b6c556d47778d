"""Fitting an expression's parameters to data, and removing those that the data do not support."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from ..least_squares import Iterate, take_damped_step
from . import expressions
from .expressions import Expression, Factor, Term, get_parameters, iterate_nodes

EXACT_ERROR = 1e-12  # any smaller relative error counts as equally exact
_MAX_EXPONENT = 32  # larger ones only imitate exponentials and steps


class Candidate(NamedTuple):
    expression: Expression
    error: float
    complexity: float

    def compute_score(self, penalty: float) -> float:
        """Lower is better. `penalty` is the log error that one unit of complexity must save."""
        return math.log(max(self.error, EXACT_ERROR)) + penalty * self.complexity


@dataclass
class Regression:
    """Weighted least squares on x (variables, rows). `work` counts the nodes evaluated so far."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    work: int = 0

    @classmethod
    def from_data(cls, x: np.ndarray, y: np.ndarray) -> Regression:
        """Weights that limit the influence of large values, and give a constant an error of 1."""
        weights = 1 / (abs(y) + abs(y).mean())
        deviation = weights * (y - np.average(y, weights=(weights / weights.max()) ** 2))
        return cls(x, y, weights / np.linalg.norm(deviation))

    def select_rows(self, rows: np.ndarray) -> Regression:
        weights = self.weights[rows] * math.sqrt(len(self.y) / len(rows))
        return Regression(np.ascontiguousarray(self.x[:, rows]), self.y[rows], weights)

    def reweight(self, expression: Expression) -> Regression:
        """Weights for the most likely mixture of absolute and relative noise in the residual."""
        values = expressions.evaluate(expression, self.x)
        size = abs(values).mean() or 1.0
        options = [1 / np.hypot(values, size * floor) for floor in np.geomspace(1e-3, 1e3, 13)]
        normalized = [weights / np.exp(np.log(weights).mean()) / size for weights in options]
        best = min(normalized, key=lambda weights: np.linalg.norm(weights * (self.y - values)))
        return Regression(self.x, self.y, best / np.linalg.norm(best * (self.y - self.y.mean())))

    def compute_residual(self, expression: Expression) -> np.ndarray:
        return self.weights * (self.y - expressions.evaluate(expression, self.x))

    def compute_jacobian(self, expression: Expression, is_free: Sequence[bool]) -> np.ndarray:
        tape = expressions.run_forward(expression, self.x, iter(get_parameters(expression)))[1]
        return np.nan_to_num(self._run_backward(tape, is_free), posinf=0, neginf=0)

    def _run_backward(self, tape: list, is_free: Sequence[bool]) -> np.ndarray:
        columns: list[np.ndarray] = []
        expressions.run_backward(tape, self.weights, iter(is_free), columns)
        return np.array(columns).reshape(-1, len(self.y))

    def fit(self, expression: Expression, max_steps: int = 12) -> Candidate:
        is_free = get_free_mask(expression)
        expression, error = self.fit_parameters(expression, is_free, max_steps)
        expression = expressions.normalize(expression)
        exponents = [abs(n.exponent) for n in iterate_nodes(expression) if isinstance(n, Factor)]
        error = error if max(exponents, default=0) <= _MAX_EXPONENT else math.inf
        return Candidate(expression, error, expressions.compute_complexity(expression))

    def fit_parameters(
        self, expression: Expression, is_free: Sequence[bool], max_steps: int
    ) -> tuple[Expression, float]:
        parameters, indices = np.array(get_parameters(expression)), np.flatnonzero(is_free)
        tape: list = []
        residual = self.y

        def compute_loss(free_parameters: np.ndarray) -> float:
            nonlocal tape, residual
            self.work += len(parameters) + 10
            parameters[indices] = free_parameters
            value, tape = expressions.run_forward(expression, self.x, iter(parameters.tolist()))
            residual = (value - self.y) * self.weights
            return residual @ residual

        current = Iterate(parameters[indices], compute_loss(parameters[indices]), 1e-5)
        if not current.loss < math.inf:
            return expression, math.inf
        for step in range(4 * max_steps if len(indices) else 0):
            jacobian = self._run_backward(tape, is_free)
            solve = partial(_solve_damped, jacobian @ jacobian.T, jacobian @ residual)
            if (following := take_damped_step(current, solve, compute_loss)) is None:
                break
            ratio, current = following.loss / current.loss, following
            # Fast convergence is worth more steps: it indicates the right structure.
            if ratio > (0.998 ** (12 / max_steps) ** 3 if step < max_steps else 0.8):
                break
            if current.loss < 1e-27:
                break
        parameters[indices] = current.parameters
        fitted = expressions.replace_parameters(expression, iter(parameters.tolist()))
        return fitted, math.sqrt(current.loss)

    def reduce(self, candidate: Candidate, penalty: float, max_steps: int = 12) -> Candidate:
        """Removes terms and rounds exponents while that improves the score."""
        while candidate.error < math.inf:
            for expression in self._propose_reductions(candidate, penalty):
                reduced = self.fit(expression, max_steps)
                if reduced.compute_score(penalty) < candidate.compute_score(penalty) - 1e-9:
                    candidate = reduced
                    break
            else:
                break
        return candidate

    def _propose_reductions(self, candidate: Candidate, penalty: float) -> Iterator[Expression]:
        """The most promising reductions according to a Wald test."""
        expression = candidate.expression
        is_free = get_identifiable_mask(expression, self.x)
        if not any(is_free):
            return
        covariance = compute_covariance(self.compute_jacobian(expression, is_free))
        indices, nodes = np.flatnonzero(is_free), list(iterate_nodes(expression))
        parameters, proposals = np.array(get_parameters(expression)), []
        squared_error = max(candidate.error, EXACT_ERROR) ** 2
        for column, index in enumerate(indices):
            node, value = nodes[index], parameters[index]
            if isinstance(node, Term):
                savings = {0.0: expressions.compute_complexity((node,))}
            else:
                size = expressions.compute_complexity((Term(1, (node,)),)) - 1
                savings = {np.round(2 * value) / 2: 1.5, np.round(value): 2.25, 0.0: size}
            for target, saving in savings.items():
                increase = (value - target) ** 2 / covariance[column, column]
                gain = penalty * saving - np.log1p(increase / squared_error) / 2
                if gain > 0:
                    proposals.append((gain, column, target))
        for _, column, target in sorted(proposals, reverse=True)[:3]:
            changed = fix_parameter(self, expression, indices, covariance, column, target)
            yield expressions.normalize(changed)


def fix_parameter(
    regression: Regression,
    expression: Expression,
    indices: np.ndarray,
    covariance: np.ndarray,
    column: int,
    target: float,
) -> Expression:
    """Sets parameter indices[column], and moves the others to compensate where that helps."""
    plain, compensated = np.array([get_parameters(expression)] * 2)
    shift = (target - plain[indices[column]]) / covariance[column, column]
    compensated[indices] += shift * covariance[column]
    plain[indices[column]] = compensated[indices[column]] = target
    options = [
        expressions.replace_parameters(expression, iter(parameters.tolist()))
        for parameters in (plain, compensated)
    ]
    errors = [np.linalg.norm(regression.compute_residual(option)) for option in options]
    return options[bool(errors[1] < errors[0] or np.isnan(errors[0]))]


def compute_covariance(jacobian: np.ndarray) -> np.ndarray:
    """(JᵀJ)⁻¹, with a large finite variance in directions that the data leave open."""
    norms = np.linalg.norm(jacobian, axis=1)
    norms = np.where((norms > 1e-150) & (norms < 1e150), norms, np.inf)
    unit = jacobian / norms[:, None]
    inverse = np.linalg.inv(unit @ unit.T + 1e-13 * np.eye(len(unit)))
    norms[np.isinf(norms)] = 1e-100
    return inverse / norms / norms[:, None]


def get_free_mask(expression: Expression) -> list[bool]:
    """The parameters to fit. The coefficient in front of a sum duplicates those inside it."""
    return [
        not any(factor.is_sum and factor.exponent == 1 for factor in node.factors)
        if isinstance(node, Term)
        else not expressions.is_fixed_exponent(node.exponent)
        for node in iterate_nodes(expression)
    ]


def get_identifiable_mask(expression: Expression, x: np.ndarray | None) -> list[bool]:
    """The fitted parameters, less one coefficient in each nested sum, whose scale is redundant.

    That is the coefficient of the largest term on x, or without x that of the first term.
    """
    nodes, anchors = list(iterate_nodes(expression)), set()
    for index, node in enumerate(nodes):
        if isinstance(node, Factor) and node.is_sum and not isinstance(node.base, int):
            sizes = [
                0 if x is None else abs(expressions.evaluate((term,), x)).sum()
                for term in node.base
            ]
            anchors.add(index + 1 + len(get_parameters(node.base[: np.argmax(sizes)])))
    return [
        index not in anchors
        if isinstance(node, Term)
        else not expressions.is_fixed_exponent(node.exponent)
        for index, node in enumerate(nodes)
    ]


def _solve_damped(hessian: np.ndarray, gradient: np.ndarray, damping: float) -> np.ndarray:
    damped = hessian.copy()
    damped.flat[:: len(damped) + 1] = hessian.diagonal() * (1 + damping) + 1e-300
    return dposv(damped, gradient)[1]  # a third of the overhead of np.linalg.solve
