"""Matching a curve to a·f(b·u + c) + d, and ranking features against a residual."""

from __future__ import annotations

import itertools
from functools import cache

import numpy as np

from .expressions import Expression, Factor, Term, make_product, scale
from .fitting import Regression
from .functions import SIN, Function

_POINT_COUNT = 257
_EXPONENTS = (1.0, 2.0, -1.0, 0.5, -0.5, -2.0, 3.0)
# Values of f's argument at the two ends of the range of u.
_MAGNITUDES = (0.02, 0.1, 0.3, 0.6, 0.95, 1.4, 2.0, 3.0, 4.5, 7.0)
_ENDPOINTS = (*_MAGNITUDES, *(-value for value in _MAGNITUDES))
_SINE_ENDPOINTS = [(c, c + b) for c in np.arange(8) * np.pi / 8 for b in np.arange(0.5, 40, 0.75)]
# With this penalty a function that costs two units more has to be three times closer.
MATCH_PENALTY = 0.55


class Projection:
    """Least squares of `target` on one feature and the rows of `jacobian`, for many features."""

    def __init__(self, jacobian: np.ndarray, target: np.ndarray) -> None:
        unit = np.nan_to_num(jacobian / np.linalg.norm(jacobian, axis=1, keepdims=True))
        values, vectors = np.linalg.eigh(unit @ unit.T)
        basis = (vectors[:, values > 1e-10] / np.sqrt(values[values > 1e-10])).T @ unit
        residual = target - basis @ target @ basis
        self.error = np.linalg.norm(residual)
        self.directions = np.vstack([residual / self.error, basis])

    def compute_errors(
        self, features: np.ndarray, squares: np.ndarray, multiplier: np.ndarray
    ) -> np.ndarray:
        """The error that remains with each row of the float32 `features`, times `multiplier`."""
        unit = multiplier / np.linalg.norm(multiplier)
        products = np.square((self.directions * unit).astype(np.float32) @ features.T)
        norms = squares @ np.square(unit).astype(np.float32)
        # The floor is above float32's rounding error, so a feature in the span explains nothing.
        remainders = np.maximum(norms - products[1:].sum(0), 1e-5 * norms)
        return self.error * np.sqrt(np.maximum(1 - np.fmax(products[0] / remainders, 0), 1e-4))

    def compute_precise_errors(self, features: np.ndarray) -> np.ndarray:
        """The same in float64, which tells an exact feature from a close one."""
        residual, basis = self.directions[0], self.directions[1:]
        remainders = features - features @ basis.T @ basis
        norms = np.square(remainders).sum(1) + 1e-11 * np.square(features).sum(1)
        return self.error * np.sqrt(np.maximum(1 - (remainders @ residual) ** 2 / norms, 1e-10))


class CurveTable:
    """Each function on many intervals of its argument, tabulated once."""

    def __init__(self, functions: tuple[Function, ...]) -> None:
        steps = np.linspace(0, 1, _POINT_COUNT)
        self.shapes = [(1.0, f) for f in functions] + [(power, None) for power in _EXPONENTS]
        curves, endpoints = [], []
        for exponent, function in self.shapes:
            pairs = _SINE_ENDPOINTS if function is SIN else itertools.permutations(_ENDPOINTS, 2)
            ends = np.array(list(pairs))
            arguments = ends[:, :1] + (ends[:, 1:] - ends[:, :1]) * steps
            values = function.value(arguments) if function else arguments**exponent
            values = (values - values.mean(1, keepdims=True)) / np.ptp(values, 1, keepdims=True)
            is_valid = abs(np.diff(values)).max(1) < 0.4  # False at a pole, and for NaN
            values, ends = values[is_valid], ends[is_valid]
            keys = np.round(60 * values[:, ::16] * np.sign(values[:, :1]))
            distinct = np.unique(keys + 0.0, axis=0, return_index=True)[1]
            curves.append(values[distinct])
            endpoints.append(ends[distinct])
        self.starts = np.cumsum([0, *map(len, curves)])
        self.curves = np.concatenate(curves).T.astype(np.float32, order="C")
        self.endpoints = np.concatenate(endpoints)

    def find_matches(
        self, argument: Expression, u: np.ndarray, projection: Projection, multiplier: np.ndarray
    ) -> list[tuple[float, Factor]]:
        """For each function f, the error and the best f(b·argument + c). u holds the argument."""
        low, span = u.min(), np.ptp(u)
        if not 0 < span < np.inf:
            return []
        positions = (u - low) / span * (_POINT_COUNT - 1)
        below = np.minimum(positions.astype(int), _POINT_COUNT - 2)
        features, above = self.curves[below], self.curves[below + 1]
        above -= features
        above *= (positions - below).astype(np.float32)[:, None]
        features += above
        errors = projection.compute_errors(features.T, np.square(features, out=above).T, multiplier)
        matches = []
        for shape, (start, stop) in zip(self.shapes, itertools.pairwise(self.starts), strict=True):
            if start < stop:
                best = start + errors[start:stop].argmin()
                first, last = self.endpoints[best]
                slope = (last - first) / span
                base = (*scale(argument, slope), Term(first - slope * low))
                matches.append((errors[best], Factor(base, *shape)))
        return matches


get_curve_table = cache(CurveTable)


def match_curve(u: np.ndarray, values: np.ndarray, functions: tuple[Function, ...]) -> Expression:
    """The expression in variable 0 that fits `values` at `u`, preferring simple functions."""
    if np.ptp(values) <= 1e-12 * abs(values).max():
        return (Term(float(values.mean())),)
    weights = np.full(len(u), 1 / np.linalg.norm(values - values.mean()))
    regression, variable = Regression(u[None], values, weights), make_product(Factor(0))
    projection = Projection(weights[None], weights * values)
    matches = get_curve_table(functions).find_matches(variable, u, projection, weights)
    factors = [Factor(0), *(factor for _, factor in matches)]
    candidates = [regression.fit((Term(0.0, (factor,)), Term(0.0)), 20) for factor in factors]
    # A learned curve is approximate, so errors below the floor do not distinguish functions.
    best = min(
        candidates, key=lambda c: c._replace(error=max(c.error, 1e-4)).compute_score(MATCH_PENALTY)
    )
    return best.expression
