"""Chooses the path of a convolution, and divides it into blocks whose expansion fits a bound."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..utils.conv_geometry import Geometry
from ..utils.problem import KernelConfig, Problem, cdiv
from .plan import Constraints, Plan
from .planner import divide_rows, may_use_triton, requires_triton, select_plan

# A CPU block and its temporaries take 1/32 of the bound on scratch, which a cache can hold.
_CPU_SCRATCH_FACTOR, _ACCELERATOR_SCRATCH_FACTOR = 32, 4
_MAX_TILE_ROWS = 256
_MANY_ROWS = 2**60  # their blocks are as large as the bound allows


class Block(NamedTuple):
    """Some samples, or some outputs of one sample along its first spatial dimension."""

    input_index: tuple[slice, ...]
    output_index: tuple[slice, ...]
    padding: tuple[tuple[int, int], ...]  # negative where the kernel leaves the last inputs unused
    shape: tuple[int, ...]  # of the padded input: samples, then the spatial sizes


class ConvPlan(NamedTuple):
    """How a convolution runs. The rows of `problem` are the pixels of the first, largest block."""

    problem: Problem
    geometry: Geometry
    path: str  # "expanded", "chunked" or "reference"
    blocks: tuple[Block, ...] = ()
    has_split_samples: bool = False
    expansion: Plan | None = None  # holds the configurations of the expansion kernels

    @property
    def backend(self) -> str:
        return "triton" if self.path == "expanded" else "torch"

    @property
    def depth(self) -> int:
        """The channels of the expansion. Zeros align them for tensor cores, except in groups."""
        problem = self.problem
        is_aligned = self.path == "expanded" and self.geometry.groups == 1
        return problem.padded_depth if is_aligned else problem.plane_count * problem.in_features

    @property
    def scratch_bytes(self) -> int:
        """Of the expansion of one block."""
        item_size = max(self.problem.dtype.itemsize, 2 if self.path == "expanded" else 4)
        return self.problem.row_count * self.depth * item_size

    def __repr__(self) -> str:
        plan = self.expansion or Plan(self.problem, self.path, backward_path=self.path)
        summary = (
            f"{len(self.geometry.stride)}-d convolution of {self.depth} expanded channels in "
            f"{self.problem.dtype}, {len(self.blocks)} blocks, "
            f"{self.scratch_bytes / 1e6:.1f} MB of scratch"
        )
        return "\n".join([summary, *repr(plan).splitlines()[1:]])


def is_pointwise(geometry: Geometry, kernel_size: Sequence[int], is_matmul_tf32: bool) -> bool:
    """Whether the linear layer's paths apply. They must not use TF32, which is cuDNN's choice."""
    is_dense = geometry.groups == 1 and all(size == 1 for size in (*kernel_size, *geometry.stride))
    is_padded = any(geometry.padding_before) or any(geometry.padding_after)
    return is_dense and not is_padded and not is_matmul_tf32


def select_conv_plan(
    problem: Problem,
    geometry: Geometry,
    x_shape: Sequence[int],
    weight_shape: Sequence[int],
    constraints: Constraints,
) -> ConvPlan:
    """A pure function. `problem` describes one pixel; `constraints.block_rows` counts pixels."""
    path = "chunked"
    if problem.requires_reference or constraints.path == "reference":
        path = "reference"
    elif requires_triton(constraints) or (
        problem.unsupported_reason is None and may_use_triton(problem.device, constraints)
    ):
        path = "expanded"
    plan = ConvPlan(problem._replace(row_count=1), geometry, path)
    factor = _CPU_SCRATCH_FACTOR if problem.device.type == "cpu" else _ACCELERATOR_SCRATCH_FACTOR
    # The padded input of a block is a copy too.
    pixel_bytes = plan.scratch_bytes * (1 if path == "expanded" else factor) + 4 * x_shape[1]
    max_pixels = constraints.block_rows or divide_rows(_MANY_ROWS, pixel_bytes)
    blocks, has_split_samples = _divide_batch(geometry, x_shape, weight_shape, max_pixels)
    problem = problem._replace(row_count=math.prod(blocks[0].shape) if blocks else 0)
    expansion = None
    if path == "expanded":
        # The kernels store "tf32x3" unrounded, so cuDNN applies its own setting for TF32.
        expansion = _plan_expansion(problem, constraints)
        problem = problem._replace(precision=problem.precision.replace("float32", "tf32x3"))
    return ConvPlan(problem, geometry, path, blocks, has_split_samples, expansion)


def _plan_expansion(problem: Problem, constraints: Constraints) -> Plan:
    problem = problem._replace(
        row_count=max(problem.row_count, 1), precision=problem.precision.replace("float32", "tf32")
    )
    plan = select_plan(problem, constraints._replace(path="expanded"))
    assert plan.forward_config is not None
    return plan._replace(
        forward_config=_fit_tile(plan.forward_config, problem.in_features),
        backward_configs=(_fit_tile(plan.backward_configs[0], problem.in_features),),
        block_rows=None,
    )


def _fit_tile(config: KernelConfig, channel_count: int) -> KernelConfig:
    """Trades the features of a tile for rows, where there are few channels."""
    block_in = min(config.block_in, 1 << (channel_count - 1).bit_length())
    block_rows = min(config.block_rows * config.block_in // block_in, _MAX_TILE_ROWS)
    return config._replace(
        block_rows=block_rows,
        block_in=block_in,
        block_out=math.gcd(config.block_out, channel_count),
        num_warps=min(config.num_warps, cdiv(block_rows * block_in, 64)),
    )


def _divide_batch(
    geometry: Geometry, x_shape: Sequence[int], weight_shape: Sequence[int], max_pixels: int
) -> tuple[tuple[Block, ...], bool]:
    """The blocks, and whether they split samples. A block has at least one line of outputs."""
    sample_count, _, *output_sizes = geometry.get_output_shape(x_shape, weight_shape)
    if sample_count == 0:
        return (), False
    extents = geometry.get_extents(weight_shape[3:])
    sizes = [
        (n - 1) * s + e for n, s, e in zip(output_sizes, geometry.stride, extents, strict=True)
    ]
    padding = [
        (before, padded_size - size - before)
        for before, padded_size, size in zip(
            geometry.padding_before, sizes, x_shape[2:], strict=True
        )
    ]
    blocks, line_count = [], max_pixels // math.prod(sizes[1:])
    if line_count >= sizes[0]:
        step = cdiv(sample_count, cdiv(sample_count, line_count // sizes[0]))
        for start in range(0, sample_count, step):
            index, count = (slice(start, start + step),), min(step, sample_count - start)
            blocks.append(Block(index, index, tuple(padding), (count, *sizes)))
        return tuple(blocks), False
    stride, step = geometry.stride[0], max(1, (line_count - extents[0]) // geometry.stride[0] + 1)
    for sample in range(sample_count):
        for start in range(0, output_sizes[0], step):
            size = (min(step, output_sizes[0] - start) - 1) * stride + extents[0]
            first = start * stride - geometry.padding_before[0]
            low, high = (min(max(index, 0), x_shape[2]) for index in (first, first + size))
            before, prefix = min(max(-first, 0), size), (slice(sample, sample + 1), slice(None))
            block = Block(
                (*prefix, slice(low, high)),
                (*prefix, slice(start, start + step)),
                ((before, size - before - (high - low)), *padding[1:]),
                (1, size, *sizes[1:]),
            )
            blocks.append(block)
    return tuple(blocks), True
