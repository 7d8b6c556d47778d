"""Expressions as nested sums of products, with their values, Jacobians and normal form.

An expression is a tuple of terms. Its parameters are the coefficients and exponents, in
depth-first order. `x` is always (variables, rows).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .functions import EXP, LOG, Function

_EXPONENT_COSTS = {1: 0, -1: 0.25, 2: 0.25, -2: 0.5, 0.5: 0.5, -0.5: 0.75}


class Factor(NamedTuple):
    """function(base) ** exponent. The base is a variable's index or an expression."""

    base: int | Expression
    exponent: float = 1.0
    function: Function | None = None

    @property
    def is_sum(self) -> bool:
        return self.function is None and not isinstance(self.base, int)


class Term(NamedTuple):
    coefficient: float
    factors: tuple[Factor, ...] = ()


Expression = tuple[Term, ...]


def make_product(*factors: Factor, coefficient: float = 1.0) -> Expression:
    return (Term(coefficient, factors),)


def iterate_nodes(expression: Expression) -> Iterator[Term | Factor]:
    """The owner of each parameter."""
    for term in expression:
        yield term
        for factor in term.factors:
            yield factor
            if not isinstance(factor.base, int):
                yield from iterate_nodes(factor.base)


def get_parameters(expression: Expression) -> list[float]:
    return [n.coefficient if isinstance(n, Term) else n.exponent for n in iterate_nodes(expression)]


def replace_parameters(expression: Expression, parameters: Iterator[float]) -> Expression:
    def replace_factor(factor: Factor) -> Factor:
        exponent, base = next(parameters), factor.base
        base = base if isinstance(base, int) else replace_parameters(base, parameters)
        return Factor(base, exponent, factor.function)

    return tuple(Term(next(parameters), tuple(map(replace_factor, t.factors))) for t in expression)


def substitute(expression: Expression, variables: Sequence[Expression]) -> Expression:
    def substitute_factor(factor: Factor) -> Factor:
        base = factor.base
        base = variables[base] if isinstance(base, int) else substitute(base, variables)
        return factor._replace(base=base)

    return tuple(Term(t.coefficient, tuple(map(substitute_factor, t.factors))) for t in expression)


def is_fixed_exponent(exponent: float) -> bool:
    """Multiples of 1/2 belong to the structure, and other exponents are fitted."""
    return exponent % 0.5 == 0


def compute_complexity(expression: Expression, call_depth: int = 0) -> float:
    """Fitted exponents and nested calls cost extra, since they can approximate any function."""
    total = float(len(expression))
    for term in expression:
        for base, exponent, function in term.factors:
            total += function.cost + 1.5 * call_depth if function else 1
            total += _EXPONENT_COSTS.get(exponent, 1 if is_fixed_exponent(exponent) else 2.5)
            if not isinstance(base, int):
                total += compute_complexity(base, call_depth + bool(function))
    return total


def get_structure(expression: Expression) -> frozenset:
    """A key that is equal for expressions that differ only in order or in fitted parameters."""

    def get_key(factor: Factor) -> tuple:
        base, exponent, function = factor
        base_key = base if isinstance(base, int) else get_structure(base)
        return base_key, str(exponent) if is_fixed_exponent(exponent) else None, function

    keys = [frozenset(map(get_key, term.factors)) for term in expression]
    return frozenset((key, keys.count(key)) for key in keys)


def run_forward(expression: Expression, x: Any, parameters: Iterator[float]) -> tuple[Any, list]:
    """The value, which is a scalar for a constant, and the tape that `run_backward` reads."""
    total, tape = None, []
    for term in expression:
        coefficient, records, powers = next(parameters), [], []
        for base, _, function in term.factors:
            exponent = next(parameters)
            inner, inner_tape = (
                (x[base], None) if isinstance(base, int) else run_forward(base, x, parameters)
            )
            outer = function.value(inner) if function else inner
            powers.append(outer if exponent == 1 else outer**exponent)
            records.append((exponent, function, inner, outer, inner_tape))
        product = math.prod(powers[1:], start=powers[0]) if powers else np.float64(1)
        total = coefficient * product if total is None else total + coefficient * product
        tape.append((coefficient, product, powers, records))
    return np.float64(0) if total is None else total, tape


