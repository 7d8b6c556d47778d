"""Best-first search over the structure of an expression."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from .expressions import Expression, Factor, Term, evaluate, get_structure, make_product, normalize
from .fitting import EXACT_ERROR, Candidate, Regression
from .functions import ASIN, ATAN, EXP, LOG, TANH
from .revisions import Reviser, iterate_sites, release_exponents

_COMPLEXITY_LIMITS = (12, 18, 8, 14, 24, 10, 16, 21, 32, 48)
_PENALTY_RANGE = (0.02, 0.2)
_REPEAT_PENALTY = 1.0
_FIT_COUNT = 16
# Outer functions as (exponent, function, inverse).
_OUTER_FUNCTIONS = (
    (-1.0, None, np.reciprocal),
    (0.5, None, np.square),
    (1.0, EXP, np.log),
    (-0.5, None, lambda y: y**-2),
    (2.0, None, np.sqrt),
    (1.0, LOG, np.exp),
    (1.0, ASIN, np.sin),
    (1.0, ATAN, np.tan),
    (1.0, TANH, np.arctanh),
)


class Search:
    """The best candidate of each structure that has been fitted to one regression."""

    def __init__(self, regression: Regression, reviser: Reviser) -> None:
        self.regression, self.reviser = regression, reviser
        self.candidates: dict[frozenset, Candidate] = {}
        self.expansions: Counter[frozenset] = Counter()
        self.schedule = itertools.cycle(_COMPLEXITY_LIMITS)

    def add(self, candidate: Candidate) -> None:
        key = get_structure(candidate.expression)
        error = self.candidates[key].error if key in self.candidates else math.inf
        if candidate.error < error and candidate.expression:
            self.candidates[key] = candidate

    def get_best(self, penalty: float) -> Candidate:
        return min(self.candidates.values(), key=lambda c: c.compute_score(penalty))

    def fit_all(
        self, expressions: Iterable[Expression], penalty: float = 0.2, count: int = 4
    ) -> None:
        """Fits the expressions, and simplifies the best `count` of them."""
        regression = self.regression
        fitted = [regression.fit(expression, 8) for expression in expressions]
        fitted = [c for c in fitted if c.error < math.inf]
        fitted.sort(key=lambda candidate: candidate.compute_score(penalty))
        for candidate in fitted:
            key = get_structure(candidate.expression)
            if key in self.candidates and self.candidates[key].error < 1.1 * candidate.error:
                continue
            self.add(candidate)
            if (count := count - 1) >= 0:
                self.add(reduced := regression.reduce(candidate, 2 * penalty))
                self.add(regression.reduce(reduced, 0.7))
                released = regression.fit(release_exponents(candidate.expression, regression.x))
                if released.error < 0.9 * candidate.error:
                    self.add(reduced := regression.reduce(released, 2 * penalty))
                    self.add(regression.reduce(reduced, 0.7))

    def expand_best(self) -> None:
        """Fits revisions of a good candidate, preferring one that was expanded less often."""
        self.regression.work += 1000 + len(self.candidates)
        if not self.candidates:
            return
        random, max_complexity = self.reviser.random, next(self.schedule)
        penalty = math.exp(random.uniform(*np.log(_PENALTY_RANGE)))
        key, (expression, *_) = min(
            self.candidates.items(),
            key=lambda item: (
                item[1].complexity > max_complexity,
                item[1].compute_score(penalty) + _REPEAT_PENALTY * self.expansions[item[0]],
            ),
        )
        self.expansions[key] += 1
        rewrites = list(self._list_rewrites(expression))
        if rewrites and self.expansions[key] > 1:
            expression = rewrites[random.integers(len(rewrites))]
        if random.random() < 0.5:
            expression = release_exponents(expression, self.regression.x)
        self.expand(expression, penalty, rewrites)

    def expand(
        self, expression: Expression, penalty: float, rewrites: Iterable[Expression] = ()
    ) -> None:
        groups = self.reviser.propose(
            self.regression, expression, self.get_best(penalty).expression, penalty / 2
        )
        # The best of every group precedes the second best of any: predictions are approximate.
        ranked = itertools.chain.from_iterable(itertools.zip_longest(*groups[:_FIT_COUNT]))
        proposals = [proposal[1] for proposal in ranked if proposal][: 3 * _FIT_COUNT // 2]
        self.fit_all([*proposals, *rewrites], penalty)

    def _list_rewrites(self, expression: Expression) -> Iterator[Expression]:
        """Distributes a product, extracts a common factor, or truncates a call's Taylor series."""
        for site in iterate_sites(expression, self.regression.x, self.regression.weights):
            terms = site.expression
            if site.kind == "term":
                coefficient, factors = terms[0]
                for factor in factors:
                    if factor.is_sum and factor.exponent == 1 and not isinstance(factor.base, int):
                        others = tuple(other for other in factors if other is not factor)
                        expanded = tuple(Term(coefficient * c, others + f) for c, f in factor.base)
                        yield normalize(site.replace(expanded))
            elif site.kind == "factor":
                base, exponent, function = terms[0].factors[0]
                if function and not isinstance(base, int):
                    u = evaluate(base, self.regression.x)
                    for power in (1.0, 2.0) if 0 < np.ptp(u) < 0.5 else ():
                        argument = tuple(term for term in base if term.factors)
                        v = evaluate(argument, self.regression.x) ** power
                        columns = np.c_[v, np.ones(len(v))]
                        slope, offset = np.linalg.lstsq(columns, function.value(u))[0]
                        series = (Term(slope, (Factor(argument, power),)), Term(offset))
                        yield normalize(site.replace(make_product(Factor(series, exponent))))
            else:
                for factor in dict.fromkeys(f for term in terms for f in term.factors):
                    inverse = factor._replace(exponent=-factor.exponent)
                    inner = [Term(c, (*f, inverse)) for c, f in terms if factor in f]
                    rest = [term for term in terms if factor not in term.factors]
                    if len(inner) == 1 and factor.exponent < 0 < len(rest):  # a common denominator
                        inner, rest = [Term(c, (*f, inverse)) for c, f in terms], []
                    if len(inner) > 1:
                        product = Term(1.0, (factor, Factor(tuple(inner))))
                        yield normalize(site.replace((product, *rest)))


