"""The Triton functions of each built-in basis, and the lookup for any basis."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ... import bases
from ..terms import BasisFunctions, KernelBasis, load_parameters
from . import bernstein, bspline, chebyshev, fourier, jacobi, legendre, rbf, sine, wavelet

_REGISTRY: dict[type, Callable[[Any], BasisFunctions]] = {
    bases.Bernstein: bernstein.get_functions,
    bases.BSpline: bspline.get_functions,
    bases.Chebyshev: chebyshev.get_functions,
    bases.Fourier: fourier.get_functions,
    bases.Jacobi: jacobi.get_functions,
    bases.Legendre: legendre.get_functions,
    bases.MexicanHat: wavelet.get_functions,
    bases.RBF: rbf.get_functions,
    bases.Sine: sine.get_functions,
}
_TUNED_FAMILIES: dict[type, str] = {
    bases.BSpline: "bspline",
    bases.Fourier: "fourier",
    bases.Sine: "sine",
}
_HOOKS = {"formula", "get_recurrence", "kernel_terms"}
_intern = cache(KernelBasis)


def get_kernel_basis(
    basis: bases.Basis, parameter_count: int, dtype: torch.dtype
) -> KernelBasis | None:
    """From the `kernel_terms` hook or else the registry; None if the basis has neither."""
    # A subclass that overrides the formula must not run the functions of its parent.
    owner = next(cls for cls in type(basis).__mro__ if cls in _REGISTRY or _HOOKS & set(vars(cls)))
    if owner in _REGISTRY and set(basis.learned) <= set(owner.learned):  # type: ignore[attr-defined]
        functions = _REGISTRY[owner](basis)
    elif "kernel_terms" in vars(owner) and (terms := basis.kernel_terms()) is not None:
        constant_count = terms.constants if terms.prepare else parameter_count
        prepare = terms.prepare or load_parameters
        functions = BasisFunctions(prepare, constant_count, terms.value, terms.derivatives)
    else:
        return None
    if dtype.itemsize == 2 and functions.term in sine.HALF_PRECISION_VARIANTS:
        term, derivatives = sine.HALF_PRECISION_VARIANTS[functions.term]
        functions = functions._replace(term=term, derivatives=derivatives)
    family = "bspline" if functions.state_size else _TUNED_FAMILIES.get(owner, "rbf")
    return _intern(functions, family)
