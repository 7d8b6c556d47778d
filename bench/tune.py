"""Times the paths and kernel configurations on this GPU, and writes the planner's table for it.

All processes compile. One at a time holds the GPU, to check and time the candidates of a case.
 The table is saved after each case.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from torch import Tensor

import cases
import measure
import options
import tune_candidates
from cases import Case
from kan_kernels.backends import tables
from kan_kernels.backends.plan import PATH_KERNELS, Constraints, KernelConfig, Plan
from kan_kernels.backends.planner import adapt_config, select_plan
from kan_kernels.ops.execution import run_backward, run_forward
from kan_kernels.ops.signature import get_plan
from kan_kernels.utils.operands import Operands, flatten_record

_FAMILIES = ("bspline", "sine", "rbf", "fourier")
_REGISTER_LIMITS = (255, 168, 128)
_SHARED_MEMORY_FRACTION = 0.88  # other bases and float32 inputs under autocast need a little more
_TOLERANCE = {"float32": 2e-5, "tf32": 2e-3, "bfloat16": 2e-2, "float16": 2e-3}


class Trial(NamedTuple):
    path: str
    kernel_names: tuple[str, ...]
    configs: tuple[KernelConfig, ...]

    @property
    def is_forward(self) -> bool:
        return self.kernel_names[0].endswith("forward")


class Workload:
    """The tensors of a case on one device, and its trials as functions."""

    def __init__(self, case: Case, device: torch.device | str) -> None:
        self.case, layer = case, case.make_layer(device)
        x, self.grad_y = case.make_inputs(device)
        self.basis, own = (
            layer.basis.description,
            (layer.weight, layer.amplitude, layer.base_weight),
        )
        self.operands = Operands(x, *own, layer.bias, layer.mask, layer.basis.tensors())

    def get_plan(self, backend: str) -> Plan:
        arguments = (self.case.form, self.basis, "silu", self.operands, None)
        return get_plan(*arguments, self.case.dtype == "tf32", Constraints(backend))

    @torch.no_grad()
    def run(self, plan: Plan, kernel_names: tuple[str, ...]) -> list[Tensor | None]:
        if kernel_names[0].endswith("forward"):
            return [run_forward(plan, self.basis, self.operands)]
        tensors = flatten_record(self.operands)
        flags = [tensor is not None and tensor.requires_grad for tensor in tensors]
        if plan.backward_path == "fused" and len(kernel_names) == 1:  # only that kernel's results
            weights = (self.operands.weight, self.operands.base_weight, self.operands.bias)
            is_weight = [any(tensor is weight for weight in weights) for tensor in tensors]
            for_weights = kernel_names[0] == "fused_weight_gradient"
            flags = [f and w == for_weights for f, w in zip(flags, is_weight, strict=True)]
        return run_backward(plan, self.basis, tensors, self.grad_y, flags)

    def bind(self, problem: Any, trial: Trial) -> Callable[[], list[Tensor | None]]:
        configs = tuple(zip(trial.kernel_names, trial.configs, strict=True))
        plan = select_plan(problem, Constraints("triton", trial.path, configs=configs))
        return partial(self.run, plan, trial.kernel_names)


def list_trials(case: Case, problem: Any, limit: int | None) -> Iterator[Trial]:
    for path, names in PATH_KERNELS.items():
        for name in names[1:] if path == "hybrid" else names:
            candidates = tune_candidates.get_candidates(case, path, name)[:limit]
            for config in dict.fromkeys(adapt_config(problem, name, c) for c in candidates):
                yield Trial(path, (name,), (config,))


def compile_trial(function: Callable[[], object], kernel_name: str, max_spill: int) -> int | None:
    """The registers of the trial's kernel, or None if it spills or does not fit the GPU."""
    from triton.runtime.errors import OutOfResources

    from kan_kernels.kernels.launch import launch_observers

    calls: list[tuple] = []
    launch_observers.append(lambda *call: calls.append(call))
    function()
    launch_observers.pop()
    properties: Any = torch.cuda.get_device_properties()
    max_shared = properties.shared_memory_per_block_optin
    registers = None
    for launch, arguments in calls:
        try:
            compiled = launch.kernel.warmup(*arguments, grid=launch.grid, **launch.keywords)
            compiled[launch.grid]  # loads the kernel, and builds its launcher
        except (OutOfResources, RuntimeError) as error:
            if not isinstance(error, OutOfResources):
                print(f"{launch.name} {launch.config} does not compile: {error}"[:300], flush=True)
            return None
        if launch.name == f"{kernel_name}_kernel":
            is_too_large = compiled.metadata.shared > _SHARED_MEMORY_FRACTION * max_shared
            if compiled.n_spills > max_spill or is_too_large:
                return None
            registers = compiled.n_regs
    return registers


