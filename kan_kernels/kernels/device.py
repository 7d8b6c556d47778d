"""Whether the kernels can run on a device, and its properties."""

from functools import cache

import torch

from ..utils.problem import DeviceProperties
from .intrinsics import INTERPRETED

# Few SMs, so that small tests reach both split reductions and loops over row tiles.
_INTERPRETER = DeviceProperties(capability=90, sm_count=2)


def get_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "the kernels take float32, bfloat16 and float16, not float64"
    if device.type == "cpu" and not INTERPRETED:
        return "CPU tensors need TRITON_INTERPRET=1, set before Triton is imported"
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return f"the kernels need an NVIDIA GPU, not {device}"
    if (capability := get_device_properties(device).capability) < 80:
        return f"the kernels need compute capability 8.0 or later, not {capability / 10}"
    return None


@cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    if device.type != "cuda":
        return _INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    return DeviceProperties(capability, properties.multi_processor_count)
