"""Compiles the kernels that the planner chooses, with no GPU, and checks their machine code."""

import os

os.environ["TRITON_INTERPRET"] = "0"  # read when Triton is imported

import argparse
import itertools
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
import triton

import cases
import machine_code
import measure
from cases import Case
from kan_kernels.backends import tables
from kan_kernels.backends.plan import TRITON_PATHS, Constraints
from kan_kernels.kernels.launch import Launch
from machine_code import ARCHITECTURES, Call, MachineCode

# Instructions for each basis value in the loop of fused_forward_kernel, in bfloat16 on sm_90.
BUDGETS = {"rbf": 10, "sine": 10, "fourier": 10, "bspline": 18, "bspline_nonuniform": 18}
_VALUES_PER_CONVERSION = {"bfloat16": 2, "float16": 2, "float32": 1}
QUICK_SHAPES = ((25_216, 768, 192), cases.PAPER_SHAPE)
SETTINGS = ("plain", "autocast", "tf32", "pruned", "frozen")


class Job(NamedTuple):
    case: Case
    capability: int
    setting: str = "plain"
    path: str | None = None
    indices: tuple[int, ...] | None = None  # of the launches to report; by default all

    def record_launches(self) -> list[Call]:
        autocast_dtype = self.case.torch_dtype if self.setting == "autocast" else None
        case = self.case._replace(dtype="float32") if autocast_dtype else self.case
        layer, (x, _) = case.make_layer("meta"), case.make_inputs("meta")
        if self.setting == "frozen":
            for frozen in (x, layer.coefficients, layer.basis):
                frozen.requires_grad_(False)  # type: ignore[attr-defined]
        operands, allow_tf32 = (
            machine_code.get_operands(layer, x),
            "tf32" in (self.setting, case.dtype),
        )
        plan = machine_code.plan_for_architecture(
            layer,
            operands,
            self.capability,
            Constraints(path=self.path),
            autocast_dtype,
            allow_tf32,
        )
        return machine_code.record_launches(plan, layer.basis.description, operands)


def report(job: Job) -> list[dict]:
    rows = []
    for index, call in enumerate(job.record_launches()):
        if job.indices is not None and index not in job.indices:
            continue
        launch, compiled = call[0], machine_code.compile_launch(call, job.capability)
        code = machine_code.disassemble(compiled)
        rows.append(
            {
                "kernel": launch.name,
                "form": job.case.form,
                "basis": job.case.basis,
                "dtype": job.case.dtype,
                "setting": job.setting,
                "arch": f"sm_{job.capability}",
                "shape": list(job.case.shape),
                "config": launch.config and list(launch.config),
                "registers": code.registers,
                "stack_bytes": code.stack_bytes,
                "shared_bytes": compiled.metadata.shared,
                "tensor_memory_columns": getattr(compiled.metadata, "tmem_size", None) or 0,
                "tensor_cores": code.has_opcode("MMA"),
                "hazards": len(code.find_hazards()),
                "instructions_per_value": _count_instructions_per_value(launch, code),
                "triton": triton.__version__,
            }
        )
    return rows


def _count_instructions_per_value(launch: Launch, code: MachineCode) -> float | None:
    """The longest innermost loop of the fused forward kernel, over a thread's values in it."""
    precision = launch.keywords.get("PRECISION")
    if launch.name != "fused_forward_kernel" or precision not in _VALUES_PER_CONVERSION:
        return None
    loop = max(code.find_loops(), key=len, default=[text for _, text in code.instructions])
    conversion_count = sum("F2FP" in text for text in loop)  # the compilers unroll as they choose
    return round(len(loop) / (conversion_count * _VALUES_PER_CONVERSION[precision]), 1)


