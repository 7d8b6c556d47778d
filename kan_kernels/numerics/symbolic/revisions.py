"""Proposals for changing an expression's structure, ranked by a linearised fit.

The gradient of the output with respect to a sum or a factor turns "which product should be added
here?" into one matmul over a dictionary, so only the promising proposals need a nonlinear fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from . import expressions
from .dictionary import Dictionary, Product, list_calls, list_powers, list_products
from .expressions import Expression, Factor, Term, evaluate, get_parameters, make_product
from .fitting import Regression, compute_covariance, get_free_mask
from .functions import EXP, Function
from .matching import Projection, get_curve_table

Proposal = tuple[float, Expression]  # the predicted score, and the starting point of a fit
_EXTENDED_COUNT = 2


class Site(NamedTuple):
    """A sum, term or factor, as an expression, and a function that replaces it."""

    kind: str
    expression: Expression
    gradient: np.ndarray
    parameter_range: slice
    replace: Callable[[Expression], Expression]


def iterate_sites(
    expression: Expression,
    x: np.ndarray,
    gradient: np.ndarray,
    start: int = 0,
    replace: Any = tuple,
) -> Iterator[Site]:
    def make_range(*terms: Term, skipped: int = 0) -> slice:
        return slice(start, start + len(get_parameters(terms)) - skipped)

    yield Site("sum", expression, gradient, make_range(*expression), replace)
    for index, term in enumerate(expression):
        replace_term = partial(_replace_term, replace, expression, index)
        yield Site("term", (term,), gradient, make_range(term), replace_term)
        start += 1
        values = [evaluate(make_product(factor), x) for factor in term.factors]
        for position, factor in enumerate(term.factors):
            others = values[:position] + values[position + 1 :]
            outer = math.prod(others, start=gradient * term.coefficient)
            replace_factor = partial(_replace_factor, replace_term, term, position)
            parameter_range = make_range(*make_product(factor), skipped=1)
            yield Site("factor", make_product(factor), outer, parameter_range, replace_factor)
            if not isinstance(factor.base, int):
                inner = outer * _differentiate(factor, evaluate(factor.base, x))
                replace_base = partial(_replace_base, replace_factor, factor)
                yield from iterate_sites(factor.base, x, inner, start + 1, replace_base)
            start = parameter_range.stop


def _replace_term(replace: Any, terms: Expression, index: int, new: Expression) -> Expression:
    return replace(terms[:index] + new + terms[index + 1 :])


def _replace_factor(replace: Any, term: Term, index: int, new: Expression) -> Expression:
    others = term.factors[:index] + term.factors[index + 1 :]
    multiplier, factors = new[0] if len(new) == 1 else (1.0, (Factor(new),))
    return replace(make_product(*others, *factors, coefficient=term.coefficient * multiplier))


def _replace_base(replace: Any, factor: Factor, new: Expression) -> Expression:
    return replace(make_product(factor._replace(base=new)))


def _differentiate(factor: Factor, u: np.ndarray) -> np.ndarray:
    _, exponent, function = factor
    slope = exponent * (function.value(u) if function else u) ** (exponent - 1)
    return slope * function.derivative(u) if function else slope


def release_exponents(expression: Expression, x: np.ndarray) -> Expression:
    """Makes each exponent with a non-negative base a fitted parameter."""
    parameters = get_parameters(expression)
    for index, node in enumerate(expressions.iterate_nodes(expression)):
        if isinstance(node, Factor) and node.function is not EXP:
            is_positive = evaluate(make_product(node._replace(exponent=1.0)), x).min() >= 0
            parameters[index] += 1e-6 * is_positive
    return expressions.replace_parameters(expression, iter(parameters))


class Reviser:
    def __init__(
        self, x: np.ndarray, functions: tuple[Function, ...], random: np.random.Generator
    ) -> None:
        self.random = random
        self.x, self.curves = x, get_curve_table(functions)
        self.dictionary = Dictionary(list_products(x), x)
        # The monomials come first.
        self.monomial_count = sum(
            all(not factor.function and not factor.is_sum for factor in product)
            for product in self.dictionary.products
        )

    def propose(
        self, regression: Regression, expression: Expression, example: Expression, penalty: float
    ) -> list[list[Proposal]]:
        """The proposals in groups, one for each site and kind of change, the best first."""
        x, is_free = self.x, get_free_mask(expression)
        jacobian = np.zeros((len(is_free), x.shape[1]))
        jacobian[is_free] = regression.compute_jacobian(expression, is_free)
        residual = regression.compute_residual(expression)
        sites = list(iterate_sites(expression, x, regression.weights))
        reused = [
            tuple(factor._replace(exponent=sign * factor.exponent) for factor in factors)
            for site in sites
            for sign in (1, -1)
            if site.kind != "sum" and (factors := site.expression[0].factors)
        ]
        # An argument that helped a close approximation is likely to occur in the exact formula.
        argument = self._draw_argument(example)
        reused += [(factor,) for factor in list_calls(argument, x)]
        local = Dictionary([(), *list_powers(x), *reused], x)
        find = partial(self._find_products, regression, local, penalty)
        full = Projection(jacobian, residual)
        groups: list = []
        for site in sites:
            if np.isfinite(site.gradient).all():
                value = evaluate(site.expression, x)
                others = np.delete(jacobian, site.parameter_range, 0)
                target = residual + site.gradient * value
                groups += self._propose_insertions(site, value, partial(find, full))
                groups += self._propose_replacements(site, others, target, find, penalty)
                regression.work += 300
        groups += self._propose_curves(regression, argument, penalty)
        return sorted((group for group in groups if group), key=lambda group: group[0][0])

    def _propose_curves(
        self, regression: Regression, argument: Expression, penalty: float
    ) -> Iterator[list[Proposal]]:
        """New expressions m·(a·f(b·argument + c) + d), where m is 1 or the best simple product."""
        u, target = evaluate(argument, self.x), regression.weights * regression.y
        if not 0 < np.ptp(u) < np.inf:
            return
        regression.work += 1500
        # With y/m a function of u, it changes little between rows that are adjacent in u.
        order, monomials = np.argsort(u), self.dictionary.values[: self.monomial_count]
        ratios = np.log(abs(regression.y[order] / monomials[:, order]))
        roughness = np.nan_to_num(np.minimum(abs(np.diff(ratios)), 1).mean(1), nan=1)
        for product in dict.fromkeys([(), self.dictionary.products[roughness.argmin()]]):
            multiplier = regression.weights * evaluate(make_product(*product), self.x)
            projection = Projection(multiplier[None], target)
            proposals = []
            for error, factor in self.curves.find_matches(argument, u, projection, multiplier):
                curve = Factor((Term(0.0, (factor,)), Term(0.0)))
                expression = make_product(*product, curve)
                cost = penalty * (expressions.compute_complexity(expression) - 10)
                proposals.append((np.log(error) + cost, expression))
            yield sorted(proposals, key=lambda proposal: proposal[0])[:3]

    def _draw_argument(self, example: Expression) -> Expression:
        """One of the sums or products in `example`, without a constant term."""
        arguments = [make_product(Factor(0))]
        for node in expressions.iterate_nodes(example):
            if isinstance(node, Term):
                powers = [
                    Factor(f.base, round(2 * f.exponent) / 2, f.function) for f in node.factors
                ]
                arguments += [make_product(*powers)] * (len(powers) > 1)
            elif not isinstance(node.base, int):
                arguments.append(tuple(term for term in node.base if term.factors))
        return arguments[self.random.integers(len(arguments))]

    def _find_products(
        self,
        regression: Regression,
        local: Dictionary,
        penalty: float,
        projection: Projection,
        multiplier: np.ndarray,
    ) -> list[tuple[float, Product]]:
        """The best products of up to three entries, by beam search."""
        results: dict[frozenset, tuple[float, Product, Any]] = {}
        beam: list[tuple[float, Product, Any]] = [(0.0, (), 1.0)]
        for dictionaries in ([self.dictionary, local], [self.dictionary, local], [local]):
            extended = []
            for _, prefix, prefix_values in beam:
                cost = penalty * (expressions.compute_complexity(make_product(*prefix)) - 1)
                for dictionary in dictionaries:
                    best = dictionary.find_best(projection, multiplier * prefix_values, penalty, 2)
                    extended += [(s + cost, prefix + p, prefix_values * v) for s, p, v in best]
                    regression.work += 30 + len(dictionary.products) // 20
            extended.sort(key=lambda entry: entry[0])
            beam = [e for e in extended if e[1] and frozenset(e[1]) not in results]
            beam = beam[:_EXTENDED_COUNT]
            results |= {frozenset(entry[1]): entry for entry in extended}
        return sorted((entry[:2] for entry in results.values()), key=lambda entry: entry[0])[:3]

    def _propose_insertions(
        self, site: Site, value: np.ndarray, find: Any
    ) -> Iterator[list[Proposal]]:
        """Each proposal starts with a zero coefficient, so it starts at the current error."""
        expression, (first, *others) = site.expression, site.expression
        if site.kind == "sum":
            yield [(s, site.replace((*expression, Term(0.0, p)))) for s, p in find(site.gradient)]
        if site.kind == "factor" and not first.factors[0].is_sum:
            base = make_product(first.factors[0]._replace(exponent=1.0))
            outer = Factor(base, first.factors[0].exponent)
            gradient = site.gradient * _differentiate(outer, evaluate(base, self.x))
            yield [
                (score, _replace_base(site.replace, outer, (*base, Term(0.0, product))))
                for score, product in find(gradient)
            ]
        if (site.kind == "term" and first.factors) or (site.kind == "sum" and others):
            products = find(site.gradient * value)
            exponent = float(self.random.choice([2, 2, 0.5, -0.5, -2]))
            for make_factor in (
                lambda product: Factor((Term(1.0), Term(0.0, product)), exponent),
                lambda product: Factor((Term(1.0), Term(0.0, product))),
                lambda product: Factor((Term(1.0), Term(0.0, product)), -1.0),
                lambda product: Factor((Term(0.0, product),), 1.0, EXP),
            ):
                yield [
                    (score, site.replace(make_product(Factor(expression), make_factor(product))))
                    for score, product in products
                ]

    def _propose_replacements(
        self, site: Site, jacobian: np.ndarray, target: np.ndarray, find: Any, penalty: float
    ) -> Iterator[list[Proposal]]:
        def replace_scaled(*products: Product) -> Expression:
            values = np.array([evaluate(make_product(*p), self.x) for p in products])
            columns = np.nan_to_num(values * site.gradient, posinf=0, neginf=0)
            multipliers = compute_covariance(columns) @ (columns @ target)
            return site.replace(tuple(map(Term, multipliers.tolist(), products)))

        saving = penalty * (expressions.compute_complexity(site.expression) - 1)
        argument = tuple(term for term in site.expression if term.factors)
        if site.kind == "factor":
            base = argument[0].factors[0].base
            argument = make_product(Factor(base)) if isinstance(base, int) else base
            argument = tuple(term for term in argument if term.factors)
        if site.kind != "sum":
            products = find(Projection(jacobian, target), site.gradient)
            yield [(score - saving, replace_scaled(product)) for score, product in products]
        if argument and (site.kind != "term" or len(site.expression[0].factors) > 0):
            projection = Projection(np.vstack([jacobian, site.gradient]), target)
            u = evaluate(argument, self.x)
            scores = [
                (np.log(e) + penalty * expressions.compute_complexity(make_product(f)) - saving, f)
                for e, f in self.curves.find_matches(argument, u, projection, site.gradient)
            ]
            # The table is coarse, so its ranking of functions with similar errors is arbitrary.
            scores.sort(key=lambda entry: entry[0] + self.random.normal(0, 0.3))
            yield [(score, replace_scaled((factor,), ())) for score, factor in scores[:3]]
