"""Every difference between compiled and interpreted kernels."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = bool(triton.knobs.runtime.interpret)

if not INTERPRETED:
    loop = tl.range

    @triton.jit
    def hardware_sin(x: tl.tensor) -> tl.tensor:
        """Accurate for |x| ≤ π."""
        return libdevice.fast_sinf(x)

    @triton.jit
    def hardware_cos(x: tl.tensor) -> tl.tensor:
        return libdevice.fast_cosf(x)

    @triton.jit
    def atan(x: tl.tensor) -> tl.tensor:
        return libdevice.atan(x)

    @triton.jit
    def tanh(x: tl.tensor) -> tl.tensor:
        return libdevice.tanh(x)

    @triton.jit
    def _apply_ptx(x: tl.tensor, INSTRUCTION: tl.constexpr) -> tl.tensor:
        return tl.inline_asm_elementwise(INSTRUCTION, "=r,r", [x], tl.float32, is_pure=True, pack=1)

    @triton.jit
    def reciprocal(x: tl.tensor) -> tl.tensor:
        return _apply_ptx(x, "rcp.approx.ftz.f32 $0, $1;")

    @triton.jit
    def saturate(x: tl.tensor) -> tl.tensor:
        """Clamps to [0, 1] and maps NaN to 0. It fuses into an addition or a multiplication."""
        # The libdevice function flushes denormals, and so remains a separate instruction.
        return _apply_ptx(x, "cvt.sat.f32.f32 $0, $1;")

    @triton.jit
    def round_to_tf32(x: tl.tensor) -> tl.tensor:
        return _apply_ptx(x, "cvt.rna.tf32.f32 $0, $1;")

    @triton.jit
    def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
        return x.to(DTYPE)

    @triton.jit
    def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
        return tl.dot(a, b, total, input_precision=PRECISION)

    @triton.jit
    def optimization_barrier(x: tl.tensor) -> tl.tensor:
        """The same 32-bit value, opaque to the optimiser. It costs no instruction."""
        return tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=1
        )

    def suppress_numpy_warnings() -> AbstractContextManager:
        return nullcontext()

else:
    # The interpreter runs a kernel as Python, on NumPy arrays, so these can be plain functions.
    import numpy as np
    from triton.runtime.interpreter import TensorHandle

    def _wrap_array(data: Any, like: tl.tensor) -> tl.tensor:
        return tl.tensor(TensorHandle(data, like.handle.dtype), like.type)

    def loop(*bounds: Any, **hints: Any) -> range:
        # Triton 3.6 cannot convert a tensor to an index under NumPy 2.4.
        return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))

    def hardware_sin(x: tl.tensor) -> tl.tensor:
        return tl.sin(x)

    def hardware_cos(x: tl.tensor) -> tl.tensor:
        return tl.cos(x)

    def atan(x: tl.tensor) -> tl.tensor:
        return _wrap_array(np.arctan(x.handle.data), x)

    def tanh(x: tl.tensor) -> tl.tensor:
        return _wrap_array(np.tanh(x.handle.data), x)

    def reciprocal(x: tl.tensor) -> tl.tensor:
        return 1 / x

    def saturate(x: tl.tensor) -> tl.tensor:
        return _wrap_array(np.fmin(np.fmax(x.handle.data, 0), 1), x)

    def round_to_tf32(x: tl.tensor) -> tl.tensor:
        data = x.handle.data
        rounded = ((data.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
        return _wrap_array(np.where(np.isnan(data), data, rounded), x)

    def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
        if x.dtype == DTYPE:
            return x
        x = x.to(tl.float32)
        if tl.bfloat16 != DTYPE:
            return x.to(DTYPE)
        # The interpreter's own conversion truncates; a GPU rounds to the nearest even.
        bits = x.handle.data.view(np.uint32)
        high = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        high = np.where(np.isnan(x.handle.data), 0x7FFF, high).astype(np.uint16)
        return tl.tensor(TensorHandle(high, DTYPE), tl.block_type(DTYPE, list(high.shape)))

    def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
        # The interpreter would multiply the bits of bfloat16 as integers.
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)

    def optimization_barrier(x: tl.tensor) -> tl.tensor:
        return x

    def suppress_numpy_warnings() -> AbstractContextManager:
        return np.errstate(all="ignore")  # a GPU overflows to inf without a warning
