"""Times implementations of one shape-preserving module, for conv_time.py and rational_time.py."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import measure
import options
import workers

# (case, implementation, device) -> the module and its input
Builder = Callable[[Any, str, torch.device], tuple[nn.Module, Tensor]]
_NETWORK_DEPTH = 10
_COMPILED_SUFFIX = "_compiled"


def run_step(module: nn.Module, x: Tensor, grad_y: Tensor, depth: int = 1) -> None:
    y = x
    for _ in range(depth):
        y = module(y)
    torch.autograd.grad(y, [x, *module.parameters()], grad_y)


def prepare_job(
    build: Builder, case: Any, names: Sequence[str], device: torch.device, budget: float
) -> Callable[[], list[dict]]:
    steps = {}
    for name in names:
        torch.manual_seed(0)
        module, x = build(case, name.removesuffix(_COMPILED_SUFFIX), device)
        if name.endswith(_COMPILED_SUFFIX):
            module.compile(fullgraph=True, dynamic=False)
        grad_y = torch.randn_like(module(x.requires_grad_()).detach())
        # A module that changes the shape cannot be repeated.
        steps[name] = partial(run_step, module, x, grad_y), grad_y.shape == x.shape
        steps[name][0]()
    measure.read_clock(device)

    def measure_steps() -> list[dict]:
        functions = {name: step for name, (step, _) in steps.items()}
        graph_seconds = measure.time_functions(functions, device, budget)
        call_seconds = measure.time_functions(functions, device, 3 * budget, use_graph=False)
        return [
            {
                **case._asdict(),
                "implementation": name,
                "graph_us": round(1e6 * graph_seconds[name], 1),
                "call_us": round(1e6 * call_seconds[name], 1),
                "network_mb": _measure_network(step, device) if is_repeatable else None,
            }
            for name, (step, is_repeatable) in steps.items()
        ]

    return measure_steps


def _measure_network(step: Callable[[int], None], device: torch.device) -> float:
    return round(measure.measure_peak_bytes(lambda: step(_NETWORK_DEPTH), device) / 1e6, 1)


def run_suite(
    description: str | None,
    build: Builder,
    cases: Sequence[Any],
    names: Sequence[str],
    argv: list[str] | None,
) -> None:
    """Each row has the time of forward plus backward, in a CUDA graph and in ordinary calls."""
    parser = options.make_parser(description)
    options.add_job_arguments(parser)
    parser.add_argument("--cases", nargs="+", type=int, choices=range(len(cases)), help="indices")
    choices = [*names, *(name + _COMPILED_SUFFIX for name in names if name != "bare")]
    parser.add_argument("--implementations", nargs="+", choices=choices, default=choices)
    parser.add_argument("--seconds", type=float, default=0.01, help="for each timing")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args(argv)
    compiled = [name for name in arguments.implementations if name.endswith(_COMPILED_SUFFIX)]
    eager = [name for name in arguments.implementations if name not in compiled]
    # Each compilation has a process of its own.
    jobs = [
        partial(prepare_job, build, cases[index], group, arguments.device, arguments.seconds)
        for index in arguments.cases or range(len(cases))
        for group in filter(None, [eager, *([name] for name in compiled)])
    ]
    rows, outcomes = [measure.get_environment(arguments.device)], []
    print(rows[0])
    worker_count = options.get_worker_count(arguments)
    for outcome in workers.run_jobs(jobs, worker_count, 60 * arguments.minutes):
        outcomes.append(outcome)
        for row in outcome.result or [{"error": outcome.error}]:
            rows.append(row)
            print(*(f"{key}={value}" for key, value in row.items()), flush=True)
        if arguments.json:
            measure.save_rows(arguments.json, rows)
    failed_count = sum(outcome.error is not None for outcome in outcomes)
    workers.exit_with_status(len(jobs), len(outcomes), failed_count)
