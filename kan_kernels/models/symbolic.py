"""From the curves of a fitted model to a formula."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

import numpy as np
import sympy
import torch
from torch import Tensor

from ..numerics.symbolic.discovery import Discovery
from ..numerics.symbolic.expressions import (
    Expression,
    Factor,
    Term,
    get_parameters,
    make_product,
    normalize,
    substitute,
)
from ..numerics.symbolic.functions import Function, get_functions
from ..numerics.symbolic.matching import match_curve
from ..numerics.symbolic.rounding import evaluate_formula, rename_variables
from .errors import FormulaNotFoundError, check_tolerance
from .network import Network

_MATCHED_ROWS = 256
_FITTED_ROWS = 2000
_MAX_EDGES = 100
_MAX_PARAMETERS = 1000


@torch.no_grad()
def match_edges(model: Network, x: Tensor, functions: tuple[Function, ...]) -> list[Expression]:
    """For each output of a float64 CPU model, an expression in its `input_indices` columns of x."""
    x = x[:: max(1, len(x) // _MATCHED_ROWS)]
    inputs, arguments = model.standardize(x), x[:, model.input_indices]
    nodes = [make_product(Factor(index)) for index in range(inputs.shape[1])]
    for block in model.get_blocks():
        curves = block.evaluate_edges(inputs).numpy()
        sums = [[Term(bias)] for bias in block.bias.tolist()]
        for output, index in block.get_active_edges().nonzero().tolist():
            edge = match_curve(arguments[:, index].numpy(), curves[:, output, index], functions)
            sums[output] += substitute(edge, [nodes[index]])
        affine = zip(block.node_scale.tolist(), block.node_shift.tolist(), strict=True)
        nodes = [
            normalize((Term(scale, tuple(Factor(tuple(sums[i])) for i in indices)), Term(shift)))
            for indices, (scale, shift) in zip(block.get_factor_ranges(), affine, strict=True)
        ]
        if (count := max(len(get_parameters(node)) for node in nodes)) > _MAX_PARAMETERS:
            raise ValueError(
                f"expected a formula of at most {_MAX_PARAMETERS} constants, got {count}: "
                "fit with sparsity and prune first"
            )
        inputs = arguments = block(inputs)
    return nodes


def compute_relative_error(formula: sympy.Expr, x: np.ndarray, y: np.ndarray) -> float:
    """The RMS error over the standard deviation of y, or inf where the formula is undefined."""
    size = abs(y).max() or 1.0  # keeps the squares in range
    residual = (evaluate_formula(formula, x) - y) / size
    error = np.sqrt(np.mean(abs(residual) ** 2)) / (np.std(y / size) or 1.0)
    return float(error) if error < np.inf else np.inf


def is_constant(values: np.ndarray) -> bool:
    return bool(np.ptp(values) <= 1e-14 * abs(values).max())


def convert_constant(value: float) -> sympy.Expr:
    return sympy.Integer(int(value)) if value % 1 == 0 and abs(value) < 1e6 else sympy.Float(value)


@np.errstate(all="ignore")
@torch.no_grad()
def convert_to_formulas(
    model: Network,
    x: Tensor,
    y: Tensor | None,
    names: Sequence[str],
    extra_functions: tuple[Callable, ...],
    tolerance: float,
) -> list[sympy.Expr]:
    check_tolerance(tolerance)
    if (count := sum(int(b.get_active_edges().sum()) for b in model.get_blocks())) > _MAX_EDGES:
        raise ValueError(
            f"expected at most {_MAX_EDGES} edges, got {count:,}: fit with sparsity and prune first"
        )
    functions, model = get_functions(extra_functions), copy.deepcopy(model).cpu().double()
    x, step = x.cpu().double(), max(1, len(x) // _FITTED_ROWS)
    output = model(x)
    if not output.isfinite().all():
        raise ValueError("expected a finite output for each row of x, got NaN or inf")
    columns, formulas = x[:, model.input_indices].T.contiguous().numpy(), []
    targets = (output if y is None else y.cpu().double()).T.numpy()
    for expression, target in zip(match_edges(model, x, functions), targets, strict=True):
        if is_constant(target):
            formulas.append(convert_constant(target[0]))
            continue
        discovery = Discovery(columns[:, ::step].copy(), target[::step].copy(), functions, seed=0)
        formula = discovery.convert_to_formula(discovery.refine(expression))
        error = compute_relative_error(formula, columns, target)
        formulas.append(rename_variables(formula, [names[i] for i in model.input_indices]))
        if not error <= tolerance:
            raise FormulaNotFoundError(
                f"the formula of output {len(formulas) - 1} has a relative error of {error:.2g}, "
                f"above tolerance={tolerance}: fit with sparsity and prune, or use kk.find_formula",
                formulas[-1],
                error,
            )
    return formulas
