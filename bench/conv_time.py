"""Measures a 3×3 cubic-spline KANConv2d beside expansion plus conv2d, eager and compiled.

"bare" is conv2d alone on an input that is already expanded. float32 uses cuDNN's default, TF32.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import baselines
import kan_kernels as kk
from module_suite import run_suite


class Case(NamedTuple):
    batch_size: int
    channels: int
    size: int
    dtype: str
    memory_format: str


CASES = (
    Case(128, 64, 32, "bfloat16", "channels_last"),
    Case(128, 32, 32, "bfloat16", "contiguous_format"),
    Case(128, 16, 32, "bfloat16", "channels_last"),
    Case(128, 32, 32, "float32", "contiguous_format"),
    Case(8, 16, 16, "bfloat16", "contiguous_format"),
)


class ReferenceConv2d(baselines.Reference):
    """The closed-form expansion, in the channels-last order that cuDNN requires."""

    def forward(self, x: Tensor) -> Tensor:
        assert self.base_weight is not None
        pixels = functional.pad(x, (1, 1, 1, 1)).movedim(1, -1).contiguous().float()
        planes = self.expand_terms(pixels[..., None, :]).flatten(-2), functional.silu(pixels)
        expansion = torch.cat([plane.to(x.dtype) for plane in planes], -1).movedim(-1, 1)
        weights = torch.cat([self.weight.flatten(1, 2), self.base_weight], 1)
        y = functional.conv2d(expansion, weights, self.bias)
        return y.contiguous() if x.is_contiguous() else y


def build_module(case: Case, name: str, device: torch.device) -> tuple[nn.Module, Tensor]:
    batch_size, channels, size = case[:3]
    dtype, memory_format = getattr(torch, case.dtype), getattr(torch, case.memory_format)
    layer = kk.KANConv2d(channels, channels, 3, padding=1, device=device, dtype=dtype)
    module: nn.Module = ReferenceConv2d(layer) if name == "torch" else layer
    shape = (batch_size, channels, size, size)
    if name == "bare":
        shape = (batch_size, (layer.terms + 1) * channels, size + 2, size + 2)
        memory_format = torch.channels_last
        conv = nn.Conv2d(shape[1], channels, 3, bias=False, device=device, dtype=dtype)
        conv.weight.data = conv.weight.data.contiguous(memory_format=memory_format)
        module = conv
    return module, torch.randn(shape, device=device, dtype=dtype).to(memory_format=memory_format)


def main(argv: list[str] | None = None) -> None:
    run_suite(__doc__, build_module, CASES, ("kan_kernels", "torch", "bare"), argv)


if __name__ == "__main__":
    main()
