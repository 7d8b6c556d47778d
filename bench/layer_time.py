"""Measures the time and peak memory of single layers beside their baselines in the same run."""

import argparse
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import cases
import layer_report
import measure
import options
import workers
from layer_chart import draw_chart
from layer_steps import TimingOptions, prepare_job
from layer_suite import BASELINES, GROUPS, select_jobs

_JOB_TIMEOUT = {"cuda": 100, "cpu": 1800}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = options.make_parser(__doc__)
    cases.add_arguments(parser)
    options.add_backend_argument(parser)
    options.add_job_arguments(parser)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, help="default: the device's groups")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES)
    parser.add_argument(
        "--seconds", type=float, help="per implementation; default: 0.02 on a GPU, otherwise 0.5"
    )
    parser.add_argument("--no-graph", action="store_true", help="time without a CUDA graph")
    parser.add_argument("--no-chart", action="store_true")
    parser.add_argument("--json", type=Path, help="default: under bench/results")
    parser.add_argument("--resume", action="store_true", help="skip the cases that --json has")
    parser.set_defaults(dtypes=None)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    device, on_gpu = arguments.device, arguments.device.type == "cuda"
    interpreted = options.configure_interpreter(arguments.backend, device)
    environment = measure.get_environment(device) | {"interpreted": interpreted}
    environment["device_type"] = device.type
    path = arguments.json or measure.RESULTS_DIRECTORY / f"layers_{device.type}.json"
    # The first row of the file is the environment, and each further row is a case.
    saved_environment, *rows = (
        measure.load_rows(path) if arguments.resume and path.exists() else [environment]
    )
    if saved_environment != environment:
        raise SystemExit(f"error: expected {path} to be from {environment}: {saved_environment}")
    rows = [row for row in rows if "error" not in row]
    measured = {(row["group"], row["case"]) for row in rows}
    jobs = [job for job in select_jobs(arguments) if (job.group, str(job.case)) not in measured]
    if find_spec("inkan") is None:
        print("inkan is omitted: it is not installed (the `bench` extra has it).")
        jobs = [j._replace(baselines=tuple(b for b in j.baselines if b != "inkan")) for j in jobs]

    budget = (0.02 if on_gpu else 0.5) if arguments.seconds is None else arguments.seconds
    timing = TimingOptions(
        device, arguments.backend, 0 if interpreted else budget, not arguments.no_graph
    )
    print(environment, options.INTERPRETER_WARNING * interpreted, layer_report.HEADER, sep="\n")
    for outcome in workers.run_jobs(
        [partial(prepare_job, job, timing) for job in jobs],
        options.get_worker_count(arguments),
        60 * arguments.minutes,
        _JOB_TIMEOUT["cuda" if on_gpu else "cpu"],
    ):
        job = jobs[outcome.job_index]
        row = {"group": job.group, "case": str(job.case), **job.case._asdict()}
        rows.append(row | (outcome.result or {"error": outcome.error}))
        measure.save_rows(path, [environment, *rows])
        print(layer_report.format_case(rows[-1]), flush=True)

    print(layer_report.format_summary(environment, rows), flush=True)
    if not arguments.no_chart and find_spec("matplotlib") is None:
        print("No chart: matplotlib is not installed (the `bench` extra has it).")
    elif not arguments.no_chart:
        draw_chart(environment, rows, path.with_suffix(".png"))
    failed_count = sum(bool(layer_report.get_failure(row)) for row in rows)
    workers.exit_with_status(len(measured) + len(jobs), len(rows), failed_count)


if __name__ == "__main__":
    main()
