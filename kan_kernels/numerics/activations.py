"""Expressing a sampled activation function as a base activation plus B-splines."""

import torch
from torch import Tensor

from ..bases import BSpline
from ..bases.activations import ACTIVATIONS
from .initialization import make_basis_parameters

EXACT_TOLERANCE = 1e-7


def make_probe_points() -> Tensor:
    """From -1000 to 1000, and dense near zero, where activations bend."""
    return torch.linspace(-7.6, 7.6, 4097, dtype=torch.float64, device="cpu").sinh()


def find_closest_activation(x: Tensor, y: Tensor) -> tuple[str, Tensor]:
    """The name of the base activation closest to y = f(x), and y minus that activation."""
    residuals = {name: y - activation.forward(x) for name, activation in ACTIVATIONS.items()}
    return min(residuals.items(), key=lambda item: float(item[1].abs().max()))


def fit_spline(spline: BSpline, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Least-squares coefficients (terms,) of y on the initial knots, and y minus the fit."""
    knots = make_basis_parameters(spline, 1)["knots"]
    design = spline.formula(x[None], knots[..., None])[:, 0].T
    coefficients = torch.linalg.lstsq(design, y[:, None], driver="gelsd").solution[:, 0]
    return coefficients, y - design @ coefficients