def compile_trials(
    case: Case, problem: Any, trials: Sequence[Trial], max_spill: int
) -> Iterator[Trial]:
    """Each trial with the lowest register limit at which it does not spill."""
    workload, problem = Workload(case, "meta"), problem._replace(device=torch.device("meta"))
    for trial in trials:
        best, registers = None, 256
        for limit in _REGISTER_LIMITS:
            if registers > limit:
                limited = trial._replace(configs=(trial.configs[0]._replace(max_registers=limit),))
                used = compile_trial(
                    workload.bind(problem, limited),
                    trial.kernel_names[0],
                    max_spill * (limit == 255),
                )
                if used is None:
                    break
                best, registers = limited, used
        if best is not None:
            yield best


def time_trials(
    workload: Workload, trials: Sequence[Trial]
) -> tuple[dict[Trial, float], list[str]]:
    """The microseconds of each trial that agrees with the PyTorch backend, and the others."""
    problem, reference_plan = workload.get_plan("triton").problem, workload.get_plan("torch")
    if problem.precision == "tf32x3":
        problem = problem._replace(precision="float32")
    expected = {name: workload.run(reference_plan, (name,)) for name in ("forward", "backward")}
    functions, errors = {}, []
    for trial in trials:
        function = workload.bind(problem, trial)
        pairs = zip(
            function(), expected["forward" if trial.is_forward else "backward"], strict=True
        )
        differences = [
            torch.dist(actual, reference).float() / reference.norm().float()
            for actual, reference in pairs
            if actual is not None and reference is not None
        ]
        if (error := float(torch.stack(differences).max())) <= _TOLERANCE[workload.case.dtype]:
            functions[trial] = function
        else:
            errors.append(f"{workload.case}: {trial} is off by {error:.1e}")
    seconds = measure.time_functions(functions, problem.device, 5e-4 * workload.grad_y.is_cuda)
    return {trial: round(1e6 * value, 1) for trial, value in seconds.items()}, errors


def select_fastest(times: dict[Trial, float]) -> dict[str, dict[str, list]]:
    """For each pass and path, fastest first: its time, and the configuration of each kernel."""
    fastest: dict[tuple[str, str], Trial] = {}
    for trial in sorted(times, key=times.__getitem__):
        fastest.setdefault((trial.path, trial.kernel_names[0]), trial)
    result = {}
    for name, kernels in (("forward", slice(0, 1)), ("backward", slice(1, None))):
        choices: dict[str, list] = {}
        for path, names in PATH_KERNELS.items():
            trials = [
                fastest[path, kernel] for kernel in names[kernels] if (path, kernel) in fastest
            ]
            if len(trials) == len(names[kernels]):
                total = round(sum(times[trial] for trial in trials), 1)
                choices[path] = [total, *(trial.configs[0] for trial in trials)]
        result[name] = dict(sorted(choices.items(), key=lambda item: item[1][0]))
    return result


def tune_case(case: Case, arguments: argparse.Namespace, lock_path: str, deadline: float) -> Any:
    if time.time() > deadline:
        return None
    torch.set_num_threads(1)
    device = arguments.device
    with case.use_precision():
        problem = _describe_problem(case, device)
        trials = list(list_trials(case, problem, arguments.candidates))
        if device.type == "cuda":
            trials = list(compile_trials(case, problem, trials, arguments.max_spill))
        with FileLock(lock_path):
            start = time.time()
            times, errors = time_trials(Workload(case, device), trials)
            torch.cuda.empty_cache()
    entry = {"form": case.form, "precision": case.dtype, "family": problem.kernel_basis.family}
    entry |= {"shape": list(case.shape), **select_fastest(times)}
    log = [[t.path, t.kernel_names[0], t.configs[0], value] for t, value in times.items()]
    return entry, {"case": str(case), "seconds": time.time() - start, "trials": log}, errors


