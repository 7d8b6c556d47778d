"""The search behind `find_formula`, with small KANs as starting points and a held-out test."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import sympy
import torch

from ..numerics.symbolic.discovery import APPROXIMATION_PENALTY, Discovery
from ..numerics.symbolic.expressions import Expression, Factor, make_product, substitute
from ..numerics.symbolic.functions import get_functions
from ..numerics.symbolic.rounding import rename_variables
from .errors import FormulaNotFoundError
from .kan import make_seeded_model
from .network import Width
from .symbolic import compute_relative_error, convert_constant, is_constant, match_edges

_MAX_WORK = 6e6
_MAX_NOISE = 0.3
_MAX_UNSCREENED_COLUMNS = 6
_MAX_SCREENED_COLUMNS = 10
_KAN_ROWS = 500


@np.errstate(all="ignore")
def search_formula(
    training: np.ndarray,
    held_out: np.ndarray,
    names: Sequence[str],
    extra_functions: tuple[Callable, ...],
    tolerance: float,
    effort: float,
    seed: int,
) -> sympy.Expr:
    """`training` and `held_out` are (columns + 1, rows), with y last."""
    functions, y = get_functions(extra_functions), np.ascontiguousarray(training[-1])
    if is_constant(np.concatenate([y, held_out[-1]])):
        return convert_constant(y[0])
    columns = [] if is_constant(y) else _select_columns(training[:-1], y, seed)
    if not columns:
        raise FormulaNotFoundError(
            "no column of x varies together with y", convert_constant(y.mean()), 1
        )
    discovery = Discovery(training[columns], y, functions, seed % 2**64)
    discovery.run(effort * _MAX_WORK, partial(_fit_small_networks, discovery))
    best = discovery.get_best()
    is_noise = discovery.is_residual_noise(best)
    if not is_noise:
        best = discovery.get_best(APPROXIMATION_PENALTY, tolerance / 3)
    formula = discovery.convert_to_formula(best)
    # Each part has its own scale, so that an outlier in one cannot hide a poor fit of the other.
    training_error, error = (
        compute_relative_error(formula, part[columns], part[-1]) for part in (training, held_out)
    )
    formula = rename_variables(formula, [names[column] for column in columns])
    limit = max(tolerance, min(_MAX_NOISE, 4 * training_error) if is_noise else 0)
    if not (error := max(error, training_error)) <= limit:
        raise FormulaNotFoundError(
            f"no formula fits the held-out rows: the best has a relative error of {error:.2g}, "
            f"above tolerance={tolerance}. It is in this exception's `formula` attribute.",
            formula,
            error,
        )
    if not is_noise:
        message = (
            f"the formula is an approximation, with a systematic relative error of {error:.2g}"
        )
        warnings.warn(message, stacklevel=4)
    return formula


def _select_columns(x: np.ndarray, y: np.ndarray, seed: int) -> list[int]:
    """The columns that vary. Of many, only those that a sparse network uses."""
    columns = [index for index, values in enumerate(x) if not is_constant(values)]
    if len(columns) <= _MAX_UNSCREENED_COLUMNS:
        return columns
    table = x[columns].T
    model = make_seeded_model([len(columns), 4, 1], "bspline", seed)
    model.fit(table, y, method="lm", max_grid_size=5, progress=False)
    importances = model.feature_importances(table)
    count = int((importances > 0.002).sum().clamp(_MAX_UNSCREENED_COLUMNS, _MAX_SCREENED_COLUMNS))
    return sorted(columns[index] for index in importances.topk(count).indices.tolist())


def _fit_small_networks(discovery: Discovery, restart: int) -> Iterator[Expression]:
    """The smallest shapes come first, since only they fix each curve up to an affine map."""
    x, y = discovery.regression.x.T[:_KAN_ROWS], discovery.regression.y[:_KAN_ROWS]
    count = x.shape[1]
    product = (0, [count]) if count > 1 else 1
    shapes: list[list[list[Width]]] = [
        [[1], [product], [1, 1], [product, 1]],
        [[2, 1], [(0, 1), 1]],
    ]
    for widths in shapes[restart % 2]:
        model = make_seeded_model(
            [count, *widths], "bspline", int(discovery.random.integers(2**62))
        )
        if widths[0] == product != 1:  # a product of one curve for each input
            model.layers[0].mask.copy_(torch.eye(count, dtype=torch.bool, device="cpu"))
            model.get_blocks()[0].bias.data.fill_(2)
        sparsity = 1e-3 * (restart % 2)
        model.fit(x, y, sparsity=sparsity, steps_per_grid=25, max_grid_size=10, progress=False)
        [expression] = match_edges(
            model.prune(x), torch.tensor(x, device="cpu"), discovery.functions
        )
        yield substitute(expression, [make_product(Factor(index)) for index in model.input_indices])
