"""Rounding an expression's constants as far as the data allow, and writing it in SymPy."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
import sympy

from .expressions import Expression, Factor, Term, get_parameters, iterate_nodes
from .fitting import Regression, compute_covariance, fix_parameter, get_identifiable_mask
from .functions import COS, LOG, SIN

_MIN_SLACK = 2e-7**2  # constants that were computed in float32 are this far off
# Each irrational unit, with how much less likely it is than a plain fraction.
_UNITS = {sympy.S.One: 1, sympy.pi: 2, 1 / sympy.pi: 4, 1 / sympy.sqrt(2 * sympy.pi): 16}
_UNITS |= dict.fromkeys([sympy.sqrt(2), sympy.sqrt(3), sympy.pi**2, sympy.pi**-2], 24)
_UNITS |= dict.fromkeys([1 / sympy.log(2), 1 / sympy.log(10), sympy.log(2)], 48)
_UNITS |= dict.fromkeys([sympy.sqrt(sympy.pi), 1 / sympy.sqrt(sympy.pi)], 48)
_UNIT_VALUES = {unit: float(unit) for unit in _UNITS}
_MAX_COINCIDENCE = 0.2  # the probability that an arbitrary value is as close to a simple one


def round_constants(
    regression: Regression, expression: Expression, relative_slack: float
) -> sympy.Expr:
    """Fixes constants in turn and refits the rest. Each may add this much to the squared error."""
    expression = _normalize_scales(expression)
    nodes, parameters = list(iterate_nodes(expression)), get_parameters(expression)
    is_free = get_identifiable_mask(expression, None)
    exact = {i: sympy.Rational(parameters[i]) for i, free in enumerate(is_free) if not free}
    expression, error = regression.fit_parameters(expression, is_free, 30)
    rejected: set[tuple[int, sympy.Expr]] = set()
    while any(is_free):
        slack = max(relative_slack * error**2, _MIN_SLACK)
        indices, parameters = np.flatnonzero(is_free), get_parameters(expression)
        covariance = compute_covariance(regression.compute_jacobian(expression, is_free))
        options = [
            (rank, column, target)
            for column, index in enumerate(indices)
            for rank, target in _list_targets(
                parameters[index],
                math.sqrt(slack * abs(covariance[column, column])),
                isinstance(nodes[index], Factor),
            )
            if (index, target) not in rejected
        ]
        if not options:
            break
        _, column, target = min(options, key=lambda option: option[:2])
        index = indices[column]
        is_free[index] = False
        start = fix_parameter(regression, expression, indices, covariance, column, float(target))
        rounded, rounded_error = regression.fit_parameters(start, is_free, 30)
        if rounded_error**2 <= error**2 + 1.1 * slack:
            expression, error, exact[index] = rounded, rounded_error, target
        else:
            is_free[index] = True
            rejected.add((index, target))
    values = [exact.get(i, sympy.Float(v)) for i, v in enumerate(get_parameters(expression))]
    return _simplify(_convert_to_sympy(expression, iter(values)))


def _normalize_scales(expression: Expression) -> Expression:
    """Scales each nested sum to a leading coefficient of ±1, and reduces each phase."""
    terms = []
    for coefficient, factors in expression:
        scaled = []
        for factor in factors:
            if not isinstance(factor.base, int):
                base = sorted(_normalize_scales(factor.base), key=lambda term: not term.factors)
                if factor.is_sum:
                    leading = base[0].coefficient
                    divisor = leading if factor.exponent % 1 == 0 else abs(leading)
                    coefficient *= np.float64(divisor) ** factor.exponent
                    base = [Term(term.coefficient / divisor, term.factors) for term in base]
                elif factor.function in (SIN, COS) and not base[-1].factors:
                    phase = base[-1].coefficient + (factor.function is COS) * math.pi / 2
                    turns = _count_quarter_turns(phase, factor.exponent % 1 == 0)
                    base[-1] = Term(phase - turns * math.pi / 2)
                    coefficient *= (-1.0) ** factor.exponent if turns % 4 > 1 else 1
                    factor = factor._replace(function=COS if turns % 2 else SIN)
                factor = factor._replace(base=tuple(base))
            scaled.append(factor)
        terms.append(Term(float(coefficient), tuple(scaled)))
    return _absorb_logarithm_scales(terms)


def _absorb_logarithm_scales(terms: list[Term]) -> Expression:
    """Rewrites a·p·log(k·u) + b·p as a·p·log(u) + (b + a·log k)·p."""
    indices = {frozenset(term.factors): index for index, term in enumerate(terms)}
    for index, (_, factors) in enumerate(terms):
        for position, factor in enumerate(factors):
            sibling = indices.get(frozenset(factors) - {factor})
            if factor[1:] != (1, LOG) or isinstance(factor.base, int) or sibling is None:
                continue
            coefficient, k = terms[index].coefficient, abs(factor.base[0].coefficient)
            base = tuple(Term(term.coefficient / k, term.factors) for term in factor.base)
            scaled = (*factors[:position], Factor(base, 1.0, LOG), *factors[position + 1 :])
            terms[index], offset = Term(coefficient, scaled), coefficient * math.log(k)
            terms[sibling] = Term(terms[sibling].coefficient + offset, terms[sibling].factors)
            break
    return tuple(terms)


def _count_quarter_turns(phase: float, allows_negation: bool) -> int:
    """The multiple of π/2 whose removal leaves a round phase, or else the smallest phase."""
    nearest = round(phase / (math.pi / 2))
    options = [k for k in range(nearest - 2, nearest + 3) if allows_negation or k % 4 < 2]
    remainders = {k: phase - k * math.pi / 2 for k in options}
    return min(
        options, key=lambda k: (abs(math.remainder(remainders[k], 0.05)) > 1e-5, abs(remainders[k]))
    )


def _list_targets(
    value: float, radius: float, is_exponent: bool
) -> Iterator[tuple[float, sympy.Expr]]:
    """Simple numbers within `radius` of `value`, each with a rank that is lower if it is better."""
    if abs(value) <= radius:
        yield 0, sympy.S.Zero
    if abs(abs(value) - 1) <= radius:
        yield 1e-30, sympy.Integer(int(math.copysign(1, value)))
    if not 1e-300 < abs(value) < 1e300:
        return
    for unit, rarity in list(_UNITS.items())[: 1 if is_exponent else None]:
        ratio = value / _UNIT_VALUES[unit]
        for fraction in {Fraction(ratio).limit_denominator(q) for q in (1, 2, 4, 12, 32, 100)}:
            p, q = abs(fraction.numerator), fraction.denominator
            coincidence = rarity * p * q * radius / abs(value)
            is_simple = 0 < p <= 1e4 if q == rarity == 1 else 0 < p * q <= 100
            is_close = abs(fraction - ratio) * _UNIT_VALUES[unit] <= radius
            if is_simple and is_close and coincidence < _MAX_COINCIDENCE:
                yield coincidence, sympy.Rational(fraction) * unit
    for digits in range(1, 16):
        if abs(float(text := f"{value:.{digits}g}") - value) <= radius:
            yield digits, sympy.Integer(text) if text.lstrip("-").isdigit() else sympy.Float(text)
            break


def _convert_to_sympy(expression: Expression, values: Iterator[sympy.Expr]) -> sympy.Expr:
    def convert_factor(factor: Factor) -> sympy.Expr:
        exponent, (base, _, function) = next(values), factor
        inner = (
            sympy.Symbol(f"x{base}") if isinstance(base, int) else _convert_to_sympy(base, values)
        )
        return (function.symbolic(inner) if function else inner) ** exponent

    return sympy.Add(
        *(sympy.Mul(next(values), *map(convert_factor, t.factors)) for t in expression)
    )


def _simplify(formula: sympy.Expr) -> sympy.Expr:
    """The shortest of several equal forms of each subexpression. `sympy.simplify` is far slower."""
    if formula.is_Atom or sympy.count_ops(formula) > 80:
        return formula
    formula = formula.func(*map(_simplify, formula.args))
    forms = [formula]
    if isinstance(formula, sympy.exp):
        for logarithm in sympy.Mul.make_args(formula.args[0]):
            if isinstance(logarithm, sympy.log):
                forms.append(logarithm.args[0] ** (formula.args[0] / logarithm))
    elif formula.is_Add or formula.is_Mul:
        expanded = sympy.expand(formula, deep=False, power_exp=False, log=False)
        forms += [expanded, sympy.factor_terms(formula), sympy.together(formula)]
        forms += [
            sympy.collect(expanded, symbol) for symbol in sorted(formula.free_symbols, key=str)
        ]
        degree = sum(abs(power.exp) for power in formula.atoms(sympy.Pow) if power.exp.is_Number)
        if sympy.count_ops(formula) + degree <= 40 and not formula.has(sympy.Float):
            forms += [sympy.factor(formula), sympy.factor_terms(sympy.cancel(formula))]
            if len(formula.atoms(sympy.sin, sympy.cos)) > 1:
                forms.append(sympy.fu(formula))
    return min(forms, key=sympy.count_ops)


def evaluate_formula(formula: sympy.Expr, x: np.ndarray) -> np.ndarray:
    """The values on x (variables, rows) of a formula in x0, x1, …"""
    function = sympy.lambdify(sympy.symbols(f"x:{len(x)}"), formula, ["scipy", "numpy"])
    return np.broadcast_to(function(*x), x.shape[1:])


def rename_variables(formula: sympy.Expr, names: Sequence[str]) -> sympy.Expr:
    """Names are never parsed: each becomes a symbol as it is."""
    symbols = {sympy.Symbol(f"x{index}"): sympy.Symbol(name) for index, name in enumerate(names)}
    return formula.xreplace(symbols)
