"""Tools that work on every KAN layer of a model."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..bases import BSpline
from ..layers import KANLayer


def find_kan_layers(model: nn.Module) -> dict[KANLayer, str]:
    """Each KAN layer in the model, and its name."""
    return {module: name for name, module in model.named_modules() if isinstance(module, KANLayer)}


@torch.no_grad()
def record_layer_inputs(model: nn.Module, /, *args: Any, **kwargs: Any) -> dict[KANLayer, Tensor]:
    """The rows that each KAN layer receives when the model is called in evaluation mode."""
    inputs: dict[KANLayer, list[Tensor]] = defaultdict(list)

    def record_input(layer: KANLayer, args: tuple, kwargs: dict, _: Tensor) -> None:
        x = args[0] if args else kwargs["x"]
        inputs[layer].append(layer._to_rows(x).clone())  # later code may overwrite x

    modes = {module: module.training for module in model.modules()}
    layers = find_kan_layers(model)
    hooks = [layer.register_forward_hook(record_input, with_kwargs=True) for layer in layers]
    try:
        model.eval()(*args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    return {layer: torch.cat(rows) for layer, rows in inputs.items()}


def update_grids(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Calls the model on a batch, and moves each spline layer's knots to the inputs it received.

    If any layer raises a ValueError, no layer is changed.

    Args:
        model: called once, in evaluation mode.
        *args, **kwargs: the arguments of that call.

    Example:
        >>> model = nn.Sequential(kk.KANLinear(4, 6), kk.KANLinear(6, 2))
        >>> kk.update_grids(model, 3 * torch.randn(500, 4))
    """
    names = find_kan_layers(model)
    splines = {layer for layer in names if isinstance(layer.basis.description, BSpline)}
    if not splines:
        raise ValueError("expected a model with at least one B-spline KAN layer, found none")
    fits = {}
    for layer, rows in record_layer_inputs(model, *args, **kwargs).items():
        if layer in splines:
            try:
                fits[layer] = layer._fit_grid(rows)
            except ValueError as error:
                raise ValueError(f"layer {names[layer]!r}: {error}") from error
    for layer, (parameters, coefficients) in fits.items():
        layer._assign_terms(parameters, coefficients)
