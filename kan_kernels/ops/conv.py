"""A call of a KAN convolution, from any input under any of PyTorch's modes to a backend."""

from typing import Any

import torch
from torch import Tensor

from ..backends.constraints import get_constraints
from ..backends.conv_planner import ConvPlan, is_pointwise
from ..backends.conv_reference import evaluate_convolution
from ..backends.plan import Plan
from ..bases import Basis
from ..utils.conv_geometry import (
    Geometry,
    format_output,
    is_channels_last,
    pad_input,
    parse_geometry,
)
from ..utils.operands import Operands, flatten_record
from ..utils.torch_modes import (
    can_skip_dispatcher,
    get_autocast_dtype,
    get_direct_apply,
    is_tf32_enabled,
    is_transform_active,
)
from .conv_operators import ConvFunction, TracedConvFunction, encode_geometry, run_forward
from .conv_signature import check_conv_input, check_conv_operands, check_conv_weight, get_conv_plan
from .execution import snapshot_buffers
from .linear import apply_layer, explain_layer, get_operator_key
from .linear_operators import encode_description
from .signature import get_output_dtype

_apply_function = get_direct_apply(ConvFunction)
Options = tuple[Any, Any, Any, int, str]  # stride, padding, dilation, groups and padding_mode


def apply_convolution(
    dim_count: int, basis: Basis, activation: str, operands: Operands, options: Options
) -> Tensor:
    """([batch,] in, *sizes) -> ([batch,] out, *sizes)"""
    x = operands.x
    operands, geometry = _prepare_call(dim_count, operands, options)
    if _is_linear(operands, geometry):
        y = apply_layer(
            "edgewise", basis, activation, _as_linear(basis, activation, operands, geometry)
        )
        y = format_output(y.movedim(-1, 1), geometry)
    else:
        operands = snapshot_buffers(operands) if torch.is_grad_enabled() else operands
        is_eager = can_skip_dispatcher(x) and not is_transform_active()
        y = (_apply_eager if is_eager else _apply_traced)(basis, activation, operands, geometry)
    return y if x.dim() == y.dim() else y.squeeze(0)


def explain_convolution(
    dim_count: int, basis: Basis, activation: str, operands: Operands, options: Options
) -> ConvPlan | Plan:
    operands, geometry = _prepare_call(dim_count, operands, options)
    if _is_linear(operands, geometry):
        operands = _as_linear(basis, activation, operands, geometry)
        return explain_layer("edgewise", basis, activation, operands)
    return _get_plan(basis, activation, operands, geometry)


def _prepare_call(
    dim_count: int, operands: Operands, options: Options
) -> tuple[Operands, Geometry]:
    """With x as a batch, to which only a padding of zeros remains to be added."""
    x, weight, _, base_weight, _, mask, _ = operands
    is_checked = not torch.jit.is_tracing()  # where sizes are tensors
    if is_checked:
        check_conv_weight(weight, dim_count)
    geometry, mode = parse_geometry(weight.shape[3:], *options), options[-1]
    if is_checked:
        check_conv_input(x, weight, geometry.groups)
    x = x if x.dim() == dim_count + 2 else x.unsqueeze(0)
    # These two have the shape of `nn.Conv2d.weight`, so `Module.to` converts them alike.
    has_channels_last = (
        is_channels_last(x) or is_channels_last(base_weight) or is_channels_last(mask)
    )
    stride, before, after, dilation, groups, _ = geometry
    if mode != "zeros":
        x, before, after = pad_input(x, geometry.padding, mode), (0,) * dim_count, (0,) * dim_count
    geometry = Geometry(stride, before, after, dilation, groups, has_channels_last)
    return Operands(x, *operands[1:]), geometry


def _is_linear(operands: Operands, geometry: Geometry) -> bool:
    is_float32 = operands.x.dtype == torch.float32 and get_autocast_dtype(operands.x.device) is None
    return is_pointwise(geometry, operands.weight.shape[3:], is_float32 and is_tf32_enabled())


def _as_linear(basis: Basis, activation: str, operands: Operands, geometry: Geometry) -> Operands:
    if not torch.jit.is_tracing():
        check_conv_operands(basis, activation, operands, geometry)
    x, weight, _, base_weight, bias, mask, parameters = operands
    base_weight, mask = [t if t is None else t.flatten(1) for t in (base_weight, mask)]
    return Operands(x.movedim(1, -1), weight.flatten(2), None, base_weight, bias, mask, parameters)


def _get_plan(basis: Basis, activation: str, operands: Operands, geometry: Geometry) -> ConvPlan:
    autocast_dtype = get_autocast_dtype(operands.x.device)
    return get_conv_plan(basis, activation, operands, geometry, autocast_dtype, get_constraints())


def _apply_eager(basis: Basis, activation: str, operands: Operands, geometry: Geometry) -> Tensor:
    plan = _get_plan(basis, activation, operands, geometry)
    if plan.path == "reference":
        return evaluate_convolution(basis, activation, operands, geometry, plan.problem.dtype)
    if torch.is_grad_enabled():
        return _apply_function((plan, basis, operands), *flatten_record(operands))
    return run_forward(plan, basis, operands)


def _apply_traced(basis: Basis, activation: str, operands: Operands, geometry: Geometry) -> Tensor:
    if not torch.jit.is_tracing():
        check_conv_operands(basis, activation, operands, geometry)
    dtype = get_output_dtype(operands.x, operands.weight, get_autocast_dtype(operands.x.device))
    backend, path, *_ = constraints = get_constraints()
    if (key := get_operator_key(basis, operands, constraints)) is None:
        return evaluate_convolution(basis, activation, operands, geometry, dtype)
    description = encode_description("edgewise", key, activation, False, backend, path)
    tensors = flatten_record(operands)
    return TracedConvFunction.apply(description, encode_geometry(geometry), dtype, *tensors)
