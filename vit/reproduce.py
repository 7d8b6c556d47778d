"""Trains every variant, skipping finished runs, and writes tables and charts beside the paper's."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from . import cli, processes, report
from .data import load_data
from .settings import PRESETS
from .train import train_model
from .variants import VARIANTS

_SEED_COUNTS = {"paper": 3, "wide": 1}


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.create_parser(__doc__)
    parser.add_argument("--dataset", default="mnist")
    parser.add_argument("--presets", nargs="+", choices=_SEED_COUNTS, default=list(_SEED_COUNTS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument(
        "--seeds", type=cli.parse_positive_int, help=f"seed count; default: {_SEED_COUNTS}"
    )
    parser.add_argument("--epochs", type=cli.parse_positive_int, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the directory for the runs")
    parser.add_argument("--report", type=Path, help="the report directory; default: --out")
    arguments = parser.parse_args(argv)
    report_directory = arguments.report or arguments.out
    if find_spec("matplotlib") is None:
        parser.error("the charts need matplotlib, which the `plot` extra installs")
    with cli.exit_on_input_error(), processes.init_process_group(arguments.device) as device:
        for preset in arguments.presets:
            settings = replace(PRESETS[preset], dataset=arguments.dataset, epochs=arguments.epochs)
            data = load_data(settings, arguments.data, device)
            results: report.Results = {variant: [] for variant in arguments.variants}
            for variant, runs in results.items():
                for seed in range(arguments.seeds or _SEED_COUNTS[preset]):
                    run_directory = arguments.out / data.name / preset / f"{variant}-seed{seed}"
                    run_settings = replace(settings, variant=variant, seed=seed)
                    runs.append(train_model(run_settings, data, device, run_directory))
            if processes.get_rank() == 0:
                print(report.write_report(results, data.name, preset, report_directory))


if __name__ == "__main__":
    main()
