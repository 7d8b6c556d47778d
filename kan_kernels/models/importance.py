"""How much of a model's variation over the data passes through each edge."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .block import Activations, KANBlock

_BLOCK_ELEMENTS = 2**23
_TINY = 1e-20  # keeps the gradient of the square root finite
_PENALTY_OFFSET = 1e-4


def compute_edge_moments(block: KANBlock, x: Tensor) -> tuple[Tensor, Tensor]:
    """The variance and mean of each edge over the rows of x, both (sums, in)."""
    layer = block.layer
    row_count = max(
        1, _BLOCK_ELEMENTS // (layer.in_features * max(layer.out_features, layer.terms))
    )
    chunks = x.split(row_count)
    moments = [torch.var_mean(block.evaluate_edges(chunk), 0, correction=0) for chunk in chunks]
    variances, means = map(torch.stack, zip(*moments, strict=True))
    weights = x.new_tensor([len(chunk) / len(x) for chunk in chunks]).view(-1, 1, 1)
    mean = (weights * means).sum(0)
    return (weights * (variances + (means - mean).square())).sum(0), mean


def compute_edge_variances(
    blocks: Sequence[KANBlock], trace: Sequence[Activations]
) -> list[Tensor]:
    return [compute_edge_moments(b, a.inputs)[0] for b, a in zip(blocks, trace, strict=True)]


def compute_importances(
    blocks: Sequence[KANBlock], trace: Sequence[Activations], variances: Sequence[Tensor] = ()
) -> list[Tensor]:
    """For each block, (sums, in): an edge's deviation over its sum's, times the sum's importance.

    An output's importance is 1, and a hidden node's is the total of its outgoing edges. The result
    does not depend on the scale of any node.
    """
    variances = variances or compute_edge_variances(blocks, trace)
    node_importances = torch.ones_like(trace[-1].nodes[0])
    importances: list[Tensor] = []
    for block, (_, sums, _), variance in zip(
        blocks[::-1], trace[::-1], variances[::-1], strict=True
    ):
        sum_importances = node_importances
        if max(block.arities) > 1:
            # A factor that is nearly constant matters little to its product.
            nodes = [node for node, arity in enumerate(block.arities) for _ in range(arity)]
            products = _compute_relative_deviation(block.multiply_sums(sums))[nodes]
            fractions = (_compute_relative_deviation(sums) / products).clamp(max=1)
            sum_importances = node_importances[nodes] * fractions
        # The offset keeps rounding errors in a constant sum from counting as variation.
        deviations = _compute_deviation(sums) + 1e-5 * sums.abs().mean(0) + 1e-6
        edges = (variance + _TINY).sqrt() * (sum_importances / deviations)[:, None]
        importances.insert(0, edges * (variance > 0))
        node_importances = importances[0].sum(0)
    return importances


def compute_sparsity_penalty(importances: Sequence[Tensor]) -> Tensor:
    """The sum of the square roots. Unlike L1, it is lower for one edge than for two half edges."""
    values = torch.cat([importance.flatten() for importance in importances])
    return ((values + _PENALTY_OFFSET).sqrt() - _PENALTY_OFFSET**0.5).sum()


def _compute_deviation(values: Tensor) -> Tensor:
    return (values.var(0, correction=0) + _TINY).sqrt()


def _compute_relative_deviation(values: Tensor) -> Tensor:
    return _compute_deviation(values) / (values.square().mean(0) + 1e-12).sqrt()
