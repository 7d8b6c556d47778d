"""What `convert` has to know about one family of third-party layers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..bases.activations import ACTIVATIONS
from ..numerics.activations import EXACT_TOLERANCE, find_closest_activation, make_probe_points


class Converter(NamedTuple):
    matches: Callable[[nn.Module], bool]
    build: Callable[[nn.Module], nn.Module]  # the replacement; a ValueError refuses the layer
    make_input: Callable[[nn.Module], Tensor]  # a float64 CPU input to compare a replacement on


@torch.no_grad()
def identify_activation(activation: Callable[[Tensor], Tensor]) -> str:
    """The name of the base activation that computes the same function as `activation`."""
    if not (isinstance(activation, nn.Module) and list(activation.parameters())):
        x = make_probe_points()
        name, residual = find_closest_activation(x, activation(x.clone()))
        if residual.abs().max() <= EXACT_TOLERANCE:
            return name
    raise ValueError(
        f"expected its base activation to be one of {list(ACTIVATIONS)}, got {activation}"
    )
