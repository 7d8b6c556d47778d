"""Sums partial results in a fixed order, and unpacks the weight gradient, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.operands import Gradients, Operands, PerOperand, Required
from ..utils.problem import Problem, cdiv
from .intrinsics import loop, round_to
from .launch import Launch, cache_launch
from .memory import load_edge_mask, load_rows
from .packing import count_weight_tiles, locate_weight_tile

# Many splits of a small tensor need a deep tile, or few programs would run long loops.
_TILE_SIZE = tl.constexpr(2048)
_DEPTHS = tl.constexpr((1, 16, 256))
_MIN_SPLITS = tl.constexpr((0, 5, 97, 2**30))  # the range of splits for each depth


@triton.jit
def _sum_splits(
    job: tl.tuple, program: tl.tensor, size: tl.tensor, split_count: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Returns `program` less the programs that this job takes."""
    partials_ptr, total_ptr = job
    WIDTH: tl.constexpr = _TILE_SIZE // DEPTH
    program_count = tl.cdiv(size, WIDTH)
    if (program >= 0) & (program < program_count):
        splits, j = tl.arange(0, DEPTH)[:, None], program * WIDTH + tl.arange(0, WIDTH)
        total = tl.full((DEPTH, WIDTH), 0, tl.float32)
        for start in loop(0, split_count, DEPTH):
            total += load_rows(partials_ptr, start, splits, j[None, :], (split_count, size))
        tl.store(total_ptr + j, round_to(tl.sum(total, 0), total_ptr.dtype.element_ty), j < size)
    return program - program_count


@triton.jit
def _unpack_tile(unpacking: tl.tuple, program: tl.tensor, shape: tl.tuple) -> None:
    packed_ptr, mask_ptr, grad_weight_ptr, grad_base_ptr = unpacking
    out_features, term_count, in_features, depth = shape
    m, o, i = locate_weight_tile(program, out_features, in_features)
    in_bounds = (o < out_features) & (i < in_features)
    values = tl.load(packed_ptr + o.to(tl.int64) * depth + (m * in_features + i), in_bounds)
    is_active = load_edge_mask(mask_ptr, o, i, in_bounds, in_features)
    values = tl.where(is_active, values.to(tl.float32), 0.0)
    if m < term_count:
        if grad_weight_ptr is not None:
            pointers = grad_weight_ptr + ((o * term_count + m) * in_features + i)
            tl.store(pointers, round_to(values, pointers.dtype.element_ty), in_bounds)
    elif grad_base_ptr is not None:
        base_pointers = grad_base_ptr + (o * in_features + i)
        tl.store(base_pointers, round_to(values, base_pointers.dtype.element_ty), in_bounds)


