"""Finding the parts of a third-party MLP block, by running a copy of it."""

import copy
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..numerics.activations import make_probe_points

_STRUCTURE = "Linear, an elementwise activation and Linear, with optional dropout"


class MLPParts(NamedTuple):
    first: nn.Linear
    second: nn.Linear
    drop: tuple[float, float]  # between the Linears, and after them
    points: Tensor
    activation_values: Tensor  # at `points`


@torch.no_grad()
def inspect_mlp(mlp: nn.Module) -> MLPParts:
    """Raises a ValueError unless `mlp` computes second(activation(first(x)))."""
    linears = [module for module in mlp.modules() if isinstance(module, nn.Linear)]
    if len(linears) != 2:
        raise ValueError(f"expected an MLP of {_STRUCTURE}, got {len(linears)} nn.Linear modules")
    own_parameters = {id(parameter) for linear in linears for parameter in linear.parameters()}
    for name, parameter in mlp.named_parameters():
        if id(parameter) not in own_parameters:
            raise ValueError(f"expected an MLP of {_STRUCTURE}, got the parameter {name} too")
        if parameter.is_meta:
            raise ValueError(f"expected {name} to have values, got a tensor on the meta device")
    probe = copy.deepcopy(mlp).cpu().double().eval()
    originals: dict[Any, Any] = dict(zip(probe.modules(), mlp.modules(), strict=True))
    calls = _trace_calls(probe, [linear.in_features for linear in linears])
    linear_calls = [call for call in calls if isinstance(call.module, nn.Linear)]
    if len(linear_calls) != 2:
        raise ValueError(f"expected an MLP of {_STRUCTURE}, got {len(linear_calls)} Linear calls")
    first, second = (call.module for call in linear_calls)

    def activate(values: Tensor) -> Tensor:
        """What lies between the Linears, applied to `values` in the layout of hidden rows."""
        rows = values.new_zeros(-(-values.numel() // first.out_features), first.out_features)
        rows.view(-1)[: values.numel()] = values.flatten()
        with first.register_forward_hook(lambda *_: rows):
            calls = _trace_calls(probe, [first.in_features], len(rows))
        hidden = next(call.x for call in calls if call.module is second)
        return hidden.flatten()[: values.numel()].view(values.shape)

    # Reversing the hidden values exposes a step that is not the same for every element.
    linear = nn.functional.linear
    hidden = linear(calls[-1].x, first.weight, first.bias)
    if first.out_features != second.in_features or not _is_close(
        linear(activate(hidden.flip(0, 1)).flip(0, 1), second.weight, second.bias), calls[-1].y
    ):
        raise ValueError(f"expected an MLP of {_STRUCTURE}, but {type(mlp).__name__} is not one")
    keep, linear_count = [1.0, 1.0, 1.0], 0
    for module, _, _ in calls:
        linear_count += isinstance(module, nn.Linear)
        keep[linear_count] *= 1 - module.p if isinstance(module, nn.Dropout) else 1
    if keep[0] < 1:
        raise ValueError(f"expected no dropout before the first Linear, got p={1 - keep[0]:g}")
    points = make_probe_points()
    drop = (round(1 - keep[1], 12), round(1 - keep[2], 12))
    return MLPParts(originals[first], originals[second], drop, points, activate(points))


class _Call(NamedTuple):
    module: Any
    x: Tensor
    y: Tensor


def _trace_calls(mlp: nn.Module, widths: list[int], row_count: int = 8) -> list[_Call]:
    """Runs `mlp` on random rows of the first width that it accepts. Its own call comes last."""
    calls: list[_Call] = []
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as hooks:
        for module in mlp.modules():
            if isinstance(module, nn.Linear | nn.Dropout):
                hook = module.register_forward_hook(lambda m, x, y: calls.append(_Call(m, x[0], y)))
                hooks.enter_context(hook)
        for width in widths:
            x = torch.randn(
                row_count, width, generator=generator, dtype=torch.float64, device="cpu"
            )
            calls.clear()
            try:
                y = mlp(x.clone())
            except Exception as error:
                failure = error
            else:
                return [*calls, _Call(None, x, y)]
    raise ValueError(f"calling the MLP on shape {tuple(x.shape)} failed with {failure!r}")


def _is_close(actual: Tensor, expected: object) -> bool:
    if not isinstance(expected, Tensor) or expected.shape != actual.shape:
        return False
    return bool((actual - expected).norm() <= 1e-6 * expected.norm())
