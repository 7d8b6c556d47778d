"""Restarting the search on samples of the rows, and deciding when a formula explains the data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import sympy
from scipy.spatial import KDTree

from .expressions import Expression, get_structure
from .fitting import Candidate, Regression
from .functions import Function
from .revisions import Reviser
from .rounding import round_constants
from .search import Search, list_starts, search_inside_functions

_SAMPLE_ROWS = 160
_STEPS_PER_RESTART = 45
_REFINEMENT_WORK = 8e5
_ROUNDING_ERROR = 1e-5  # an error below this comes from the data's precision, not from noise
APPROXIMATION_PENALTY = 0.25
# More starting points for a restart, given its index.
StartSource = Callable[[int], Iterator[Expression]]


class Discovery:
    """The best candidates of the searches, refitted to all the rows."""

    def __init__(
        self, x: np.ndarray, y: np.ndarray, functions: tuple[Function, ...], seed: int
    ) -> None:
        self.regression, self.functions = Regression.from_data(x, y), functions
        self.random = np.random.default_rng(seed)
        self.finalists: dict[frozenset, Candidate] = {}
        self.penalty = max(0.01, 10 / len(y))  # a few times that of the Bayesian criterion
        self.work = 0
        points = (x / np.maximum(np.ptp(x, axis=1, keepdims=True), 1e-300)).T
        pairs = KDTree(points).query(points, 2)[1]
        self.neighbors = np.where(pairs[:, 0] == np.arange(len(y)), pairs[:, 1], pairs[:, 0])

    def get_best(self, penalty: float | None = None, max_error: float = np.inf) -> Candidate:
        """The best candidate within `max_error`, or else the best of all."""
        return min(
            self.finalists.values(),
            key=lambda c: (c.error > max_error, c.compute_score(penalty or self.penalty)),
        )

    def is_residual_noise(self, candidate: Candidate) -> bool:
        """Whether the residual is negligible, or uncorrelated between neighbouring rows."""
        residual = self.regression.compute_residual(candidate.expression)
        limit = 1.5 * np.median(abs(residual)) + 1e-300
        clipped = np.clip(residual / limit, -1, 1)
        correlation = clipped @ clipped[self.neighbors] / (clipped @ clipped + 1e-300)
        # Mutual neighbours count twice, which raises the variance by about 1.6.
        return candidate.error < 1e-7 or correlation < 3 * (1.6 / len(residual)) ** 0.5

    def add(self, expression: Expression) -> None:
        if (key := get_structure(expression)) in self.finalists:
            error = np.linalg.norm(self.regression.compute_residual(expression))
            if not error < self.finalists[key].error:
                return
        fitted = self.regression.fit(expression, 20)
        self.finalists[key] = self.regression.reduce(fitted, self.penalty, 20)

    def run(self, max_work: float, get_starts: StartSource) -> None:
        """Searches until the work is spent, or a simple formula leaves only noise."""
        self.add(list_starts(self.regression)[0])
        best, limit = None, max_work
        for search in self._iterate_steps(get_starts):
            for penalty in (0.4, 0.1, 0.03) if search.candidates else ():
                self.add(search.get_best(penalty).expression)
            work = self.work + search.regression.work + 3 * self.regression.work
            current = self.get_best()
            if not best or current.complexity != best.complexity or current.error < best.error / 2:
                best, limit = current, max_work
                if self.is_residual_noise(best):
                    # The longer the formula, the more likely it is that a shorter one exists.
                    extra = 5e4 * (2 ** min((best.complexity - 11) / 2.2, 9) - 1)
                    if best.error > _ROUNDING_ERROR:
                        extra = 4 * extra + 8e5
                    limit = min(work + extra, max_work)
            if work >= limit:
                return

    def refine(self, expression: Expression) -> Candidate:
        """Fits and simplifies `expression`, and searches briefly if it is long or inexact."""
        best = self.regression.reduce(self.regression.fit(expression, 40), APPROXIMATION_PENALTY)
        self.finalists[get_structure(best.expression)] = best
        if best.error > 1e-3 or best.complexity > 16:
            self.run(_REFINEMENT_WORK, lambda restart: iter([best.expression]))
        return self.get_best(APPROXIMATION_PENALTY)

    def _iterate_steps(self, get_starts: StartSource) -> Iterator[Search]:
        for restart in itertools.count():
            rows = self.random.permutation(len(self.regression.y))[:_SAMPLE_ROWS]
            sample = self.regression.select_rows(rows)
            search = Search(sample, Reviser(sample.x, self.functions, self.random))
            search.fit_all(list_starts(sample))
            yield search
            for step in range(_STEPS_PER_RESTART):
                if step == 6:
                    inner = search_inside_functions(sample, search.reviser)
                    for starts in itertools.chain(([e] for e in get_starts(restart)), inner):
                        search.fit_all(starts)
                        yield search
                search.expand_best()
                yield search
            self.work += sample.work + 300_000  # with an allowance for `get_starts`

    def convert_to_formula(self, candidate: Candidate) -> sympy.Expr:
        """Noise lets a constant move by 3.5 standard errors, and a systematic error may double."""
        regression, slack = self.regression, 3.0
        if self.is_residual_noise(candidate):
            slack = 12 / len(regression.y)
            if candidate.error > _ROUNDING_ERROR:
                regression = regression.reweight(candidate.expression)
        return round_constants(regression, candidate.expression, slack)
