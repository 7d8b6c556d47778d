"""Kolmogorov-Arnold layers on fused Triton kernels."""

from . import functional
from .backends.constraints import use_backend
from .bases import (
    RBF,
    Basis,
    Bernstein,
    BSpline,
    Chebyshev,
    Fourier,
    Jacobi,
    KernelTerms,
    Legendre,
    MexicanHat,
    Sine,
)
from .interop.conv import NormalizedKANConv
from .interop.conversion import convert
from .interop.formats import from_state_dict
from .interop.modules import NormalizedKAN
from .layers import DimwiseKANLinear, KANFeedForward, KANLayer, KANLinear
from .layers.conv import KANConv1d, KANConv2d, KANConv3d
from .layers.migration import register_moved_modules as _register_moved_modules
from .layers.rational import GroupRational
from .models.errors import FormulaNotFoundError
from .models.extras import import_estimator as _import_estimator
from .models.formulas import find_formula
from .models.kan import KAN
from .tools.grids import update_grids
from .tools.plotting import plot

_register_moved_modules()
# KANRegressor and KANClassifier need scikit-learn, so they are imported on use and not by `*`.
__getattr__ = _import_estimator

__all__ = [
    "KAN",
    "RBF",
    "BSpline",
    "Basis",
    "Bernstein",
    "Jacobi",
    "Legendre",
    "MexicanHat",
    "Chebyshev",
    "DimwiseKANLinear",
    "FormulaNotFoundError",
    "Fourier",
    "GroupRational",
    "KANConv1d",
    "KANConv2d",
    "KANConv3d",
    "KANFeedForward",
    "KANLayer",
    "KANLinear",
    "KernelTerms",
    "NormalizedKAN",
    "NormalizedKANConv",
    "Sine",
    "convert",
    "find_formula",
    "from_state_dict",
    "functional",
    "plot",
    "update_grids",
    "use_backend",
]