def list_starts(regression: Regression) -> list[Expression]:
    """A constant and a linear function, and in positive variables power laws and logarithms."""
    x, y = regression.x, regression.y
    linear = (Term(0.0), *(Term(0.0, (Factor(index),)) for index in range(len(x))))
    starts = [(Term(1.0),), linear]
    positive = np.flatnonzero((x > 0).all(1)).tolist()
    if positive:
        logarithms = np.vstack([np.log(x[positive]), np.ones(len(y))]).T
        *exponents, offset = np.linalg.lstsq(logarithms, np.log(abs(y) + 1e-3 * abs(y).mean()))[0]
        factors = map(Factor, positive, map(float, exponents))
        starts.append(make_product(*factors, coefficient=np.exp(offset) * np.sign(y.sum())))
        starts.append((Term(0.0), *(Term(0.0, (Factor(i, 1.0, LOG),)) for i in positive)))
        rounded = [
            Factor(i, float(np.round(2 * p) / 2)) for i, p in zip(positive, exponents, strict=True)
        ]
        starts.append(make_product(*rounded, coefficient=0.0))
    return starts


def search_inside_functions(regression: Regression, reviser: Reviser) -> Iterator[list[Expression]]:
    """For each outer function f, expressions f(e) in which e was fitted to the inverse of y."""
    sign = np.sign(regression.y.sum()) or 1.0
    y = sign * regression.y
    for exponent, function, invert in _OUTER_FUNCTIONS:
        target = invert(y)
        restored = function.value(target) if function else target**exponent
        has_pole = exponent < 0 and y.min() <= 0
        if has_pole or not np.allclose(restored, y, atol=0) or not abs(target).max() < 1e100:
            continue
        inner = Search(Regression.from_data(regression.x, target), reviser)
        inner.fit_all(starts := list_starts(inner.regression))
        if not inner.candidates:
            continue
        if function is EXP:
            # Every power law is linear in log y, so a scan finds one more factor exactly.
            inner.expand(inner.regression.fit(starts[-2]).expression, 0.05)
        for _ in range(9 if function is EXP else 3):
            if inner.get_best(0.1).error > EXACT_ERROR:
                inner.expand_best()
        regression.work += inner.regression.work
        best = {inner.get_best(penalty).expression: None for penalty in (0.4, 0.2, 0.1)}
        yield [make_product(Factor(e, exponent, function), coefficient=sign) for e in best]
