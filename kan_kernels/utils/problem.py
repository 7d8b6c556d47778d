"""The static description of a call, and the launch parameters of a kernel."""

from typing import Any, NamedTuple

import torch

ALIGNMENT = 16  # Triton vectorises the accesses to rows whose length is a multiple of this


class DeviceProperties(NamedTuple):
    capability: int  # 90 for sm_90
    sm_count: int


class Problem(NamedTuple):
    """Everything about a call that a plan can depend on."""

    form: str  # "edgewise" or "dimwise"
    row_count: int
    in_features: int
    out_features: int
    term_count: int
    activation: str | None  # of the base term; None without one
    dtype: torch.dtype  # of the output
    device: torch.device
    precision: str = "float32"  # of the matmuls: the name of `dtype`, or "tf32"
    is_spline: bool = False
    requires_reference: bool = False  # whether a transform or a gradient needs standard operators
    # The Triton kernels can run if these two are set, and otherwise there is a reason.
    kernel_basis: Any = None
    properties: DeviceProperties | None = None
    unsupported_reason: str | None = None

    @property
    def is_dimwise(self) -> bool:
        return self.form == "dimwise"

    @property
    def plane_count(self) -> int:
        """The (out, in) planes of weights that the matmul contracts, the base weight included."""
        return 1 if self.is_dimwise else self.term_count + (self.activation is not None)

    @property
    def padded_depth(self) -> int:
        """The length of one expanded row."""
        return round_up(self.plane_count * self.in_features, ALIGNMENT)


class KernelConfig(NamedTuple):
    block_rows: int
    block_in: int
    block_out: int  # for an expansion kernel, the features that a thread accesses at once
    num_warps: int
    num_stages: int
    unroll: int = 1  # terms for each iteration; for the weight gradient, for each program
    out_tiles: int = 1  # output tiles that share the terms; for the weight gradient, waves
    max_registers: int = 255  # without a limit, ptxas trades occupancy for longer schedules


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple
