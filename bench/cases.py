"""The layers and shapes that every benchmark uses."""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

import kan_kernels as kk
from kan_kernels.bases import as_basis

Shape = tuple[int, int, int]  # rows, in_features, out_features

FORMS = {"edgewise": kk.KANLinear, "dimwise": kk.DimwiseKANLinear}
BASES = ("bspline", "sine", "bspline_nonuniform", "rbf", "fourier")
OPTIONAL_BASES = (
    *("chebyshev", "legendre", "jacobi", "bernstein", "wavelet"),
    *("linear", "quadratic", "quadratic_nonuniform", "quintic", "quintic_nonuniform"),
)
DTYPES = ("bfloat16", "float32")
PAPER_SHAPE = (2048, 8, 8)
WIDE_SHAPE = (12_608, 768, 3072)
GPU_SHAPES = (
    (1_048_576, 8, 8),
    (262_144, 64, 64),
    (16_384, 784, 64),
    (65_536, 256, 256),
    (25_216, 768, 192),
    (25_216, 192, 768),
    WIDE_SHAPE,
    PAPER_SHAPE,
    (1, 768, 768),
)
CPU_SHAPES = (PAPER_SHAPE, (256, 784, 64), (8192, 64, 64), (3152, 192, 768))
_SPLINE_DEGREES = {"linear": 1, "quadratic": 2, "bspline": 3, "quintic": 5}


class Case(NamedTuple):
    form: str
    basis: str
    dtype: str  # the name of a torch dtype, or "tf32" for float32 with TF32 matmuls
    shape: Shape
    basis_size: int = 8  # the number of terms, or of harmonics for "fourier"

    def __str__(self) -> str:
        row_count, in_features, out_features = self.shape
        size = f" size {self.basis_size}" if self.basis_size != 8 else ""
        shape = f"{row_count}×{in_features}→{out_features}"
        return f"{self.form} {self.basis} {self.dtype} {shape}{size}"

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype == "tf32" else getattr(torch, self.dtype)

    def make_basis(self) -> kk.Basis:
        name = self.basis.removesuffix("_nonuniform")
        if degree := _SPLINE_DEGREES.get(name):
            return kk.BSpline(self.basis_size - degree, degree)
        if name == "fourier":
            return kk.Fourier(self.basis_size)
        return as_basis(name).with_terms(self.basis_size)

    def make_layer(self, device: torch.device | str) -> kk.KANLayer:
        torch.manual_seed(0)
        _, in_features, out_features = self.shape
        dtype = self.torch_dtype
        layer = FORMS[self.form](
            in_features, out_features, self.make_basis(), device=device, dtype=dtype
        )
        if "nonuniform" in self.basis and not layer.weight.is_meta:
            sample = torch.randn(32 * self.basis_size, in_features, device=device, dtype=dtype)
            layer.update_grid(sample)
        return layer

    def make_inputs(self, device: torch.device | str) -> tuple[Tensor, Tensor]:
        """Returns an input that requires a gradient, and a gradient of the output."""
        row_count, in_features, out_features = self.shape
        x = torch.randn(row_count, in_features, device=device, dtype=self.torch_dtype)
        return x.requires_grad_(), x.new_empty(row_count, out_features).normal_()

    @contextmanager
    def use_precision(self) -> Iterator[None]:
        """Enables TF32 matmuls if dtype is "tf32", and disables them otherwise."""
        previous = torch.backends.cuda.matmul.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = self.dtype == "tf32"
        try:
            yield
        finally:
            torch.backends.cuda.matmul.allow_tf32 = previous


def add_arguments(parser: argparse.ArgumentParser) -> None:
    dtypes = (*DTYPES, "tf32", "float16")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--bases", nargs="+", choices=BASES + OPTIONAL_BASES, default=BASES)
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=DTYPES)
    parser.add_argument("--shapes", nargs="+", type=parse_shape, metavar="ROWSxINxOUT")


def parse_shape(text: str) -> Shape:
    sizes = text.split("x")
    if len(sizes) != 3 or not all(size.isdigit() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected ROWSxINxOUT, such as 2048x8x8, got {text}")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])


def select_cases(arguments: argparse.Namespace, default_shapes: Sequence[Shape]) -> Iterator[Case]:
    shapes = arguments.shapes or default_shapes
    choices = itertools.product(arguments.forms, arguments.bases, arguments.dtypes, shapes)
    return itertools.starmap(Case, choices)
