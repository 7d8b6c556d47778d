"""The reference path: differentiable operators, which keep all the terms for backward."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..bases import Basis
from ..bases.activations import ACTIVATIONS
from ..utils.operands import Operands, apply_mask, cast
from ..utils.torch_modes import can_skip_dispatcher, disable_autocast, is_transform_active


def evaluate_layer(
    form: str, basis: Basis, activation: str | None, operands: Operands, dtype: torch.dtype
) -> Tensor:
    operands = prepare_operands(form, operands)
    weight, base_weight, bias = operands.weight, operands.base_weight, operands.bias
    x = cast(operands.x, weight.dtype)
    is_plain_autograd = can_skip_dispatcher(x) and not is_transform_active()
    evaluate_terms = basis.record_terms if is_plain_autograd else basis.formula
    with disable_autocast(x.device):
        terms = evaluate_terms(x.T.contiguous(), *operands.parameters)
        base = None if base_weight is None else ACTIVATIONS[str(activation)].forward(x)
        if form == "edgewise":
            y = linear(terms.permute(2, 0, 1).flatten(1), weight.flatten(1), bias)
            if base is not None and base_weight is not None:
                y = torch.addmm(y, base, base_weight.T)
        else:
            assert operands.amplitude is not None
            curves = (operands.amplitude * terms).sum(0)
            if base is not None and base_weight is not None:
                curves = torch.addcmul(curves, base_weight, base.T)
            y = linear(curves.T, weight, bias)
        if x.requires_grad and (base is None or not ACTIVATIONS[str(activation)].is_smooth):
            # A derivative of a piecewise polynomial is 0 from some order on, and autograd would
            # then raise for an unused input. This zero depends on x at every order.
            y = torch.add(y, x[:, :1].tanh(), alpha=0)
    return cast(y, dtype)


def cast_operands(form: str, operands: Operands) -> Operands:
    """All operands but x, masked and in at least float32."""
    dtype = torch.float64 if operands.x.dtype == torch.float64 else torch.float32
    amplitude, base_weight, bias = operands.amplitude, operands.base_weight, operands.bias
    if base_weight is not None and form == "edgewise":
        base_weight = apply_mask(base_weight, operands.mask)
    return Operands(
        x=operands.x,
        weight=cast(apply_mask(operands.weight, operands.mask), dtype),
        amplitude=None if amplitude is None else cast(amplitude, dtype),
        base_weight=None if base_weight is None else cast(base_weight, dtype),
        bias=None if bias is None else cast(bias, dtype),
        mask=operands.mask,
        parameters=[cast(parameter, dtype) for parameter in operands.parameters],
    )


def prepare_operands(form: str, operands: Operands) -> Operands:
    """`cast_operands`, with the elementwise factors of x shaped to broadcast to (in, rows)."""
    operands = cast_operands(form, operands)
    amplitude, base_weight = operands.amplitude, operands.base_weight
    if amplitude is not None:
        amplitude = amplitude.unsqueeze(2)
    if base_weight is not None and form != "edgewise":
        base_weight = base_weight.unsqueeze(1)
    parameters = [parameter.unsqueeze(2) for parameter in operands.parameters]
    return operands._replace(amplitude=amplitude, base_weight=base_weight, parameters=parameters)
