"""The optional dependencies of the models."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

_MODULES = {
    "formulas": {"numpy": "NumPy", "scipy": "SciPy", "sympy": "SymPy"},
    "sklearn": {"sklearn": "scikit-learn"},
}


def require_extra(extra: str, feature: str) -> None:
    if missing := [name for module, name in _MODULES[extra].items() if not find_spec(module)]:
        raise ImportError(
            f"{feature} needs {' and '.join(missing)}: pip install 'kan_kernels[{extra}]'"
        )


def import_estimator(name: str) -> Any:
    if name not in ("KANRegressor", "KANClassifier"):
        raise AttributeError(f"module 'kan_kernels' has no attribute {name!r}")
    require_extra("sklearn", f"kk.{name}")
    return getattr(import_module("kan_kernels.models.estimators"), name)
