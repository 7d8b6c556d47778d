"""Validates the tensors of a convolution, and caches its plan on their metadata."""

import torch
from torch import Tensor

from ..backends.conv_planner import ConvPlan, select_conv_plan
from ..backends.plan import Constraints, Problem
from ..bases import Basis
from ..utils.conv_geometry import Geometry, InputShapeError
from ..utils.operands import Operands, flatten_record
from ..utils.validation import MAX_WEIGHTS, check_input_type
from .signature import (
    check_basis,
    check_parameters,
    check_tensor,
    describe_kernel_support,
    get_learned_flags,
    get_output_dtype,
    get_precision,
    insert_bounded,
    requires_fixed_gradient,
)

_plans: dict[tuple, tuple[ConvPlan, Basis]] = {}  # holds the basis, so its id is not reused


def get_conv_plan(
    basis: Basis,
    activation: str,
    operands: Operands,
    geometry: Geometry,
    autocast_dtype: torch.dtype | None,
    constraints: Constraints,
) -> ConvPlan:
    x, weight, _, base_weight, _, _, parameters = operands
    key = (
        id(basis), basis.terms, activation, geometry, autocast_dtype, constraints,
        *[t if t is None else (t.shape, t.dtype, t.device) for t in flatten_record(operands)],
        *[tensor.requires_grad for tensor in parameters],
    )  # fmt: skip
    cached = _plans.get(key)
    if cached is None:
        check_conv_operands(basis, activation, operands, geometry)
        check_parameters(basis, parameters, x.shape[1])
        dtype = get_output_dtype(x, weight, autocast_dtype)
        sizes = (1, x.shape[1], weight.shape[0], basis.terms)
        base = None if base_weight is None else activation
        problem = Problem(
            "edgewise", *sizes, base, dtype, x.device, get_precision(dtype, False),
            requires_reference=requires_fixed_gradient(get_learned_flags(basis), parameters),
            **describe_kernel_support(basis, x.device, dtype, constraints),
        )  # fmt: skip
        plan = select_conv_plan(problem, geometry, x.shape, weight.shape, constraints)
        cached = insert_bounded(_plans, key, (plan, basis))
    return cached[0]


def check_conv_weight(weight: Tensor, dim_count: int) -> None:
    if weight.dim() != dim_count + 3 or not 0 < weight.numel() <= MAX_WEIGHTS:
        raise ValueError(
            f"expected weight of shape (out, terms, in / groups) and {dim_count} kernel sizes, "
            f"with 1 to {MAX_WEIGHTS:,} elements, got shape {tuple(weight.shape)}"
        )


def check_conv_input(x: Tensor, weight: Tensor, groups: int) -> None:
    """x may lack its batch dimension."""
    check_input_type(x, weight)
    dim_count, channel_count = weight.dim() - 3, weight.shape[2] * groups
    if x.is_nested:
        raise ValueError("expected a dense tensor as the input of a convolution, got a nested one")
    if x.dim() - dim_count not in (1, 2) or x.shape[-dim_count - 1] != channel_count:
        raise InputShapeError(
            f"expected input of shape ([batch,] {channel_count} channels, {dim_count} spatial "
            f"sizes), got {tuple(x.shape)}"
        )
    if any(size == 0 for size in x.shape[-dim_count:]):
        raise InputShapeError(f"expected spatial sizes of at least 1, got input {tuple(x.shape)}")


def check_conv_operands(
    basis: Basis, activation: str, operands: Operands, geometry: Geometry
) -> None:
    """For a batch that has passed `check_conv_input`. The kernels index by these shapes."""
    check_basis(basis, activation)
    x, weight, groups = operands.x, operands.weight, geometry.groups
    out_channels, edges = weight.shape[0], (weight.shape[0], *weight.shape[2:])
    if out_channels % groups:
        raise ValueError(f"expected groups to divide out_channels={out_channels}, got {groups}")
    check_tensor("weight", weight, [(out_channels, basis.terms, *edges[1:])], weight.device)
    for name, shape in (("base_weight", edges), ("bias", (out_channels,)), ("mask", edges)):
        if (tensor := getattr(operands, name)) is not None:
            check_tensor(name, tensor, [shape], weight.device)
    for index, tensor in enumerate(operands.parameters):
        shapes = [(*tensor.shape[:1], x.shape[1]), (*tensor.shape[:1], 1)]
        check_tensor(f"parameter {index} of the basis", tensor, shapes, weight.device)
    if any(size < 1 for size in geometry.get_output_shape(x.shape, weight.shape)[2:]):
        raise InputShapeError(
            f"expected a padded input at least as large as the dilated kernel "
            f"{geometry.get_extents(edges[2:])}, got sizes {tuple(x.shape[2:])} with padding "
            f"{geometry.padding}"
        )