@triton.jit
def reduce_kernel(
    jobs: tl.tuple,
    unpacking: tl.tuple,
    sizes: tl.tuple,
    split_codes: tl.tuple,
    unpack_shape: tl.tuple,
    unpack_start: tl.tensor,
) -> None:
    """For each job (partials, total): total = Σ_split partials[split]. Later programs unpack.

    A split code is 2 · splits + 1, on which Triton does not specialise even inside a tuple.
    """
    program = tl.program_id(0)
    if unpack_start is not None:
        if program >= unpack_start // 2:
            _unpack_tile(unpacking, program - unpack_start // 2, unpack_shape)
    for k in tl.static_range(len(jobs)):
        split_count = split_codes[k] // 2
        for d in tl.static_range(3):
            if (split_count >= _MIN_SPLITS[d]) & (split_count < _MIN_SPLITS[d + 1]):
                program = _sum_splits(jobs[k], program, sizes[k], split_count, _DEPTHS[d])


@cache_launch
def build_reduction(
    device: torch.device,
    job_shapes: tuple[tuple[int, int], ...],
    unpacked: tuple[Problem, int] | None,
) -> Launch:
    program_count = 0
    for split_count, size in job_shapes:
        depths = zip(_DEPTHS.value, _MIN_SPLITS.value, strict=False)
        depth = max(depth for depth, min_splits in depths if split_count >= min_splits)
        program_count += cdiv(size, _TILE_SIZE.value // depth)
    unpack_count, unpack_shape = 0, None
    if unpacked is not None:
        problem, depth = unpacked
        out_features, in_features = problem.out_features, problem.in_features
        unpack_count = count_weight_tiles(problem.plane_count, out_features, in_features)
        term_count = 1 if problem.is_dimwise else problem.term_count
        unpack_shape = (out_features, term_count, in_features, depth)
    return Launch(
        reduce_kernel,
        device,
        (program_count + unpack_count,),
        sizes=tuple(size for _, size in job_shapes),
        split_codes=tuple(2 * split_count + 1 for split_count, _ in job_shapes),
        unpack_shape=unpack_shape,
        unpack_start=None if unpacked is None else 2 * program_count + 1,
    )


def allocate_outputs(problem: Problem, split_count: int = 1) -> Tensor:
    """y, or its partial sums (splits, rows, out)."""
    row_count, out_features, device = problem.row_count, problem.out_features, problem.device
    if split_count == 1:
        return torch.empty(row_count, out_features, dtype=problem.dtype, device=device)
    return torch.empty(split_count, row_count, out_features, dtype=torch.float32, device=device)


def sum_outputs(problem: Problem, partials: Tensor) -> Tensor:
    """y, from the result of `allocate_outputs`."""
    if partials.dim() == 2:
        return partials
    y = allocate_outputs(problem)
    build_reduction(problem.device, ((partials.shape[0], y.numel()),), None)(((partials, y),), None)
    return y


class GradientBuffers:
    """The required gradients of one call, and the partial sums that lead to them."""

    def __init__(self, problem: Problem, operands: Operands, required: Required) -> None:
        self.problem, self.operands = problem, operands
        shape = (problem.term_count, problem.in_features)
        # A broadcast parameter's gradient is summed to its shape at the end.
        parameters = [
            tensor.new_empty(shape, dtype=tensor.dtype if tensor.shape == shape else torch.float32)
            if is_required
            else None
            for tensor, is_required in zip(operands.parameters, required.parameters, strict=True)
        ]
        self.gradients: Gradients = PerOperand(
            _allocate_like(operands.x, required.x),
            _allocate_like(operands.weight, required.weight),
            _allocate_like(operands.amplitude, required.amplitude),
            _allocate_like(operands.base_weight, required.base_weight),
            _allocate_like(operands.bias, required.bias),
            None,
            parameters,
        )
        self.has_parameters = any(required.parameters)
        self._jobs: list[tuple[Tensor, Tensor]] = []
        self._job_shapes: list[tuple[int, int]] = []

    def get_target(self, gradient: Tensor | None, split_count: int) -> Tensor | None:
        """Where a kernel writes `gradient`. A `split_count` of 0 stands for one complete write."""
        if gradient is None or split_count == 0:
            return gradient
        if split_count == 1 and gradient.dtype == torch.float32:
            return gradient
        size = gradient.numel()
        partials = gradient.new_empty(split_count * size, dtype=torch.float32)
        self._jobs.append((partials, gradient))
        self._job_shapes.append((split_count, size))
        return partials

    def get_parameter_targets(self, split_count: int) -> tuple[Tensor | None, ...]:
        """Up to the last required one, since a basis has no derivatives for fixed parameters."""
        targets = [self.get_target(tensor, split_count) for tensor in self.gradients.parameters]
        while targets and targets[-1] is None:
            targets.pop()
        return tuple(targets)

    def finalize(self, packed_grad: Tensor | None = None) -> Gradients:
        """`packed_grad` is (out, depth): the planes of the weight gradient, side by side."""
        problem, gradients, mask = self.problem, self.gradients, self.operands.mask
        unpacked = unpacking = None
        if packed_grad is not None:
            grad_base = None if problem.is_dimwise else gradients.base_weight
            mask = mask if mask is None else mask.contiguous()
            unpacked = (problem, packed_grad.shape[1])
            unpacking = (packed_grad, mask, gradients.weight, grad_base)
        if self._jobs or unpacking:
            launch = build_reduction(problem.device, tuple(self._job_shapes), unpacked)
            launch(tuple(self._jobs), unpacking)
        parameters = [
            gradient
            if gradient is None or gradient.shape == tensor.shape
            else gradient.sum_to_size(tensor.shape).to(tensor.dtype)
            for gradient, tensor in zip(gradients.parameters, self.operands.parameters, strict=True)
        ]
        return gradients._replace(parameters=parameters)


def _allocate_like(tensor: Tensor | None, is_required: bool) -> Tensor | None:
    if tensor is None or not is_required:
        return None
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)
