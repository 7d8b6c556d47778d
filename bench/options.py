"""The command-line options that the benchmark scripts share."""

import argparse
import math
import os

import torch

INTERPRETER_WARNING = "The kernels are interpreted, so these times are meaningless."
_BYTES_PER_WORKER = 5 * 10**9  # of GPU memory


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser whose `--device` is a `torch.device`."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=parse_device, default=default, help=f"default: {default}")
    return parser


def parse_device(text: str) -> torch.device:
    """Returns the device, and makes it the current one if it is a GPU."""
    try:
        device = torch.device(text)
        if device.type == "cuda":
            device = torch.device("cuda", device.index or 0)
            torch.cuda.set_device(device)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise argparse.ArgumentTypeError(f"cannot use the device {text}: {error}") from error
    return device


def parse_positive_int(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, got {text}")
    return int(text)


def add_backend_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=("auto", "triton", "torch"), default="auto")


def configure_interpreter(backend: str, device: torch.device) -> bool:
    """Returns whether the kernels will be interpreted. Call it before Triton is imported."""
    if backend == "triton" and device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    uses_kernels = backend == "triton" or (backend == "auto" and device.type == "cuda")
    return uses_kernels and os.environ.get("TRITON_INTERPRET") == "1"


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--minutes", type=float, default=math.inf, help="the overall timeout")
    parser.add_argument(
        "--workers",
        type=parse_positive_int,
        help="processes that compile in parallel; default: up to 16 for a GPU, otherwise none",
    )


def get_worker_count(arguments: argparse.Namespace) -> int:
    if arguments.workers or arguments.device.type != "cuda":
        return arguments.workers or 0
    memory_bytes = torch.cuda.get_device_properties(arguments.device).total_memory
    return max(1, min(16, len(os.sched_getaffinity(0)), memory_bytes // _BYTES_PER_WORKER))
