"""The coefficients of the Jacobi polynomials' recurrence."""

import triton
import triton.language as tl

from ...bases import Jacobi
from ..intrinsics import reciprocal
from ..terms import BasisFunctions, load_parameters
from .legendre import get_order, make_recurrence


@triton.jit
def _prepare(parameters: tl.tuple, step: tl.tensor, i: tl.tensor) -> tl.tuple:
    alpha, beta = load_parameters(parameters, step, i)
    n, seed = get_order(step, i)
    total = 2 * n + (alpha + beta)
    # At n = 1 the factors in each `where` cancel, and can be 0.
    scale = reciprocal(2 * n * tl.where(n > 1, (total - n) * (total - 2), 1.0))
    slope = scale * total * tl.where(n > 1, (total - 1) * (total - 2), 1.0)
    intercept = scale * (alpha - beta) * tl.where(n > 1, (total - 1) * (alpha + beta), 1.0)
    return slope, intercept, scale * 2 * (n + alpha - 1) * (n + beta - 1) * total, seed


def get_functions(basis: Jacobi) -> BasisFunctions:
    return make_recurrence(_prepare)
