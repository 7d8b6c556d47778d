"""The functions that a formula may contain."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import sympy

SympyFunction = Callable[[sympy.Expr], sympy.Expr]


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    """A function of one argument. `cost` is what it adds to an expression's complexity."""

    symbolic: SympyFunction
    value: Callable[[Any], Any]
    derivative: Callable[[Any], Any]
    cost: float

    def __repr__(self) -> str:
        return str(self.symbolic(sympy.Symbol("z")))


def compile_function(symbolic: SympyFunction, cost: float = 3) -> Function:
    z = sympy.Symbol("z", real=True)
    try:
        expression = symbolic(z)
        is_valid = expression.free_symbols == {z}
    except (TypeError, AttributeError):
        is_valid = False
    if not is_valid:
        raise ValueError(f"expected a SymPy function of one argument, got {symbolic!r}")
    value, derivative = (
        sympy.lambdify(z, formula, ["scipy", "numpy"])
        for formula in (expression, expression.diff(z))
    )
    return Function(symbolic, value, derivative, cost)


EXP, LOG, SIN, COS = (compile_function(f, 2) for f in (sympy.exp, sympy.log, sympy.sin, sympy.cos))
GAUSSIAN = compile_function(lambda z: sympy.exp(-(z**2)), 4)
TANH, ATAN, ASIN, TAN, ABS = map(
    compile_function, (sympy.tanh, sympy.atan, sympy.asin, sympy.tan, sympy.Abs)
)


@cache
def get_functions(extra_functions: Iterable[SympyFunction] = ()) -> tuple[Function, ...]:
    """The functions that curves are matched to. A cosine is a sine with a phase."""
    return (
        EXP,
        LOG,
        SIN,
        TANH,
        ATAN,
        ASIN,
        TAN,
        ABS,
        GAUSSIAN,
        *map(compile_function, extra_functions),
    )