def run_backward(tape: list, gradient: Any, is_free: Iterator[bool], columns: list) -> None:
    """Appends the Jacobian's column for each free parameter."""
    for coefficient, product, powers, records in tape:
        column = gradient * product
        if next(is_free):
            columns.append(column)
        for index, (exponent, function, inner, outer, inner_tape) in enumerate(records):
            if next(is_free):
                columns.append(coefficient * column * np.log(abs(outer) + 1e-300))
            if inner_tape is not None:
                others = powers[:index] + powers[index + 1 :]
                inner_gradient = math.prod(others, start=gradient * (coefficient * exponent))
                if exponent != 1:
                    inner_gradient = inner_gradient * outer ** (exponent - 1)
                if function:
                    inner_gradient = inner_gradient * function.derivative(inner)
                run_backward(inner_tape, inner_gradient, is_free, columns)


def evaluate(expression: Expression, x: np.ndarray) -> np.ndarray:
    value = run_forward(expression, x, iter(get_parameters(expression)))[0]
    return value if value.ndim else np.full(x.shape[1], value)


def normalize(expression: Expression) -> Expression:
    """Flattens nested sums and products, folds constants, and merges equal terms and factors."""
    merged: dict[frozenset, Term] = {}
    for original in expression:
        coefficient, factors = _normalize_term(original)
        terms = make_product(*factors, coefficient=coefficient)
        if len(factors) == 1 and factors[0].is_sum and factors[0].exponent == 1:
            terms = scale(factors[0].base, coefficient)  # type: ignore[arg-type]
        for term in terms:
            key = frozenset(term.factors)
            previous = merged[key].coefficient if key in merged else 0
            merged[key] = Term(previous + term.coefficient, term.factors)
    return tuple(term for term in merged.values() if term.coefficient != 0)


def scale(expression: Expression, multiplier: float) -> Expression:
    return tuple(Term(term.coefficient * multiplier, term.factors) for term in expression)


def _normalize_term(term: Term) -> Term:
    coefficient, pending = np.float64(term.coefficient), list(reversed(term.factors))
    exponents: dict[tuple, float] = {}
    exp_argument: list[Term] = []
    while pending:
        base, exponent, function = pending.pop()
        if not isinstance(base, int):
            base = normalize(base)
            if not any(inner.factors for inner in base):
                value = np.float64(sum(inner.coefficient for inner in base))
                coefficient *= (function.value(value) if function else value) ** exponent
                continue
            if function is EXP:
                for multiplier, factors in scale(base, exponent):
                    if not factors:
                        coefficient *= np.exp(multiplier)
                    elif len(factors) == 1 and factors[0][1:] == (1, LOG):
                        pending.append(Factor(factors[0].base, multiplier))
                    else:
                        exp_argument.append(Term(multiplier, factors))
                continue
            if (
                function is LOG
                and len(base) == 1
                and [f.function for f in base[0].factors] == [EXP]
            ):
                argument: Any = base[0].factors[0].base
                pending.append(Factor((*argument, Term(np.log(base[0].coefficient))), exponent))
                continue
            if not function and len(base) == 1 and (base[0].coefficient > 0 or exponent % 1 == 0):
                coefficient *= np.float64(base[0].coefficient) ** exponent
                pending += [f._replace(exponent=f.exponent * exponent) for f in base[0].factors]
                continue
        exponents[base, function] = exponents.get((base, function), 0) + exponent
    result = [Factor(base, power, f) for (base, f), power in exponents.items() if power != 0]
    if argument := normalize(tuple(exp_argument)):
        result.append(Factor(argument, 1.0, EXP))
    return Term(float(coefficient), tuple(result))
