"""The products of factors that the search can insert into an expression."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from .expressions import Expression, Factor, Term, compute_complexity, evaluate, make_product, scale
from .functions import COS, EXP, LOG, SIN, TANH
from .matching import Projection

Product = tuple[Factor, ...]
_MAX_MONOMIALS = 1500
_MAX_ARGUMENTS = 180
_SHORTLIST_SIZE = 12


class Dictionary:
    """Products, their complexities, and their normalised values on x."""

    def __init__(self, products: list[Product], x: np.ndarray) -> None:
        values = np.array([evaluate(make_product(*product), x) for product in products])
        values /= np.linalg.norm(values, axis=1, keepdims=True)
        is_valid = np.isfinite(values).all(1)
        self.products = list(itertools.compress(products, is_valid))
        self.costs = np.array([compute_complexity(make_product(*p)) - 1 for p in self.products])
        self.values = np.where(abs(values) < 1e-12, 0, values)[is_valid].astype(np.float32)
        self.squares = np.square(self.values)

    def find_best(
        self, projection: Projection, multiplier: np.ndarray, penalty: float, count: int
    ) -> list[tuple[float, Product, np.ndarray]]:
        """The score, product and values of the `count` best entries."""
        errors = projection.compute_errors(self.values, self.squares, multiplier)
        scores = np.log(errors) + penalty * self.costs
        best = np.argpartition(scores, min(_SHORTLIST_SIZE, len(scores) - 1))[:_SHORTLIST_SIZE]
        errors = projection.compute_precise_errors(self.values[best] * multiplier)
        scores = np.log(errors) + penalty * self.costs[best]
        ranked = [(scores[i], best[i]) for i in np.argsort(scores)[:count] if scores[i] < np.inf]
        return [(score, self.products[i], self.values[i]) for score, i in ranked]


def list_powers(x: np.ndarray) -> list[Product]:
    """Single factors that extend a product."""
    return [(Factor(i, power),) for i in range(len(x)) for power in (1.0, -1.0, 2.0, -2.0, 0.5)]


def list_products(x: np.ndarray) -> list[Product]:
    """Monomials, and elementary functions of the variables, their sums and their products."""
    monomials = list(itertools.islice(_list_monomials(len(x)), _MAX_MONOMIALS))
    factors = [factor for argument in _list_arguments(x) for factor in list_calls(argument, x)]
    factors += [
        Factor(make_product(Factor(exponent), Factor(base, 1.0, LOG)), 1.0, EXP)
        for base, exponent in itertools.permutations(range(len(x)), 2)
    ]
    # Inside an exponential, the logarithm of a sum is a power of that sum.
    factors += [
        Factor((Term(1.0), Term(sign, monomial)), 1.0, LOG)
        for monomial in monomials
        if all(abs(factor.exponent) in (1, 2) for factor in monomial)
        for sign in (1.0, -1.0)
    ]
    return [(), *monomials, *((factor,) for factor in factors)]


def _list_monomials(variable_count: int) -> Iterator[Product]:
    powers = [(1, -1, 2, -2, 0.5, -0.5, 3, -3, 4), (1, -1, 2, -2, 0.5, 3), (1, -1, 2, -2)]
    for size, exponents in enumerate([*powers, (1, -1), (1, -1)], 1):
        for indices in itertools.combinations(range(variable_count), size):
            for choice in itertools.product(map(float, exponents), repeat=size):
                yield tuple(map(Factor, indices, choice))


def _list_arguments(x: np.ndarray) -> list[Expression]:
    variables = [Factor(index) for index in range(len(x))]
    arguments = [make_product(variable) for variable in variables]
    for a, b in itertools.combinations(variables, 2):
        arguments += [(Term(1.0, (a,)), Term(sign, (b,))) for sign in (1.0, -1.0)]
        arguments.append(
            make_product(a._replace(exponent=2.0)) + make_product(b._replace(exponent=2.0))
        )
        arguments.append(make_product(Factor(arguments[-1], 0.5)))
    for sizes in ((2, 0), (1, 1), (2, 1), (1, 2), (2, 2)):
        for numerator in itertools.combinations(variables, sizes[0]):
            inverses = [Factor(v.base, -1.0) for v in variables if v not in numerator]
            for denominator in itertools.combinations(inverses, sizes[1]):
                arguments.append(make_product(*numerator, *denominator))
    return arguments[:_MAX_ARGUMENTS]


def list_calls(argument: Expression, x: np.ndarray) -> Iterator[Factor]:
    """Functions of the argument, at its natural scale and at the scale of its values."""
    u = evaluate(argument, x)
    if not 0 < (span := np.ptp(u)) < np.inf:
        return
    size, has_zero = np.median(abs(u)), u.min() <= 0 <= u.max()
    yield from (Factor(scale(argument, sign), 1.0, LOG) for sign in (1, -1))
    if len(argument) > 1:
        yield from (
            Factor(argument, p) for p in ((1.0, 2.0) if has_zero else (1.0, 2.0, -1.0, -0.5))
        )
    frequencies = [k for k in (0.5, 1, 2, np.pi, 2 * np.pi) if 1 < k * span < 80]
    if len(argument) == len(argument[0].factors) == 1 and not argument[0].factors[0].is_sum:
        frequencies += list(np.arange(3, 40, 2) / span)
        shifted = (*argument, Term(float(size)))
        yield from (Factor(shifted, -1.0), Factor(shifted, 1.0, LOG))
        for center in np.quantile(u, [0.25, 0.5, 0.75]):
            square = Factor((*argument, Term(-center)), 2.0)
            yield Factor(make_product(square, coefficient=-16 / span**2), 1.0, EXP)
    for frequency in frequencies or [3 / span]:
        yield from (Factor(scale(argument, frequency), 1.0, f) for f in (SIN, COS))
    scaled = argument if 0.1 < size < 10 else scale(argument, 1 / size)
    yield from (Factor(scale(scaled, rate), 1.0, EXP) for rate in (-1, 1, -0.3))
    yield Factor(scaled, 1.0, TANH)
    yield Factor(make_product(Factor(scaled, 1.0, TANH)), 1.0, LOG)
    for sign in (1.0, -1.0):
        yield Factor((*make_product(Factor(scaled, 1.0, EXP)), Term(sign)), 1.0, LOG)
