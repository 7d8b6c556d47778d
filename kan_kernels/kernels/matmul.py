"""Matmuls in each precision. An operand is a tuple of the parts that sum to it.

PRECISION is one of:
  "bfloat16", "float16", "tf32": one part, rounded to nearest
  "float32": high and low bfloat16 parts, and three matmuls. The parts have the range of float32,
             so nothing needs scaling, and the relative error is about 4e-6.
  "tf32x3":  Triton's own split, which is more accurate, for problems bound by their launches
"""

import triton
import triton.language as tl

from .intrinsics import dot, optimization_barrier, round_to, round_to_tf32


@triton.jit
def split_operand(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tuple:
    if PRECISION == "bfloat16":
        return (round_to(x, tl.bfloat16),)
    elif PRECISION == "float16":
        return (round_to(x, tl.float16),)
    elif PRECISION == "float32":
        # Rounding the bits avoids a conversion back to float32, which has a low throughput.
        x = x.to(tl.float32)
        high = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
        return round_to(high, tl.bfloat16), round_to(x - high, tl.bfloat16)
    elif PRECISION == "tf32":
        return (round_to_tf32(x.to(tl.float32)),)  # the tensor cores would truncate
    else:
        return (x.to(tl.float32),)


@triton.jit
def load_parts(
    pointers: tl.tensor, part_stride: tl.tensor, mask: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    parts = ()  # type: tuple
    for part in tl.static_range(2 if PRECISION == "float32" else 1):
        if mask is None:
            parts = parts + (tl.load(pointers + part * part_stride),)
        else:
            parts = parts + (tl.load(pointers + part * part_stride, mask, other=0.0),)
    return parts


@triton.jit
def store_parts(
    pointers: tl.tensor,
    part_stride: tl.tensor,
    x: tl.tensor,
    mask: tl.tensor,
    PRECISION: tl.constexpr,
    PART_ORDER: tl.constexpr,
) -> None:
    """PART_ORDER has one character for each copy: "h" for the high part, "l" for the low one."""
    parts = split_operand(x, PRECISION)
    for index in tl.static_range(len(PART_ORDER)):
        if PART_ORDER[index] == "h":
            tl.store(pointers, parts[0], mask)
        else:
            tl.store(pointers, parts[1], mask)
        pointers += part_stride


@triton.jit
def match_layout(reference: tl.tensor, x: tl.tensor) -> tl.tensor:
    """x in the layout of `reference`, so that combining the two needs no shared memory.

    The condition is never true. Triton cannot see that, but it is gone from the machine code.
    """
    return tl.where(tl.arange(0, x.shape[1])[None, :] < 0, reference, x)


@triton.jit
def dot_split(a: tl.tuple, b: tl.tuple, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b, accumulated in the tensor cores. It may be asynchronous: see below."""
    if PRECISION == "float32":
        total = dot(a[0], b[1], dot(a[1], b[0], total, "tf32"), "tf32")
    return dot(a[0], b[0], total, "tf32x3" if PRECISION == "tf32x3" else "tf32")


@triton.jit
def wait_for_matmuls(total: tl.tensor) -> tl.tensor:
    """Ends each loop iteration that passes a left operand to `dot_split` in registers.

    On sm_90 Triton would leave that `wgmma` in flight while the next iteration overwrites the
    registers (triton-lang/triton#9433). Any other use of the result forces a wait for all of them.
    """
    return optimization_barrier(total)


@triton.jit
def matmul(a: tl.tuple, b: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    return dot_split(a, b, tl.full((a[0].shape[0], b[0].shape[1]), 0, tl.float32), PRECISION)


@triton.jit
def accumulate_matmul(
    total: tl.tensor, a: tl.tuple, b: tl.tuple, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + a @ b, safe in a loop of any length."""
    if PRECISION == "float32":
        # Tensor cores truncate as they accumulate, so the running sum stays outside them.
        return total + wait_for_matmuls(matmul(a, b, PRECISION))
    else:
        return wait_for_matmuls(dot_split(a, b, total, PRECISION))


@triton.jit
def create_layout_reference(
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """A tile in the accumulator's layout, for `match_layout`.

    Terms that are evaluated in that layout become a left operand without leaving their registers.
    """
    left = split_operand(tl.full((ROWS, 16), 0, tl.float32), PRECISION)
    right = split_operand(tl.full((16, COLUMNS), 0, tl.float32), PRECISION)
    return dot(left[0], right[0], tl.full((ROWS, COLUMNS), 0, tl.float32), "tf32")
