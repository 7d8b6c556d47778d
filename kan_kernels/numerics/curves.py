"""The curves on the edges of a layer: their values, strengths and regularisation."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..bases import Basis
from ..bases.activations import ACTIVATIONS

_BLOCK_ELEMENTS = 2**22


class Curves(NamedTuple):
    """The edges of any layer in one layout, where `count` edges start at each input.

    Edge [c, i] is scale · (Σ_m coefficients[m] · B_m(x[i]) + base_weight · activation(x[i])).
    """

    basis: Basis
    parameters: Sequence[Tensor]  # of the basis
    coefficients: Tensor  # (count or 1, terms, in)
    base_weight: Tensor | None  # (count or 1, in)
    activation: str | None
    scale: Tensor | None  # (count, in)
    mask: Tensor  # (count, in)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of computations and their results."""
        return torch.promote_types(self.coefficients.dtype, torch.float32)


def evaluate_terms(curves: Curves, x: Tensor) -> Tensor:
    """(rows, in) -> (rows, terms, in)"""
    parameters = [tensor.to(curves.dtype)[..., None] for tensor in curves.parameters]
    return curves.basis.formula(x.to(curves.dtype).T, *parameters).permute(2, 0, 1)


def evaluate_curves(curves: Curves, x: Tensor) -> Tensor:
    """(rows, in) -> (rows, count, in)"""
    x = x.to(curves.dtype)
    values = torch.einsum("cmi,nmi->nci", curves.coefficients.to(x), evaluate_terms(curves, x))
    if curves.base_weight is not None and curves.activation is not None:
        values = values + curves.base_weight * ACTIVATIONS[curves.activation].forward(x)[:, None]
    return _scale_edges(curves, values)


def make_default_inputs(curves: Curves, row_count: int) -> Tensor:
    """Uniformly spaced points over the `usual_range` of each input, (row_count, in)."""
    low, high = curves.basis.usual_range(*[tensor.detach() for tensor in curves.parameters])
    steps = torch.linspace(0, 1, row_count, device=curves.mask.device, dtype=curves.dtype)
    return (low + (high - low) * steps[:, None]).expand(-1, curves.mask.shape[1])


def compute_edge_strengths(curves: Curves, x: Tensor | None) -> Tensor:
    """The root mean square of each edge over the rows of x, (count, in)."""
    return _compute_rms(evaluate_curves, curves, x)


@torch.no_grad()
def compute_term_strengths(curves: Curves, x: Tensor | None) -> Tensor:
    """The root mean square of each term on the edge where it is largest, (terms,)."""
    sizes = curves.coefficients.abs()
    factors = _scale_edges(curves, sizes.new_ones((), dtype=curves.dtype)).abs()
    if len(sizes) == 1:
        factors = factors.amax(0, keepdim=True)
    largest = (sizes * factors[:, None]).amax(0)
    return (_compute_rms(evaluate_terms, curves, x) * largest).amax(1)


def compute_l1_and_entropy(curves: Curves) -> tuple[Tensor, Tensor]:
    """The sum of the edges' mean absolute coefficients, and the entropy of their fractions."""
    sizes = _scale_edges(curves, curves.coefficients.abs().mean(1, dtype=curves.dtype)).abs()
    total = sizes.sum()
    fractions = sizes / torch.where(total > 0, total, 1)
    # The `where` keeps the gradient of 0·log 0 finite.
    return total, -(fractions * torch.where(fractions > 0, fractions, 1).log()).sum()


def _scale_edges(curves: Curves, values: Tensor) -> Tensor:
    if curves.scale is not None:
        values = values * curves.scale
    return torch.where(curves.mask, values, 0)


@torch.no_grad()
def _compute_rms(
    evaluate: Callable[[Curves, Tensor], Tensor], curves: Curves, x: Tensor | None
) -> Tensor:
    terms, (count, in_features) = curves.basis.terms, curves.mask.shape
    x = make_default_inputs(curves, 4 * terms + 33) if x is None else x
    total = x.new_zeros((), dtype=curves.dtype)
    for block in x.split(max(1, _BLOCK_ELEMENTS // (in_features * max(count, terms)))):
        total = total + evaluate(curves, block).to(curves.dtype).square().sum(0)
    return (total / len(x)).sqrt()
