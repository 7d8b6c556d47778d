"""The one place that chooses an execution path and its kernel configurations."""

from functools import lru_cache

import torch

from ..utils.problem import ALIGNMENT, KernelConfig, Problem, cdiv, round_up
from . import chunked, lookup, tables
from .plan import PATH_KERNELS, TRITON_PATHS, Constraints, Plan

_MAX_SCRATCH_BYTES = 232_000_000  # leaves 24 MB of 256 for partial sums
_MAX_EXPANDED_DEPTH = 2**22  # keeps the offsets within a tile in 32 bits
# Beyond these, the expanded path is as fast, and float32 sums would be too long.
_MAX_TERMS = {"direct": 128, "fused": 32, "hybrid": 32}
_MAX_PARTIALS = 2**24
_MIN_GPU_LOOKUP_TERMS = 256
_MAX_TRACED_SPLINE_TERMS = 16  # they are traced one by one, so compile time grows with them


@lru_cache(maxsize=4096)
def select_plan(problem: Problem, constraints: Constraints = Constraints()) -> Plan:  # noqa: B008
    """A pure function of its arguments. It raises if the constraints cannot be met."""
    path = constraints.path
    if problem.requires_reference or path == "reference":
        return Plan(problem, "reference", backward_path="reference")
    if path == "lookup" and not problem.is_spline:
        raise ValueError("expected a BSpline basis for the lookup path")
    reason = problem.unsupported_reason
    if reason is None and problem.padded_depth > _MAX_EXPANDED_DEPTH:
        reason = (
            f"expected at most {_MAX_EXPANDED_DEPTH:,} terms in a row, got {problem.padded_depth:,}"
        )
    if requires_triton(constraints):
        if reason is not None:
            raise RuntimeError(f"the Triton backend cannot run: {reason}")
        return _plan_triton(problem, constraints)
    can_use_triton = reason is None and may_use_triton(problem.device, constraints)
    if path is None and problem.is_spline and _prefers_lookup(problem, can_use_triton):
        path = "lookup"
    if path is None and can_use_triton:
        return _plan_triton(problem, constraints)
    path = path or "chunked"
    backend = lookup if path == "lookup" else chunked
    return Plan(problem, path, constraints.block_rows or backend.get_block_rows(problem), path)


def requires_triton(constraints: Constraints) -> bool:
    return constraints.path in TRITON_PATHS if constraints.path else constraints.backend == "triton"


def may_use_triton(device: torch.device, constraints: Constraints) -> bool:
    is_automatic = constraints.path is None and constraints.backend == "auto"
    return requires_triton(constraints) or (is_automatic and device.type == "cuda")


def is_traced(device: torch.device, spline_terms: int, constraints: Constraints) -> bool:
    """Whether torch.compile sees the formula rather than an operator. It knows no sizes."""
    is_free = constraints.path is None and constraints.backend != "triton"
    return is_free and device.type == "cpu" and spline_terms <= _MAX_TRACED_SPLINE_TERMS


def _prefers_lookup(problem: Problem, can_use_triton: bool) -> bool:
    if can_use_triton:
        return problem.term_count >= _MIN_GPU_LOOKUP_TERMS
    return lookup.is_faster_than_chunked(problem)