def fill_cache(case: Case, trial: Trial, arguments: argparse.Namespace, deadline: float) -> None:
    """Compiles one candidate into Triton's disk cache, which balances the processes' load."""
    if time.time() < deadline:
        list(
            compile_trials(
                case, _describe_problem(case, arguments.device), [trial], arguments.max_spill
            )
        )


@cache
def _describe_problem(case: Case, device: torch.device) -> Any:
    """Without allocating on the GPU, which another process may be timing."""
    from kan_kernels.ops.signature import describe_kernel_support

    workload = Workload(case, "meta")
    support = describe_kernel_support(
        workload.basis, device, case.torch_dtype, Constraints("triton")
    )
    return workload.get_plan("torch").problem._replace(unsupported_reason=None, **support)


def list_cases(arguments: argparse.Namespace) -> Iterator[Case]:
    shapes = arguments.shapes or (*tune_candidates.SHAPES, *tune_candidates.SHARED_SHAPES)
    choices = (shapes, arguments.forms, arguments.dtypes, arguments.bases)
    for shape, form, dtype, basis in itertools.product(*choices):
        is_shared = dtype == "tf32" or shape in tune_candidates.SHARED_SHAPES
        if not is_shared or basis == arguments.bases[0]:
            yield Case(form, basis, dtype, shape)


def main() -> None:
    parser = options.make_parser(__doc__)
    cases.add_arguments(parser)
    parser.add_argument("--candidates", type=options.parse_positive_int, help="for each kernel")
    parser.add_argument(
        "--jobs", type=options.parse_positive_int, default=min(16, os.cpu_count() or 1)
    )
    parser.add_argument("--minutes", type=float, default=7, help="no case starts after this")
    parser.add_argument("--table", type=Path, help="by default the planner's, for this GPU")
    parser.add_argument("--json", type=Path, help="receives the time of every candidate")
    parser.add_argument("--max-spill", type=int, default=0)
    parser.set_defaults(bases=_FAMILIES, dtypes=(*cases.DTYPES, "tf32"))
    arguments = parser.parse_args()
    if options.configure_interpreter("triton", arguments.device):
        if not arguments.shapes:
            parser.error("without a GPU this is a dry run, which needs --shapes, such as 20x20x20")
        print(options.INTERPRETER_WARNING)
    elif arguments.table is None:
        capability = "".join(map(str, torch.cuda.get_device_capability(arguments.device)))
        arguments.table = tables.DIRECTORY / f"sm_{capability}.json"
    table, logs, failures = arguments.table, [], []
    entries = measure.load_rows(table) if table and table.exists() else []
    by_key = {_get_key(entry): entry for entry in entries}
    deadline = time.time() + 60 * arguments.minutes
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool,
    ):
        tune = partial(
            tune_case, arguments=arguments, lock_path=f"{directory}/gpu.lock", deadline=deadline
        )
        futures, compiled = {}, set()  # type: dict, set
        for _, group in itertools.groupby(list_cases(arguments), lambda case: case.shape):
            shape_cases = list(group)
            for case in shape_cases if arguments.device.type == "cuda" else ():
                for trial in list_trials(
                    case, _describe_problem(case, arguments.device), arguments.candidates
                ):
                    key = (*case[:3], trial, *(size % 16 == 0 for size in case.shape[1:]))
                    if key not in compiled:
                        compiled.add(key)
                        pool.submit(fill_cache, case, trial, arguments, deadline)
            futures |= {pool.submit(tune, case): case for case in shape_cases}
        for future in as_completed(futures):
            if error := future.exception():  # the other cases can still run
                failures.append(f"{futures[future]}: {error!r}"[:600])
            elif result := future.result():
                entry, log, errors = result
                by_key[_get_key(entry)], failures = entry, failures + errors
                logs.append(log)
                passes = [*entry["forward"].items()][:1] + [*entry["backward"].items()][:1]
                print(
                    futures[future],
                    *(f"{path} {best[0]} µs" for path, best in passes),
                    sep="; ",
                    flush=True,
                )
                if table:
                    measure.save_rows(table, [by_key[key] for key in sorted(by_key)])
                if arguments.json:
                    measure.save_rows(arguments.json, logs)
    print(
        *failures[:30],
        f"tuned {len(logs)} of {len(futures)} cases, {len(failures)} failures",
        sep="\n",
    )
    sys.exit(bool(failures))


def _get_key(entry: dict) -> tuple:
    return entry["form"], entry["precision"], entry["family"], *entry["shape"]


if __name__ == "__main__":
    main()
