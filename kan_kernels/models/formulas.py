"""From a table to a formula. The search is imported on use, since it needs optional packages."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .data import check_row_counts, convert_table, get_feature_names, split_rows
from .errors import check_tolerance
from .extras import require_extra

_MIN_ROW_COUNT = 30
_MAX_ROW_COUNT = 5000
_MAX_COLUMN_COUNT = 50


def find_formula(
    x: Any,
    y: Any,
    *,
    feature_names: Sequence[str] | None = None,
    seed: int = 0,
    extra_functions: Sequence[Callable] = (),
    tolerance: float = 1e-3,
    effort: float = 1.0,
) -> Any:
    """Searches for a short formula that gives y from the columns of x, in the original units.

    A fifth of the rows is held out to test the formula. The search is bounded by work, not by
    time, so a seed repeats its result.

    Args:
        x: a tensor, array or data frame of shape (rows, columns), with at most 50 columns.
        y: the targets, of shape (rows,) or (rows, 1). At most 5,000 rows are sampled.
        feature_names: the names of the symbols. None uses a data frame's columns, or x0, x1, …
        seed: of the split and the search.
        extra_functions: more functions that the formula may contain, as SymPy functions of one
            argument, such as `sympy.erf`.
        tolerance: the largest accepted held-out RMS error, relative to the standard deviation of
            y. A larger error, up to 0.3, is accepted only if it is indistinguishable from noise.
        effort: multiplies the limit on the search's work.

    Returns:
        A SymPy expression. A warning reports one that is within `tolerance` but approximate.

    Raises:
        FormulaNotFoundError: if no formula fits the held-out rows.

    Example:
        >>> x = torch.rand(500, 2) + 1
        >>> kk.find_formula(x, x[:, 0] * x[:, 1] ** 2 / 2, feature_names=["m", "v"])
        m*v**2/2
    """
    require_extra("formulas", "kk.find_formula")
    from .formula_search import search_formula

    table, target = convert_table("x", x).cpu(), convert_table("y", y, 1).cpu()
    names = get_feature_names(x, feature_names, table.shape[1])
    check_row_counts(table, target, _MIN_ROW_COUNT)
    check_tolerance(tolerance)
    if len(names) > _MAX_COLUMN_COUNT:
        raise ValueError(f"expected at most {_MAX_COLUMN_COUNT} columns in x, got {len(names):,}")
    if not 0 < effort < math.inf:
        raise ValueError(f"expected a finite effort above 0, got {effort}")
    generator = torch.Generator().manual_seed(seed)
    sample = torch.randperm(len(table), generator=generator, device="cpu")[:_MAX_ROW_COUNT]
    # A repeated row would leak into the held-out rows, and make noise look systematic.
    rows = torch.cat([table[sample].double(), target[sample].double()], 1).unique(dim=0)
    if len(rows) < _MIN_ROW_COUNT and target.min() < target.max():
        raise ValueError(f"expected at least {_MIN_ROW_COUNT} distinct rows, got {len(rows)}")
    training, held_out = (rows[part].numpy().T for part in split_rows(len(rows), 0.2, generator))
    return search_formula(
        training, held_out, names, tuple(extra_functions), tolerance, effort, seed
    )
