"""Runs the tests and the benchmarks on a GPU, within 8 minutes on 16 cores.

It needs no network. Every stage has a timeout and saves its results as it goes, and a failure
stops only its own stage. Time that a stage leaves unused goes to the later ones.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import epoch_report
import layer_report
from workers import TIMEOUT_EXIT_CODE

ROOT = Path(__file__).resolve().parent.parent
# Each stage's relative share of the time, and its commands.
_STAGES = {
    "tests": (27, ["tests"]),
    "layers": (38, ["layers"]),
    "epochs": (24, ["epochs"]),
    "vision": (11, ["conv", "rational"]),
}
_TESTS_WITHOUT_GPU = ("tests/models", "tests/bench", "tests/kernels/test_machine_code.py")
_SHUTDOWN_SECONDS = 4  # between SIGINT, on which pytest prints its failures, and SIGKILL
_STARTUP_SECONDS = 10  # that a script needs before it starts to count --minutes
_REHEARSAL_ARGUMENTS = {
    "tests": "--noconftest tests/bench/test_reports.py",
    "layers": "--backend triton --shapes 9x3x2 --bases rbf --dtypes float32 --baselines eager",
    "epochs": "--backend triton --variants sine --batch-size 2 --steps 1 --compiled-variants",
    "conv": "--help",
    "rational": "--help",
}


def build_command(name: str, arguments: argparse.Namespace, timeout: float) -> list:
    """Returns the arguments of the Python interpreter."""
    minutes = max(timeout - _SHUTDOWN_SECONDS - _STARTUP_SECONDS, 1) / 60
    data = ["mnist", "--data", arguments.data.resolve()] if arguments.data else ["digits"]
    output = ["--json", arguments.out / f"{name}.json"]
    commands: dict[str, list] = {
        "tests": ["-m", "pytest", "-v", "--tb=short", "--durations=10", "-p", "no:benchmark"],
        "layers": ["bench/layer_time.py", *output, "--minutes", minutes, "--no-chart"],
        "epochs": ["bench/epoch_time.py", *output, "--minutes", minutes, "--dataset", *data],
        "conv": ["bench/conv_time.py", *output, "--minutes", minutes],
        "rational": ["bench/rational_time.py", *output, "--minutes", minutes],
    }
    command = commands[name]
    if arguments.rehearse:
        return command + _REHEARSAL_ARGUMENTS[name].split()
    if name == "tests":
        command += ["tests", *(f"--ignore={path}" for path in _TESTS_WITHOUT_GPU)]
        command += ["-n", min(len(os.sched_getaffinity(0)), 16), "--dist", "worksteal"]
    return command + ["--targets"] * (name == "epochs")


def run_command(command: list, log_path: Path, timeout: float) -> str:
    """Returns "passed", "failed" or "timeout". No process of the command outlives the call."""
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1"}
    environment |= {"OMP_NUM_THREADS": "1"}
    if "pytest" in command:  # or each xdist worker starts a compilation pool of its own
        environment |= {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with log_path.open("a") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, command)],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,  # its workers join its process group
        )
    try:
        exit_code = process.wait(max(timeout - _SHUTDOWN_SECONDS, 0))
    except subprocess.TimeoutExpired:
        exit_code = TIMEOUT_EXIT_CODE
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SHUTDOWN_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return {0: "passed", TIMEOUT_EXIT_CODE: "timeout"}.get(exit_code, "failed")


def summarize_command(name: str, output_directory: Path, log_text: str) -> str:
    path = output_directory / f"{name}.json"
    if name == "tests":
        lines = [line[:160] for line in log_text.splitlines()]
        failures = [line for line in lines if "] FAILED " in line or "] ERROR " in line]
        counts = f"{log_text.count(' PASSED ')} passed, {len(failures)} failed"
        return "\n".join([*failures[:15], counts, *lines[-1:]])
    if name not in ("layers", "epochs") or not path.exists():
        return log_text[-1500:]
    rows = json.loads(path.read_text(encoding="utf-8"))
    if name == "layers":
        return layer_report.format_summary(rows[0], rows[1:])
    return epoch_report.format_summary(rows, has_targets=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stages", nargs="+", choices=_STAGES, default=list(_STAGES))
    parser.add_argument("--out", type=Path, help="default: a directory under bench/results")
    parser.add_argument("--minutes", type=float, default=7.8, help="for all stages together")
    parser.add_argument("--data", type=Path, help="MNIST's directory; without it, digits is used")
    parser.add_argument("--rehearse", action="store_true", help="a dry run, which needs no GPU")
    arguments = parser.parse_args()
    directory_name = "rehearsal"
    if not arguments.rehearse:
        import torch

        if not torch.cuda.is_available():
            parser.error("PyTorch finds no GPU; --rehearse runs every stage in the interpreter")
        directory_name = torch.cuda.get_device_name().replace(" ", "_")
    arguments.out = (arguments.out or ROOT / "bench" / "results" / directory_name).resolve()
    return arguments


def main() -> None:
    start, arguments = time.monotonic(), parse_arguments()
    output_directory, deadline = arguments.out, start + 60 * arguments.minutes
    output_directory.mkdir(parents=True, exist_ok=True)
    shares = {
        name: share / len(names)
        for share, names in map(_STAGES.__getitem__, arguments.stages)
        for name in names
    }
    log_path, summary_path = output_directory / "check.log", output_directory / "summary.txt"
    log_path.write_text("")
    summary_path.write_text("")
    statuses = []
    for name in list(shares):
        timeout = (deadline - time.monotonic()) * shares[name] / sum(shares.values())
        del shares[name]
        (output_directory / f"{name}.json").unlink(missing_ok=True)
        log_offset = log_path.stat().st_size
        statuses.append(run_command(build_command(name, arguments, timeout), log_path, timeout))
        log_text = log_path.read_bytes()[log_offset:].decode(errors="replace")
        summary = f"== {name}: {statuses[-1]} at {time.monotonic() - start:.0f} s\n"
        summary += summarize_command(name, output_directory, log_text)
        print(summary, flush=True)
        with summary_path.open("a", encoding="utf-8") as summary_file:
            print(summary, file=summary_file)
    print(f"Results are in {output_directory}. After a timeout, a second run has warm caches.")
    sys.exit(set(statuses) != {"passed"})


if __name__ == "__main__":
    main()
