import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model_support import fit_model, make_table

import kan_kernels as kk
from formula_recovery import run_case
from kan_kernels.numerics.symbolic import expressions, functions
from kan_kernels.numerics.symbolic.expressions import Factor, Term
from kan_kernels.numerics.symbolic.fitting import Regression
from kan_kernels.numerics.symbolic.matching import match_curve
from kan_kernels.numerics.symbolic.rounding import round_constants

X = np.random.default_rng(0).uniform(1, 3, (300, 3))
EXPRESSIONS = st.recursive(
    st.integers(0, 2),
    lambda bases: st.lists(
        st.builds(
            Term,
            st.sampled_from([0.3, 0.7]),
            st.lists(
                st.builds(
                    Factor,
                    bases,
                    st.sampled_from([1.0, -1.0, 2.0, 0.5, 0.3]),
                    st.sampled_from([None, None, functions.EXP, functions.LOG, functions.ATAN]),
                ),
                max_size=2,
            ).map(tuple),
        ),
        min_size=1,
        max_size=2,
    ).map(tuple),
    max_leaves=5,
).filter(lambda expression: not isinstance(expression, int))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(EXPRESSIONS)
def test_normal_form_and_jacobian(expression):
    x, parameters = X[:4].T + 1, np.array(expressions.get_parameters(expression))
    with np.errstate(all="ignore"):
        values = expressions.evaluate(expression, x)
        if not abs(values).max() < 1e6:
            return
        normalized = expressions.evaluate(expressions.normalize(expression), x)
        jacobian = Regression(x, values, np.ones(4)).compute_jacobian(expression, [True] * 100)
        for row, step in zip(jacobian, np.eye(len(parameters)), strict=True):
            # A complex step gives the derivative without cancellation.
            value = expressions.run_forward(expression, x, iter(parameters + 1e-30j * step))[0]
            if abs(value.imag).max() < 1e-20:  # otherwise a negative base has a complex power
                np.testing.assert_allclose(row, value.imag * 1e30, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(normalized, values, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["EXP", "LOG", "SIN", "TANH", "ATAN", "GAUSSIAN"])
def test_curve_matching(name):
    function, u = getattr(functions, name), np.linspace(100, 300, 100)
    offset = 0.1 if name == "LOG" else -1.5
    values = 3 - 2 * function.value(0.02 * (u - 100) + offset)
    with np.errstate(all="ignore"):
        expression = match_curve(u, values, functions.get_functions())
    assert [factor.function for term in expression for factor in term.factors] == [function]
    np.testing.assert_allclose(expressions.evaluate(expression, u[None]), values, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "ranges"),
    [
        ("x0*x1/(4*pi*x2*x3**2)", [(1, 5)] * 4),
        ("6.674e-11*x0/x2**2", [(1e22, 1e24), (-1, 1), (1e6, 1e7)]),
        ("x0*x1*(1/x2 - 1/x3)", [(1, 5)] * 4),
        ("x0*exp(-x1*x2)*cos(3*x2)", [(1, 5), (0.1, 1), (0, 4)]),
        ("sin(2*x0 + 1)", [(-2, 2)]),
        ("x0*(x1 + 1)**x2", [(100, 1000), (0.01, 0.2), (1, 20)]),
    ],
)
def test_clean_formula_is_recovered_exactly(text, ranges):
    result = run_case(text, ranges, noise=0, seed=0)
    assert result["outcome"] == "recovered" and float(result["error"]) < 1e-12
    assert result["extra_operations"] <= 2


def test_rounding_removes_redundant_constants():
    ratio = (Term(3.7, (Factor(0), Factor(1, -1.0))),)
    expression = (Term(2.0, (Factor(ratio, 1.0, functions.LOG),)), Term(-2 * np.log(3.7)))
    regression = Regression.from_data(X.T, 2 * np.log(X[:, 0] / X[:, 1]))
    assert str(round_constants(regression, expression, 0.01)) == "2*log(x0/x1)"


