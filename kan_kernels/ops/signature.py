"""From the operands of a call to its plan: checks their shapes, dtypes and devices on the way."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..backends.plan import Constraints, Plan, Problem
from ..backends.planner import may_use_triton, select_plan
from ..bases import Basis, BSpline
from ..bases.activations import ACTIVATIONS
from ..utils.operands import Operands
from ..utils.validation import FLOAT_DTYPES, MAX_WEIGHTS, check_input

_MAX_CACHED = 4096
# Both are keyed on id(basis) and hold the basis, so that its id is not reused.
_plans: dict[tuple, tuple[Plan, Basis]] = {}
_parameter_rows: dict[tuple, tuple[dict[str, int], Basis]] = {}


def get_plan(
    form: str,
    basis: Basis,
    activation: str,
    operands: Operands,
    autocast_dtype: torch.dtype | None,
    allow_tf32: bool,
    constraints: Constraints,
) -> Plan:
    """Cached on everything that the checks and the planner read, which is no tensor's values."""
    x, weight, amplitude, base_weight, bias, mask, parameters = operands
    key = (
        form, id(basis), getattr(basis, "content_key", None), activation, autocast_dtype,
        allow_tf32, constraints,
        *[
            tensor if tensor is None else (tensor.shape, tensor.dtype, tensor.device)
            for tensor in (x, weight, amplitude, base_weight, bias, mask)
        ],
        *[(p.shape, p.dtype, p.device, p.requires_grad) for p in parameters],
    )  # fmt: skip
    cached = _plans.get(key)
    if cached is None:
        check_operands(form, basis, activation, operands)
        check_parameters(basis, parameters, x.shape[-1])
        dtype = get_output_dtype(x, weight, autocast_dtype)
        problem = Problem(
            form,
            x.shape[:-1].numel(),
            x.shape[-1],
            weight.shape[0],
            basis.terms,
            None if base_weight is None else activation,
            dtype,
            x.device,
            precision=get_precision(dtype, allow_tf32),
            is_spline=type(basis).formula is BSpline.formula,
            requires_reference=requires_fixed_gradient(get_learned_flags(basis), parameters),
            **describe_kernel_support(basis, x.device, dtype, constraints),
        )
        cached = insert_bounded(_plans, key, (select_plan(problem, constraints), basis))
    return cached[0]


def get_precision(dtype: torch.dtype, allow_tf32: bool) -> str:
    return "tf32" if dtype == torch.float32 and allow_tf32 else str(dtype).removeprefix("torch.")


def describe_kernel_support(
    basis: Basis, device: torch.device, dtype: torch.dtype, constraints: Constraints
) -> dict[str, Any]:
    """The last fields of a `Problem`. It imports Triton only if the kernels are a candidate."""
    if reason := get_device_unsupported_reason(device, dtype, constraints):
        return {"unsupported_reason": reason}
    from ..kernels.bases import get_kernel_basis
    from ..kernels.device import get_device_properties

    kernel_basis = get_kernel_basis(basis, len(_get_parameter_rows(basis)), dtype)
    if kernel_basis is None:
        return {"unsupported_reason": f"{basis} has no Triton terms"}
    return {"kernel_basis": kernel_basis, "properties": get_device_properties(device)}


def get_device_unsupported_reason(
    device: torch.device, dtype: torch.dtype, constraints: Constraints
) -> str | None:
    if not may_use_triton(device, constraints):
        return "it was not requested"
    if find_spec("triton") is None:
        return "Triton is not installed"
    from ..kernels.device import get_unsupported_reason

    return get_unsupported_reason(device, dtype)


def get_output_dtype(x: Tensor, weight: Tensor, autocast_dtype: torch.dtype | None) -> torch.dtype:
    if autocast_dtype is not None and torch.float64 not in (x.dtype, weight.dtype):
        return autocast_dtype
    if x.dtype != weight.dtype:
        raise ValueError(f"expected input of the layer's dtype {weight.dtype}, got {x.dtype}")
    return x.dtype


