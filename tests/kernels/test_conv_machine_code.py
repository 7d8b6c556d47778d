"""The interpreter accepts code that the compiler refuses, so these kernels are compiled too."""

import pytest

from support import run_python

pytest.importorskip("triton")


def test_conv_and_rational_kernels_compile_without_spills():
    lines = run_python("tests/kernels/conv_machine_code.py").stdout.splitlines()
    rows = [line.split() for line in lines]
    names = ["copy_pixels", "copy_weights", "expand_forward", "expand_backward"]
    names += ["rational_forward", "rational_backward"]
    assert {name.removesuffix("_kernel") for name, *_ in rows} == set(names)
    assert {stack_bytes for _, stack_bytes, *_ in rows} == {"0"}
    forward, backward = [row for row in rows if row[0].startswith("rational")][:2]
    assert forward[3] == backward[3] == "True"  # 16-byte stores
    assert int(backward[2]) <= 64  # registers, so that all of its programs are resident
