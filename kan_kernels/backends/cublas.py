"""The matmuls of the expanded path, with float32 results from half-precision operands."""

import torch
from torch import Tensor

from ..utils.problem import cdiv

# Tensor cores truncate as they accumulate. Up to this depth, that stays under 6e-6 of a sum.
_MAX_EXACT_DEPTH = 2304
_MAX_PARTIAL_ELEMENTS = 2**22


def matmul(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None = None) -> None:
    """out = addend + a @ b, where `out` may be more precise than a and b, and may be `addend`."""
    options: dict = {"out": out}
    if not out.is_cuda:  # under the interpreter; only CUDA has `out_dtype`
        result = a.float() @ b.float()
        out.copy_(result if addend is None else result + addend)
        return
    if out.dtype != a.dtype:
        options["out_dtype"] = out.dtype
        if addend is not None and addend is not out:
            addend = out.copy_(addend)  # cuBLASLt would read a bias in the dtype of a and b
    if addend is None:
        torch.mm(a, b, **options)
    else:
        torch.addmm(addend, a, b, **options)


def matmul_concatenated(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None = None) -> None:
    """For split float32 operands whose parts are concatenated along the depth, high × high last."""
    depth = a.shape[1] // 3
    if depth <= _MAX_EXACT_DEPTH:
        matmul(out, a, b, addend)
    else:
        end = 2 * depth + _MAX_EXACT_DEPTH
        matmul(out, a[:, :end], b[:end], addend)
        _accumulate_chunks(out, a[:, end:], b[end:])


def matmul_parts(
    out: Tensor, a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor], accumulate: bool
) -> None:
    """For split float32 operands, each given as its high and low parts."""
    matmul(out, a[0], b[1], out if accumulate else None)
    matmul(out, a[1], b[0], out)
    _accumulate_chunks(out, a[0], b[0])


def _accumulate_chunks(out: Tensor, a: Tensor, b: Tensor) -> None:
    depth, start = a.shape[1], 0
    batch_size = min(depth // _MAX_EXACT_DEPTH, _MAX_PARTIAL_ELEMENTS // out.numel())
    # One chunk of a small result would occupy few SMs, so such chunks form a batch.
    while batch_size > 2 and depth - start > 2 * _MAX_EXACT_DEPTH:
        count = min(batch_size, (depth - start) // _MAX_EXACT_DEPTH)
        end = start + count * _MAX_EXACT_DEPTH
        a_chunks = a[:, start:end].unflatten(1, (count, -1)).transpose(0, 1)
        b_chunks = b[start:end].unflatten(0, (count, -1))
        if not out.is_cuda:
            out += torch.bmm(a_chunks.float(), b_chunks.float()).sum(0)
        else:
            out += torch.bmm(a_chunks, b_chunks, out_dtype=out.dtype).sum(0)
        start = end
    for index in range(cdiv(depth - start, _MAX_EXACT_DEPTH)):
        chunk = slice(start + index * _MAX_EXACT_DEPTH, start + (index + 1) * _MAX_EXACT_DEPTH)
        matmul(out, a[:, chunk], b[chunk], out)
