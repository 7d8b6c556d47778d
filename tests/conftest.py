import os
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ["MPLBACKEND"] = "agg"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

import kan_kernels as kk


def patch_language_once_per_launch():
    """The interpreter patches Triton's modules again at each call of a device function.

    That takes most of its time. Only the functions of Triton's own library need it.
    """
    from triton.runtime.interpreter import InterpretedFunction

    call = InterpretedFunction.__call__

    def call_patched(self, *args, **kwargs):
        if self.fn.__module__.startswith("triton"):
            return call(self, *args, **kwargs)
        return self.rewrite()(*args, **kwargs)

    InterpretedFunction.__call__ = call_patched


if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
    patch_language_once_per_launch()


def pytest_collection_modifyitems(items):
    """The tests that compile take longest. Run last, they would leave the other workers idle."""
    items.sort(key=lambda item: "machine_code" not in item.nodeid)


@pytest.fixture(autouse=True)
def seed_and_disable_downloads(monkeypatch):
    def reject_download(*args, **kwargs):
        raise OSError("tests do not download")

    torch.manual_seed(0)
    monkeypatch.setattr("vit.data.public.download_dataset", reject_download)


@pytest.fixture
def launches():
    """The names of the Triton kernels that have run."""
    pytest.importorskip("triton")
    from kan_kernels.kernels.launch import launch_observers

    names = []
    launch_observers.append(lambda launch, arguments: names.append(launch.name))
    yield names
    launch_observers.pop()


@pytest.fixture
def kernels(launches):
    """Runs a test on the kernels, and fails it if none ran."""
    with kk.use_backend("triton"):
        yield launches
    assert launches


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "triton":
        request.getfixturevalue("kernels")
    with kk.use_backend(request.param):
        yield request.param


@pytest.fixture
def nan_filled_memory():
    """Makes every uninitialised tensor start as NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.ones(1).new_empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)
