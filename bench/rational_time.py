"""Measures GroupRational beside its PyTorch formula, eager and compiled. "bare" is F.gelu."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import kan_kernels as kk
from kan_kernels.backends.rational import evaluate_rational
from module_suite import run_suite


class Case(NamedTuple):
    row_count: int
    features: int
    dtype: str


CASES = (
    Case(25216, 768, "bfloat16"),
    Case(12608, 3072, "float16"),
    Case(25216, 768, "float32"),
    Case(25216, 192, "bfloat16"),
    Case(128, 64, "bfloat16"),
)


class ReferenceRational(kk.GroupRational):
    def forward(self, x: Tensor) -> Tensor:
        return evaluate_rational(x, self.weight_numerator, self.weight_denominator)


def build_module(case: Case, name: str, device: torch.device) -> tuple[nn.Module, Tensor]:
    x = torch.randn(case[:2], device=device, dtype=getattr(torch, case.dtype))
    layer_type = ReferenceRational if name == "torch" else kk.GroupRational
    return nn.GELU() if name == "bare" else layer_type(case.features, device=device), x


def main(argv: list[str] | None = None) -> None:
    run_suite(__doc__, build_module, CASES, ("kan_kernels", "torch", "bare"), argv)


if __name__ == "__main__":
    main()
