"""Removing the edges, nodes and inputs of a model that contribute nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .block import KANBlock, trace_blocks
from .importance import compute_edge_moments, compute_importances


@torch.no_grad()
def prune_blocks(
    blocks: Sequence[KANBlock], x: Tensor, threshold: float
) -> tuple[list[KANBlock], list[int]]:
    """Returns new blocks, and the columns of x that they read. The given blocks are unchanged."""
    importances = compute_importances(blocks, trace_blocks(blocks, x))
    if not all(importance.isfinite().all() for importance in importances):
        raise ValueError("expected finite values on every edge for the rows of x, got NaN or inf")
    is_varying, plans = torch.ones_like(x[0], dtype=torch.bool), []
    for block, importance in zip(blocks, importances, strict=True):
        keep = block.get_active_edges() & (importance >= threshold) & is_varying
        bias = block.bias + (compute_edge_moments(block, x)[1] * ~keep).sum(1)
        plans.append((block, keep, bias))
        is_varying = torch.stack([part.any() for part in keep.split(list(block.arities))])
        x = block(x)
    indices, pruned = list(range(len(blocks[-1].arities))), []
    for block, keep, bias in reversed(plans):
        block, indices = _select_nodes(block, indices, keep, bias)
        pruned.append(block)
    return pruned[::-1], indices


def _select_nodes(
    block: KANBlock, nodes: list[int], keep: Tensor, bias: Tensor
) -> tuple[KANBlock, list[int]]:
    """A block with these nodes and the edges in `keep`, and the inputs that it requires."""
    sums, arities, node_scale = [], [], block.node_scale.clone()
    has_edges, factor_ranges = keep.any(1).tolist(), block.get_factor_ranges()
    for node in nodes:
        factors = factor_ranges[node]
        varying = [index for index in factors if has_edges[index]] or [factors[0]]
        node_scale[node] *= bias[[index for index in factors if index not in varying]].prod()
        sums += varying
        arities.append(len(varying))
    inputs = keep[sums].any(0).nonzero()[:, 0].tolist() or [0]
    symbolic = {
        row: (sums.index(output), inputs.index(index), name)
        for row, (output, index, name) in enumerate(block.symbolic_edges)
        if output in sums and keep[output, index]
    }
    state = block.state_dict() | {"layer.mask": block.layer.mask & keep}
    selected = {"layer.bias": bias[sums], "node_scale": node_scale[nodes]}
    selected |= {"node_shift": block.node_shift[nodes], "layer.version": state["layer.version"]}
    for key, tensor in state.items():
        if key in ("layer.weight", "layer.base_weight", "layer.mask"):
            selected[key] = tensor[sums][..., inputs]
        elif key.startswith(("layer.basis.", "input_")):
            selected[key] = tensor[..., inputs] if tensor.shape[-1] > 1 else tensor
        elif key == "symbolic.affine" and symbolic:
            selected[key] = tensor[list(symbolic)]
    smaller = block.make_resized(len(inputs), arities, list(symbolic.values()))
    smaller.load_state_dict(selected)
    return smaller, inputs
