"""Initial values, scaled so that the output's variance depends on neither terms nor inputs."""

import math

import torch
from torch import Tensor

from ..bases import Basis
from ..bases.activations import ACTIVATIONS
from ..utils.parameters import distribute_like

# The mean square that the basis terms add to an output, for standard normal inputs.
_POWER = 0.1
_PROBE_FEATURES, _PROBE_POINTS = 8, 64


def make_basis_parameters(basis: Basis, in_features: int) -> dict[str, Tensor]:
    """The validated `initial_parameters` of `basis`, on the CPU."""
    with torch.device("cpu"):
        initial = basis.initial_parameters(in_features)
    for name in (*basis.fixed, *basis.shared, *basis.learned):
        if name not in initial:
            raise ValueError(f"expected a parameter of {basis}, {list(initial)}, got {name!r}")
    for name, value in initial.items():
        # A learned parameter has a row for each term, or one row for all terms.
        rows = basis.terms if name in basis.learned and len(value) != 1 else len(value)
        if value.shape not in ((rows, 1), (rows, in_features)):
            raise ValueError(
                f"expected {name} of shape ({rows}, {in_features} or 1), got {tuple(value.shape)}"
            )
    return {name: t[:, :1] if name in basis.shared else t for name, t in initial.items()}


def get_basis_shapes(basis: Basis, in_features: int) -> dict[str, torch.Size]:
    with torch.random.fork_rng(devices=[]):
        return {name: t.shape for name, t in make_basis_parameters(basis, in_features).items()}


@torch.no_grad()
def initialize_weights(
    basis: Basis,
    activation: str | None,
    weight: Tensor,
    amplitude: Tensor | None,
    base_weight: Tensor | None,
    bias: Tensor | None,
) -> None:
    """Fills the tensors in place. Without `amplitude`, weight is (out, terms, *fan-in)."""
    fan_in_shape = weight.shape[2:] if amplitude is None else weight.shape[1:]
    linear_bound = math.prod(fan_in_shape) ** -0.5  # as nn.Linear
    # The variance of a uniform distribution is a third of its squared bound.
    bounds = _compute_term_scales(basis).view(-1, *[1] * len(fan_in_shape)) * math.sqrt(3 * _POWER)
    gain = _compute_gain(activation or "silu")
    weight.uniform_(-linear_bound, linear_bound)
    if amplitude is None:
        weight.mul_(distribute_like(weight, bounds))
        if base_weight is not None:
            base_weight.uniform_(-linear_bound * gain, linear_bound * gain)
    else:
        amplitude.uniform_(-1, 1).mul_(distribute_like(amplitude, bounds * math.sqrt(3)))
        if base_weight is not None:
            base_weight.fill_(gain)
    if bias is not None:
        bias.uniform_(-linear_bound, linear_bound)


def _make_normal_quantiles() -> Tensor:
    ranks = torch.arange(_PROBE_POINTS, dtype=torch.float64, device="cpu")
    return torch.special.ndtri((ranks + 0.5) / _PROBE_POINTS)


def _compute_gain(activation: str) -> float:
    """The factor that gives `activation` the mean square of SiLU on standard normal inputs."""
    if activation == "silu":
        return 1.0
    x = _make_normal_quantiles()
    return float(ACTIVATIONS["silu"].forward(x).norm() / ACTIVATIONS[activation].forward(x).norm())


def _compute_term_scales(basis: Basis) -> Tensor:
    """Scales s with a mean of 1 for Σ_m (s_m · B_m(x))²."""
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        x = _make_normal_quantiles().expand(_PROBE_FEATURES, -1)
        initial = make_basis_parameters(basis, _PROBE_FEATURES).values()
        terms = basis.formula(x, *[parameter.double()[..., None] for parameter in initial])
        if terms.shape != (basis.terms, *x.shape):
            raise ValueError(
                f"expected the formula of {basis} to give (terms, in, rows) = "
                f"{(basis.terms, *x.shape)}, got {tuple(terms.shape)}"
            )
        scales = basis.initial_scales().double()
        power = (scales[:, None, None] * terms).square().sum(0).nanmean()
        # The lower bound is for a grid far from zero, where few probe points lie.
        return scales / power.clamp(min=0.1).sqrt()
