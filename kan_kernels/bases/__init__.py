"""The bases: their configuration, initial parameters and PyTorch formulas."""

from collections.abc import Callable

from .base import Basis, KernelTerms
from .bernstein import Bernstein
from .bspline import BSpline
from .chebyshev import Chebyshev
from .fourier import Fourier
from .jacobi import Jacobi
from .legendre import Legendre
from .rbf import RBF
from .sine import Sine
from .wavelet import MexicanHat

__all__ = [
    "RBF",
    "BSpline",
    "Basis",
    "Bernstein",
    "Chebyshev",
    "Fourier",
    "Jacobi",
    "KernelTerms",
    "Legendre",
    "MexicanHat",
    "Sine",
]

_BASES_BY_NAME: dict[str, Callable[[], Basis]] = {
    "sine": Sine,
    "fourier": Fourier,
    "rbf": RBF,
    "bspline": BSpline,
    "chebyshev": Chebyshev,
    "legendre": Legendre,
    "jacobi": Jacobi,
    "bernstein": Bernstein,
    "wavelet": MexicanHat,
}


def as_basis(basis: Basis | str) -> Basis:
    """`basis` itself, or the default object of the basis with that name."""
    if isinstance(basis, Basis):
        return basis
    if isinstance(basis, str) and basis in _BASES_BY_NAME:
        return _BASES_BY_NAME[basis]()
    raise ValueError(
        f"expected basis to be one of {list(_BASES_BY_NAME)} or a Basis object, got {basis!r}"
    )
