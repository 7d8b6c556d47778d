"""Times the Python work of a layer's call on the Triton backend, with the driver stubbed.

The kernels are compiled for sm_90 and never run, and cuBLAS is not called, so this needs no GPU.
"""

import os

os.environ["TRITON_INTERPRET"] = "0"  # read when Triton is imported

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import triton

import cases
import kan_kernels as kk
import machine_code
import measure
from kan_kernels.kernels import device, launch
from kan_kernels.utils.problem import DeviceProperties

_SHAPES = (cases.PAPER_SHAPE, (128, 784, 64), (4096, 256, 256), (128, 768, 3072))
_TARGET_MICROSECONDS = 35


class StubDriver(machine_code.StubDriver):
    """Loads nothing. Its launcher passes each launch's arguments to `on_launch`."""

    def __init__(self, on_launch: Any) -> None:
        super().__init__(90)
        self.utils, self.on_launch = self, on_launch

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        return self.on_launch

    def get_device_properties(self, _: int) -> dict[str, int]:
        return {"max_shared_mem": 1024 * machine_code.ARCHITECTURES[90][1]}

    def load_binary(self, *_: object) -> tuple:
        return object(), object(), 0, 0, 1024  # module, function, registers, spills, threads

    def unload_module(self, _: object) -> None:
        pass


@contextmanager
def use_stub_driver(on_launch: Any = lambda *arguments: None) -> Iterator[None]:
    """Presents the CPU as an H100 whose kernels and matmuls do nothing."""
    triton.runtime.driver.set_active(StubDriver(on_launch))
    stubs = [
        (device, "get_unsupported_reason", lambda *_: None),
        (device, "get_device_properties", lambda _: DeviceProperties(90, 132)),
        (launch, "get_current_device_index", (-1).__int__),
        (launch, "get_raw_stream", (0).__and__),
    ]
    with ExitStack() as stack, kk.use_backend("triton"):
        for module, name, stub in stubs:
            stack.enter_context(patch.object(module, name, stub))
        for module_name in ("cublas", "expanded", "row_blocks"):
            stack.enter_context(
                patch(f"kan_kernels.backends.{module_name}.matmul", lambda *_: None)
            )
        yield


def time_case(case: cases.Case, seconds: float) -> dict[str, Any]:
    layer: Any = case.make_layer("cpu")
    x, grad_y = case.make_inputs("cpu")
    leaves = [x, *layer.parameters()]
    functions: dict[str, measure.Function] = {
        "forward": partial(layer, x),
        "forward_backward": lambda: torch.autograd.grad(layer(x), leaves, grad_y),
    }
    times = measure.time_functions(functions, x.device, seconds)
    return {"case": str(case), "path": layer.explain(x).path} | {
        name: round(1e6 * value, 1) for name, value in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_arguments(parser)
    parser.add_argument("--seconds", type=float, default=0.3, help="spent on each measurement")
    parser.set_defaults(bases=["bspline"], dtypes=["bfloat16"])
    arguments = parser.parse_args()
    print(measure.get_environment(torch.device("cpu")))
    print(f"Microseconds of host time; the target is {_TARGET_MICROSECONDS} for a forward pass.")
    print(f"{'case':45}{'path':>10}{'forward':>10}{'+ backward':>12}")
    with use_stub_driver():
        for case in cases.select_cases(arguments, _SHAPES):
            row = time_case(case, arguments.seconds)
            print(
                f"{row['case']:45}{row['path']:>10}{row['forward']:10}{row['forward_backward']:12}"
            )


if __name__ == "__main__":
    main()
