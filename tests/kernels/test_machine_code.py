import pytest

from support import run_python

pytest.importorskip("triton")


@pytest.mark.parametrize("selection", ["sm_90_configuration", "not sm_90_configuration"])
def test_compiled_checks(selection):
    arguments = ("--noconftest", "-p", "no:cacheprovider", "-k", selection)
    process = run_python(
        "-m", "pytest", "tests/kernels/compiled_checks.py", *arguments, PYTEST_ADDOPTS=""
    )
    assert " passed" in process.stdout