def test_noisy_formula_is_rounded_and_repeats():
    y = X[:, 0] * X[:, 1] ** 2 / 2 + 0.03 * np.random.default_rng(1).normal(size=300)
    random_state = torch.get_rng_state()
    for _ in range(2):
        assert str(kk.find_formula(X, y, effort=0.01)) == "x0*x1**2/2"
    assert torch.equal(torch.get_rng_state(), random_state)


def test_names_are_symbols_and_constant_columns_are_ignored():
    names = ["x1", "constant", "raise SystemExit('a b')"]
    frame = pd.DataFrame(dict(zip(names, (X[:, 0], 4.0, X[:, 1]), strict=True)))
    first, _, second = map(sympy.Symbol, names)
    assert kk.find_formula(frame, X[:, 0] / X[:, 1]) == first / second
    formula = kk.find_formula(X[:, :2], X[:, 0] / X[:, 1], feature_names=["pi", "E"])
    assert formula == sympy.Symbol("pi") / sympy.Symbol("E")
    assert kk.find_formula(X, np.full(300, 2.5)) == 2.5


def test_many_irrelevant_columns():
    x = np.random.default_rng(0).uniform(1, 2, (300, 9))
    assert str(kk.find_formula(x, x[:, 8] / x[:, 6])) == "x8/x6"


@pytest.mark.parametrize("outlier", [0, 1e9])
def test_noise_alone_raises(outlier):
    y = np.random.default_rng(2).normal(size=300) + outlier * (np.arange(300) == 7)
    with pytest.raises(kk.FormulaNotFoundError, match="held-out") as error:
        kk.find_formula(X, y, effort=0.003)
    assert error.value.error > 0.3 and isinstance(error.value.formula, sympy.Expr)


def test_systematic_error_raises_or_warns():
    y = X[:, 0] + 0.02 * (np.floor(3 * X[:, 1]) % 2)
    with pytest.raises(kk.FormulaNotFoundError):
        kk.find_formula(X[:, :2], y, effort=1e-3)
    with pytest.warns(UserWarning, match="approximation"):
        kk.find_formula(X[:, :2], y, effort=1e-3, tolerance=0.1)


def test_to_symbolic_with_two_outputs_and_an_extra_function():
    x = 2 * make_table(300, 2)
    y = torch.stack([torch.erf(x[:, 0]) + 3 * x[:, 1], x[:, 1] ** 2], 1)
    model = fit_model([2, 2], x, y, max_grid_size=20).prune(x)
    formulas = model.to_symbolic(x, y, feature_names=["a", "b"], extra_functions=[sympy.erf])
    assert list(map(str, formulas)) == ["3*b + erf(a)", "b**2"]


def test_to_symbolic_refuses_a_poor_match_and_a_dense_model():
    model, x = kk.KAN([1, 1], kk.BSpline(60), base=False), make_table(200, 1, "cpu")
    with pytest.raises(kk.FormulaNotFoundError, match="tolerance=0.05"):
        model.to_symbolic(x)
    with pytest.raises(ValueError, match="at most 100 edges, got 200"):
        kk.KAN([1, 100, 1]).to_symbolic(x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.where(X > 2.99, np.nan, X)}, "x to be finite"),
        ({"y": np.full(300, np.inf)}, "y to be finite"),
        ({"y": X[:10, 0]}, "300 and 10"),
        ({"x": X[:10], "y": X[:10, 0]}, "at least 30 rows, got 10"),
        ({"x": X.round()[:, :1], "y": X.round()[:, 0]}, "distinct rows, got 3"),
        ({"x": np.ones((300, 2))}, "no column of x varies"),
        ({"x": np.tile(X, 20)}, "at most 50 columns in x, got 60"),
        ({"y": X}, r"\(rows, 1\)"),
        ({"feature_names": ["a", "a", "b"]}, "3 distinct strings"),
        ({"feature_names": "abc"}, "3 distinct strings"),
        ({"extra_functions": [np.sin]}, "SymPy function"),
        ({"effort": 0}, "effort"),
        ({"tolerance": float("nan")}, "tolerance"),
    ],
)
def test_invalid_input(changes, message):
    with pytest.raises(ValueError, match=message):
        kk.find_formula(**{"x": X, "y": X[:, 0]} | changes)
