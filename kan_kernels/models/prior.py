"""A Gaussian prior that prefers smooth curves, with its strengths estimated from the data."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..bases import Basis, BSpline
from .block import KANBlock
from .jacobian import list_parameters

_INITIAL_STRENGTH = 1e-4
_STRENGTH_RANGE = (1e-18, 1e3)
_MAX_STRENGTH_RATIO = 4.0  # for each update, since the estimate is poor far from a minimum


class SmoothnessPrior:
    """The penalty ½ Σ_g strength[g] · w_gᵀ S w_g on the vector of all parameters.

    The term weights and the base weights form two groups for each input of the model, and two for
    each later layer. MacKay's evidence update takes a group's strength to zero on clean data, and
    raises it where the data cannot tell the group's curves from noise.

    Attributes:
        edge_indices: for each block, the indices of each edge's weights, (sums, in, weights).
    """

    def __init__(self, blocks: Sequence[KANBlock], previous: "SmoothnessPrior | None") -> None:
        like = blocks[0].layer.weight
        sizes = [[parameter.numel() for parameter in list_parameters(block)] for block in blocks]
        total, input_count = sum(map(sum, sizes)), like.shape[2]
        indices = torch.arange(total, device=like.device).split([sum(part) for part in sizes])
        self.matrix, self.edge_indices = like.new_zeros(total, total), []
        self.groups = torch.zeros(total, dtype=torch.long, device=like.device)  # 0 has no penalty
        for depth, block in enumerate(blocks):
            layer, parts = block.layer, indices[depth].split(sizes[depth])
            edges = parts[0].view_as(layer.weight).mT
            self.matrix[edges[..., None], edges[..., None, :]] = _make_roughness(
                layer.basis.description
            ).to(like)
            groups = (
                torch.arange(input_count, device=like.device)
                if depth == 0
                else input_count + depth - 1
            )
            self.groups[edges] = ((2 * groups + 1) * layer.mask)[..., None]
            if layer.base_weight is not None:
                base = parts[1].view_as(layer.base_weight)
                self.matrix[base, base] = 1
                self.groups[base] = (2 * groups + 2) * layer.mask
                edges = torch.cat([edges, base[..., None]], 2)
            self.edge_indices.append(edges)
        self.matrix *= (self.groups > 0)[:, None]
        self.strengths = like.new_full((2 * (input_count + len(blocks)) - 1,), _INITIAL_STRENGTH)
        if previous:
            self.strengths = previous.strengths.clone()
        if not previous or len(previous.groups) < total:
            # A new grid starts weakly penalised, since a coarser one took fine detail for noise.
            self.strengths[1::2].clamp_(
                max=20 * _INITIAL_STRENGTH / max(float(self.matrix.max()), 1)
            )

    def compute_hessian(self) -> Tensor:
        return self.matrix * self.strengths[self.groups, None]

    def update_strengths(self, parameters: Tensor, determined: Tensor, dispersion: float) -> None:
        """`determined` is the fraction of each parameter that the data decide, not the prior."""
        zeros = torch.zeros_like(self.strengths)
        counts = zeros.index_add(0, self.groups, determined).clamp(min=1e-6)
        norms = zeros.index_add(0, self.groups, parameters * (self.matrix @ parameters))
        ratios = (dispersion * counts / (norms * self.strengths)).nan_to_num(1)
        ratios = ratios.clamp(1 / _MAX_STRENGTH_RATIO, _MAX_STRENGTH_RATIO)
        self.strengths = (self.strengths * ratios).clamp(*_STRENGTH_RANGE)


def _make_roughness(basis: Basis) -> Tensor:
    """S for one edge. A spline's depends little on its grid size, so strengths survive refining."""
    identity = torch.eye(basis.terms, dtype=torch.float64, device="cpu")
    if not isinstance(basis, BSpline):
        return identity / basis.initial_scales().double().cpu().clamp(min=1e-3)
    matrix, density = 0.01 * identity, basis.grid_size / 5
    for order, weight in ((2, 1.0), (3, 1.0)):
        differences = identity.diff(n=min(order, basis.terms - 1), dim=0) * density**order
        matrix = matrix + weight * differences.T @ differences
    return matrix / density
