"""The layer as torch.compile traces it without Triton kernels, so that Inductor fuses the basis."""

from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from ..bases import Basis
from ..bases.activations import ACTIVATIONS
from ..bases.derivatives import attach_identity
from ..bases.layout import materialize
from ..utils.operands import Operands
from ..utils.torch_modes import disable_autocast
from .reference import cast_operands


def evaluate_layer(
    form: str, basis: Basis, activation: str | None, operands: Operands, dtype: torch.dtype
) -> Tensor:
    """The output. The checkpoint makes backward keep only the operands."""
    evaluate = partial(_evaluate_formula, form, basis, activation, operands)
    with disable_autocast(operands.x.device):
        return checkpoint(evaluate, operands.x, use_reentrant=False).to(dtype)


def _evaluate_formula(
    form: str, basis: Basis, activation: str | None, operands: Operands, x: Tensor
) -> Tensor:
    if operands.mask is not None and form == "edgewise":
        # Inductor loads booleans slowly, so each is converted once and not for each term.
        operands = operands._replace(mask=materialize(operands.mask.float()) != 0)
    operands = cast_operands(form, operands)
    weight, base_weight = operands.weight, operands.base_weight
    # Dynamo traces the backward of a Function without autograd. With this one in place, a second
    # derivative raises on every compiler backend, instead of silently omitting the terms' part.
    x = attach_identity(x, x.detach()).to(weight.dtype)
    groups = basis.trace_terms(x.unsqueeze(1), *operands.parameters)
    base = None if base_weight is None else ACTIVATIONS[str(activation)].forward(x)
    if form == "edgewise":
        y = linear(torch.cat(groups, 1).flatten(1), weight.flatten(1), operands.bias)
        return y if base is None or base_weight is None else torch.addmm(y, base, base_weight.T)
    assert operands.amplitude is not None
    amplitudes = operands.amplitude.split([group.shape[1] for group in groups])
    parts = [(group * part).sum(1) for group, part in zip(groups, amplitudes, strict=True)]
    if base is not None and base_weight is not None:
        parts.append(base * base_weight)
    return linear(reduce(torch.add, parts), weight, operands.bias)