def find_violations(row: dict) -> Iterator[str]:
    if row["hazards"]:
        yield f"overwrites the operands of a matmul in flight in {row['hazards']} instructions"
    if row["shared_bytes"] > 1024 * ARCHITECTURES[int(row["arch"].removeprefix("sm_"))][1]:
        yield f"needs {row['shared_bytes']} bytes of shared memory"
    if row["tensor_memory_columns"] > machine_code.TENSOR_MEMORY_COLUMNS:
        yield f"needs {row['tensor_memory_columns']} columns of tensor memory"
    if row["stack_bytes"]:
        yield f"spills {row['stack_bytes']} bytes"
    if row["kernel"].startswith(("fused", "direct")) and not row["tensor_cores"]:
        yield "does not use the tensor cores"
    has_budget = (row["dtype"], row["arch"], row["setting"]) == ("bfloat16", "sm_90", "plain")
    budget, count = BUDGETS.get(row["basis"]), row["instructions_per_value"]
    if has_budget and budget and count and count > budget:
        yield f"takes {count} instructions for each value, over {budget}"


def _describe(row: dict) -> str:
    shape = "{}×{}→{}".format(*row["shape"])
    return (
        f"{row['kernel']:29} {row['form']:8} {row['basis']:18} {row['dtype']:8} "
        f"{row['setting']:8} {row['arch']:6} {shape:15}"
    )


def list_jobs(selected: Iterable[Case], arguments: argparse.Namespace) -> Iterator[Job]:
    choices = (selected, arguments.archs, arguments.settings, arguments.paths)
    for case, arch, setting, path in itertools.product(*choices):
        is_half = case.torch_dtype != torch.float32
        has_path = case.form == "edgewise" or path not in ("fused", "hybrid")
        if has_path and setting != ("tf32" if is_half else "autocast"):
            yield Job(case, int(arch.removeprefix("sm_")), setting, path)


def remove_duplicates(jobs: Iterable[Job]) -> Iterator[Job]:
    """Keeps the first launch of each kernel, configuration, basis, precision and alignment."""
    seen = set()
    for job in jobs:
        indices = []
        for index, (launch, _) in enumerate(job.record_launches()):
            constexprs = tuple(value for name, value in launch.keywords.items() if name.isupper())
            alignment = tuple(size % 16 == 0 for size in job.case.shape[1:])
            key = (launch.name, launch.config, constexprs, alignment, job.capability, job.setting)
            if launch.config is not None and key not in seen:
                seen.add(key)
                indices.append(index)
        if indices:
            yield job._replace(indices=tuple(indices))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_arguments(parser)
    archs = [f"sm_{capability}" for capability in ARCHITECTURES]
    parser.add_argument("--archs", nargs="+", choices=archs, default=["sm_80", "sm_90"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["plain"])
    parser.add_argument(
        "--paths", nargs="+", choices=TRITON_PATHS, default=[None], help="force these"
    )
    parser.add_argument("--quick", action="store_true", help="two shapes")
    parser.add_argument(
        "--every-tile", action="store_true", help="each shape of the planner's tables"
    )
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    shapes: Iterable[cases.Shape] = QUICK_SHAPES if arguments.quick else cases.GPU_SHAPES
    if arguments.every_tile:
        entries = [
            entry for name in (*arguments.archs, "default") for entry in tables.load_table(name)
        ]
        shapes = sorted({entry.shape for entry in entries})
    jobs = list_jobs(cases.select_cases(arguments, list(shapes)), arguments)
    jobs, rows = remove_duplicates(jobs) if arguments.every_tile else jobs, []
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        for row in itertools.chain.from_iterable(
            (pool.map if arguments.jobs > 1 else map)(report, jobs)
        ):
            rows.append(row)
            print(
                f"{_describe(row)} registers {row['registers']:3} stack {row['stack_bytes']:3} "
                f"shared {row['shared_bytes'] // 1024:3} KiB hazards {row['hazards']} "
                f"instructions/value {row['instructions_per_value'] or '-'}",
                flush=True,
            )
    if arguments.json:
        measure.save_rows(arguments.json, rows)
    violations = [f"{_describe(row)}: {text}" for row in rows for text in find_violations(row)]
    hazard_count = sum(row["hazards"] for row in rows)
    print(*violations, sep="\n")
    print(f"{len(rows)} kernels, {hazard_count} hazards, {len(violations)} violations")
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
