"""The arguments that the launchers share."""

from typing import Any

import torch
from torch import Tensor

from ..utils.operands import Operands
from ..utils.problem import KernelConfig, Problem, cdiv

_MAX_PARTIAL_ELEMENTS = 2**22  # more splits than fit this are not worth their memory traffic
_PART_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.bfloat16,
    "tf32": torch.float32,
    "tf32x3": torch.float32,
}


def get_kernel_operands(operands: Operands) -> Operands:
    """Contiguous, and with each parameter of the basis as (tensor, rows, width)."""
    x, weight, amplitude, base_weight, bias, mask, parameters = operands
    described: Any = tuple([(tensor.contiguous(), *tensor.shape) for tensor in parameters])
    return Operands(
        x,
        weight.contiguous(),
        amplitude if amplitude is None else amplitude.contiguous(),
        base_weight if base_weight is None else base_weight.contiguous(),
        bias if bias is None else bias.contiguous(),
        mask if mask is None else mask.contiguous(),
        described,
    )


def get_common_arguments(problem: Problem, config: KernelConfig) -> dict[str, Any]:
    return {
        "in_features": problem.in_features,
        "BASIS": problem.kernel_basis.functions,
        "ACTIVATION": problem.activation,
        "PRECISION": problem.precision,
        "BLOCK_N": config.block_rows,
        "BLOCK_I": config.block_in,
    }


def allocate_parts(problem: Problem, *shape: int) -> Tensor:
    """A buffer in the dtype of a matmul operand's parts."""
    return torch.empty(shape, dtype=_PART_DTYPES[problem.precision], device=problem.device)


def get_part_order(problem: Problem, split_order: str) -> str:
    return split_order if problem.precision == "float32" else "h"


def count_resident_programs(problem: Problem, config: KernelConfig, warps_per_sm: int) -> int:
    assert problem.properties is not None
    return problem.properties.sm_count * max(1, warps_per_sm // config.num_warps)


def split_inputs(problem: Problem, config: KernelConfig, program_count: int) -> tuple[int, int]:
    """The splits of a forward pass's input tiles, and the tiles in each. Few rows need many."""
    tile_count = cdiv(problem.in_features, config.block_in)
    split_count = max(1, count_resident_programs(problem, config, 8) // program_count)
    tiles_per_split = cdiv(tile_count, split_count)
    return cdiv(tile_count, tiles_per_split), tiles_per_split


def split_rows(tile_count: int, target_count: int, partial_size: int) -> int:
    """The splits of a sum over row tiles, each with `partial_size` elements of partial sums.

    The device bounds the result, so the partial sums do not grow with the rows.
    """
    if partial_size == 0:
        return tile_count
    split_count = max(1, min(target_count, _MAX_PARTIAL_ELEMENTS // partial_size, tile_count))
    return cdiv(tile_count, cdiv(tile_count, split_count))
