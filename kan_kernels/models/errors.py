"""The error that reports a formula that does not fit."""

from typing import Any


class FormulaNotFoundError(ValueError):
    """No formula fits the data.

    Attributes:
        formula: the best candidate, a SymPy expression.
        error: its RMS error, relative to the standard deviation of the targets.
    """

    def __init__(self, message: str, formula: Any = None, error: float = float("nan")) -> None:
        super().__init__(message)
        self.formula, self.error = formula, error


def check_tolerance(tolerance: float) -> None:
    if not tolerance >= 0:
        raise ValueError(f"expected a tolerance of at least 0, got {tolerance}")