def _plan_triton(problem: Problem, constraints: Constraints) -> Plan:
    assert problem.properties is not None
    names = (f"sm_{problem.properties.capability}", "default")
    entries = [entry for name in names if (entry := tables.find_nearest_entry(name, problem))]
    forward_path, forward_configs = _select_pass(
        problem, constraints, [entry.forward for entry in entries], slice(0, 1)
    )
    backward_path, backward_configs = _select_pass(
        problem, constraints, [entry.backward for entry in entries], slice(1, None)
    )
    block_rows = packed_block_rows = None
    term_bytes, grad_bytes = _count_scratch_row_bytes(problem)
    if {"expanded", "hybrid"} & {forward_path, backward_path}:
        block_rows, packed_block_rows = (
            min(problem.row_count, constraints.block_rows or divide_rows(problem.row_count, size))
            for size in (term_bytes, term_bytes + grad_bytes)
        )
    is_small = min(problem.in_features, problem.out_features) <= 16 and problem.row_count < 8192
    if problem.precision == "float32" and is_small and forward_path == backward_path == "direct":
        problem = problem._replace(precision="tf32x3")  # bound by its launches, so this is free
    return Plan(
        problem,
        forward_path,
        block_rows,
        backward_path,
        forward_configs[0],
        backward_configs,
        packed_block_rows,
        (block_rows or 0) * term_bytes,
    )


def _select_pass(
    problem: Problem, constraints: Constraints, sources: list[tables.Choices], kernels: slice
) -> tuple[str, tuple[KernelConfig, ...]]:
    overrides = dict(constraints.configs)
    is_forward = kernels.start == 0
    forced = "fused" if is_forward and constraints.path == "hybrid" else constraints.path
    for choices in sources:
        for path, configs in choices.items():
            if path == forced or (
                forced is None and _is_applicable(problem, path, configs, is_forward)
            ):
                return path, tuple(
                    adapt_config(problem, name, overrides.get(name, config))
                    for name, config in zip(PATH_KERNELS[path][kernels], configs, strict=True)
                )
    raise ValueError(f"expected a path of the {problem.form} form, got {constraints.path!r}")


def _is_applicable(
    problem: Problem, path: str, configs: tuple[KernelConfig, ...], is_forward: bool
) -> bool:
    holds_all_outputs = path in ("fused", "hybrid") and not is_forward
    if holds_all_outputs and problem.out_features > configs[0].block_out * configs[0].out_tiles:
        return False
    if path == "direct" and not is_forward:  # each output tile has its own partial sums of grad_x
        out_tiles = cdiv(problem.out_features, configs[0].block_out)
        if out_tiles > 1 and out_tiles * problem.row_count * problem.in_features > _MAX_PARTIALS:
            return False
    return problem.term_count <= _MAX_TERMS.get(path, problem.term_count)


def adapt_config(problem: Problem, kernel_name: str, config: KernelConfig) -> KernelConfig:
    """Fits a configuration that was tuned on a similar shape to this one."""
    out_tiles = cdiv(problem.out_features, config.block_out)
    if kernel_name.startswith("direct") and config.block_in <= 16:
        can_group_terms = problem.kernel_basis.functions.is_local
        sizes = [size for size in (4, 8) if can_group_terms and problem.in_features <= size]
        return config._replace(block_in=min(sizes, default=16))
    if problem.in_features % ALIGNMENT or problem.kernel_basis.functions.constant_count > 4:
        config = config._replace(max_registers=255)  # for scalar accesses, or more constants
    if kernel_name == "fused_forward":
        return config._replace(out_tiles=min(config.out_tiles, out_tiles))
    if kernel_name == "fused_input_gradient":
        return config._replace(out_tiles=out_tiles)
    return config


def _count_scratch_row_bytes(problem: Problem) -> tuple[int, int]:
    """For the terms and their gradient, and for a packed copy of grad_y."""
    term_bytes, grad_bytes = {"float32": (8, 6), "tf32": (4, 4)}.get(problem.precision, (2, 2))
    return term_bytes * problem.padded_depth, grad_bytes * round_up(problem.out_features, ALIGNMENT)


def divide_rows(row_count: int, row_bytes: int) -> int:
    """The rows in each of the fewest equal blocks whose scratch fits the bound."""
    max_rows = max(1, _MAX_SCRATCH_BYTES // row_bytes)
    multiple = 128 if max_rows >= 128 else 1
    block_count = cdiv(max(row_count, 1), max_rows // multiple * multiple)
    return min(row_count, round_up(cdiv(row_count, block_count), multiple))
