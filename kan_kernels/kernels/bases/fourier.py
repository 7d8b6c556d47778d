"""Fourier terms as sines. A cosine has a phase of a quarter turn."""

import triton
import triton.language as tl

from ...bases import Fourier
from ..terms import TURN, BasisFunctions, load_parameter
from . import sine


@triton.jit
def _prepare(parameters: tl.tuple, m: tl.tensor, i: tl.tensor) -> tl.tuple:
    harmonic_count = parameters[0][1]
    is_cosine = m < harmonic_count
    frequency = load_parameter(parameters[0], tl.where(is_cosine, m, m - harmonic_count), i)
    return frequency, tl.where(is_cosine, TURN / 4, 0.0)


def get_functions(basis: Fourier) -> BasisFunctions:
    return sine.FUNCTIONS._replace(prepare=_prepare)