def check_basis(basis: Basis, activation: str) -> None:
    if not isinstance(basis, Basis):
        raise ValueError(f"expected basis to be a Basis object, got {basis!r}")
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"expected activation to be one of {list(ACTIVATIONS)}, got {activation!r}"
        )


def check_operands(form: str, basis: Basis, activation: str, operands: Operands) -> None:
    """The kernels index by these shapes, so a mismatch would read out of bounds."""
    check_basis(basis, activation)
    weight = operands.weight
    if weight.dim() < 2 or not 0 < weight.numel() <= MAX_WEIGHTS:
        raise ValueError(
            f"expected weight to be a matrix or a stack of them, with 1 to {MAX_WEIGHTS:,} "
            f"elements, got shape {tuple(weight.shape)}"
        )
    check_input(operands.x, weight)
    out_features, in_features, is_dimwise = weight.shape[0], weight.shape[-1], form == "dimwise"
    edges = (out_features, in_features)
    expected_shapes = {
        "weight": edges if is_dimwise else (out_features, basis.terms, in_features),
        "amplitude": (basis.terms, in_features),
        "base_weight": (in_features,) if is_dimwise else edges,
        "bias": (out_features,),
        "mask": edges,
    }
    for name, shape in expected_shapes.items():
        if (tensor := getattr(operands, name)) is not None:
            check_tensor(name, tensor, [shape], weight.device)
    for index, tensor in enumerate(operands.parameters):
        shapes = [(*tensor.shape[:1], width) for width in (in_features, 1)]
        check_tensor(f"parameter {index} of the basis", tensor, shapes, weight.device)


def check_tensor(name: str, tensor: Tensor, shapes: list[tuple], device: torch.device) -> None:
    if not any(tensor.shape == shape for shape in shapes):
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"expected {name} of shape {expected}, got {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"expected {name} on the layer's device {device}, got {tensor.device}")
    dtypes = (torch.bool,) if name == "mask" else FLOAT_DTYPES
    if tensor.dtype not in dtypes:
        raise ValueError(f"expected {name} of a dtype among {dtypes}, got {tensor.dtype}")


def check_parameters(basis: Basis, parameters: Any, in_features: int) -> None:
    """Their number and their rows. Unlike `check_operands`, torch.compile cannot trace this."""
    row_counts = _get_parameter_rows(basis)
    if len(parameters) != len(row_counts):
        raise ValueError(
            f"expected the parameters {list(row_counts)} of {basis}, got {len(parameters)} tensors"
        )
    for (name, row_count), tensor in zip(row_counts.items(), parameters, strict=True):
        shapes = [(row_count, in_features), (row_count, 1)]
        check_tensor(f"{name} of {basis}", tensor, shapes, tensor.device)


def get_learned_flags(basis: Basis) -> tuple[bool, ...]:
    return tuple(name in basis.learned for name in _get_parameter_rows(basis))


def requires_fixed_gradient(learned_flags: tuple[bool, ...], parameters: Any) -> bool:
    """Only the formula has derivatives by a fixed parameter of the basis, such as the knots."""
    pairs = zip(learned_flags, parameters, strict=False)
    return any(tensor.requires_grad and not is_learned for is_learned, tensor in pairs)


def _get_parameter_rows(basis: Basis) -> dict[str, int]:
    key = (id(basis), basis.terms)
    cached = _parameter_rows.get(key)
    if cached is None:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            row_counts = {name: t.shape[0] for name, t in basis.initial_parameters(1).items()}
        cached = insert_bounded(_parameter_rows, key, (row_counts, basis))
    return cached[0]


def insert_bounded(cache: dict, key: tuple, value: Any) -> Any:
    if len(cache) >= _MAX_CACHED:
        cache.clear()
    cache[key] = value
    return value
