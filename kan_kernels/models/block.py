"""One layer of a KAN model, with the nodes that follow it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..bases import Basis
from ..bases.activations import ACTIVATIONS
from ..layers import KANLinear
from .symbolic_edges import SymbolicEdge, SymbolicEdges


class KANBlock(nn.Module):
    """Sums of edges, multiplied into nodes, which are then scaled and shifted.

    Node n is the product of the next arities[n] sums, so an arity of 1 is a sum node. Outside
    [input_low, input_high] an edge's basis terms keep their boundary value and only its base term
    continues, because splines would otherwise decay to zero there.
    """

    input_low: Tensor
    input_high: Tensor
    node_scale: Tensor
    node_shift: Tensor

    def __init__(
        self, layer: KANLinear, arities: Sequence[int], symbolic_edges: Sequence[SymbolicEdge] = ()
    ) -> None:
        super().__init__()
        self.layer, self.arities, like = layer, tuple(arities), layer.weight
        self.symbolic = SymbolicEdges(symbolic_edges, like) if symbolic_edges else None
        self.register_buffer("input_low", like.new_full((layer.in_features,), -math.inf))
        self.register_buffer("input_high", like.new_full((layer.in_features,), math.inf))
        self.register_buffer("node_scale", like.new_ones(len(arities)))
        self.register_buffer("node_shift", like.new_zeros(len(arities)))

    @property
    def bias(self) -> Tensor:
        assert self.layer.bias is not None
        return self.layer.bias

    @property
    def symbolic_edges(self) -> tuple[SymbolicEdge, ...]:
        return self.symbolic.edges if self.symbolic else ()

    def get_factor_ranges(self) -> list[range]:
        """The indices of the sums that each node multiplies."""
        stops = accumulate(self.arities)
        return [range(stop - arity, stop) for stop, arity in zip(stops, self.arities, strict=True)]

    def get_active_edges(self) -> Tensor:
        active = self.layer.mask.clone()
        if self.symbolic:
            active[self.symbolic.get_indices()] = True
        return active

    def clamp_input(self, x: Tensor) -> Tensor:
        return x.clamp(self.input_low, self.input_high)

    def apply_base_activation(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.layer.base_activation or "identity"].forward(x)

    def compute_sums(self, x: Tensor) -> Tensor:
        clamped = self.clamp_input(x)
        sums = self.layer(clamped)
        if self.layer.base_weight is not None:
            excess = self.apply_base_activation(x) - self.apply_base_activation(clamped)
            sums = sums + excess @ (self.layer.base_weight * self.layer.mask).T
        if self.symbolic:
            sums = sums.index_add(-1, self.symbolic.get_indices()[0], self.symbolic(x).to(sums))
        return sums

    def multiply_sums(self, sums: Tensor) -> Tensor:
        if max(self.arities) == 1:
            return sums
        factors = [group.unbind(-1) for group in sums.split(list(self.arities), -1)]
        return torch.stack([math.prod(group[1:], start=group[0]) for group in factors], -1)

    def compute_nodes(self, sums: Tensor) -> Tensor:
        return torch.addcmul(self.node_shift, self.multiply_sums(sums), self.node_scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_nodes(self.compute_sums(x))

    def evaluate_layer_edges(self, x: Tensor) -> Tensor:
        """The curves of the layer, extrapolated as in `forward`: (rows, in) -> (rows, sums, in)."""
        clamped = self.clamp_input(x)
        values = self.layer.edge_functions(clamped)
        if self.layer.base_weight is None:
            return values
        excess = self.apply_base_activation(x) - self.apply_base_activation(clamped)
        return torch.addcmul(values, excess[:, None], self.layer.base_weight * self.layer.mask)

    def evaluate_edges(self, x: Tensor) -> Tensor:
        """`evaluate_layer_edges` plus the symbolic edges."""
        values = self.evaluate_layer_edges(x)
        if not self.symbolic:
            return values
        outputs, inputs = self.symbolic.get_indices()
        indices = outputs * self.layer.in_features + inputs
        return values.flatten(1).index_add(1, indices, self.symbolic(x)).view_as(values)

    def make_resized(
        self, in_features: int, arities: Sequence[int], symbolic_edges: Sequence[SymbolicEdge]
    ) -> KANBlock:
        """A block of another size with this one's settings, whose values are yet to be loaded."""
        layer = self.layer
        base = layer.base_activation or False
        resized = make_layer(in_features, sum(arities), layer.basis.description, base, layer.weight)
        block = KANBlock(resized, arities, symbolic_edges).train(self.training)
        frozen = {name for name, tensor in self.named_parameters() if not tensor.requires_grad}
        for name, parameter in block.named_parameters():
            parameter.requires_grad_(name not in frozen)
        return block

    def extra_repr(self) -> str:
        return f"arities={self.arities}" if max(self.arities) > 1 else ""


class Activations(NamedTuple):
    """The values around one block."""

    inputs: Tensor
    sums: Tensor
    nodes: Tensor


def trace_blocks(blocks: Sequence[KANBlock], x: Tensor) -> list[Activations]:
    trace = []
    for block in blocks:
        sums = block.compute_sums(x)
        trace.append(Activations(x, sums, x := block.compute_nodes(sums)))
    return trace


def make_layer(
    inputs: int, outputs: int, basis: Basis, base: bool | str, like: Tensor
) -> KANLinear:
    """A layer that is about to be overwritten, built without advancing the caller's generator."""
    with torch.random.fork_rng(devices=[]):
        layer = KANLinear(inputs, outputs, basis, base=base, device="cpu", dtype=like.dtype)
    return layer.to(like.device)
