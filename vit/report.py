"""The table and the charts of a set of runs."""

import json
from pathlib import Path

import numpy as np

Results = dict[str, list[list[dict]]]  # for each variant and seed, each epoch's metrics

# Accuracy, F1 and ROC AUC on MNIST, from the ViKANformer paper (arXiv:2503.01124).
PAPER_SCORES = {
    "vanilla": ("98.0%", "0.9808", "0.9997"),
    "sine": ("97.8%", "0.9789", "0.9996"),
    "fourier": ("96.6%", "0.9662", "0.9991"),
    "fast": ("97.8%", "0.9789", "0.9997"),
    "efficient": ("97.4%", "0.9744", "0.9996"),
    "mlp": ("about 97%", "", ""),
    "cnn": ("over 99%", "", ""),
}
_COLUMNS = {"test_accuracy": ".2%", "f1": ".4f", "roc_auc": ".5f"}
_CHARTS = {
    "train_accuracy": "training accuracy",
    "test_accuracy": "test accuracy",
    "f1": "F1",
    "roc_auc": "ROC AUC",
}


def write_report(results: Results, dataset: str, preset: str, output_directory: Path) -> str:
    """Writes <dataset>_<preset> as .md, .png and .json, and returns the table."""
    output_directory.mkdir(parents=True, exist_ok=True)
    stem, runs = f"{dataset}_{preset}", next(iter(results.values()))
    seeds = f"mean of {len(runs)} seeds" if len(runs) > 1 else "one seed"
    title = f"{dataset}, preset {preset}, {seeds}"
    deviation = " ± is the standard deviation over seeds." * (len(runs) > 1)
    text = f"# {title}\n\nOn the test set after epoch {len(runs[0])}, the last.{deviation}\n\n"
    text += _format_table(results, PAPER_SCORES if dataset == "mnist" else {})
    (output_directory / f"{stem}.md").write_text(
        f"{text}\n\n![Scores by epoch]({stem}.png)\n", "utf-8"
    )
    lines = [
        json.dumps({"variant": variant, "seed": seed, **entry})
        for variant, variant_runs in results.items()
        for seed, run in enumerate(variant_runs)
        for entry in run
    ]
    (output_directory / f"{stem}.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
    _plot_scores(results, title, output_directory / f"{stem}.png")
    return text


def _collect_scores(runs: list[list[dict]], key: str) -> np.ndarray:
    """(seeds, epochs), with NaN where a score is undefined."""
    return np.array([[entry[key] for entry in run] for run in runs], dtype=float)


def _format_table(results: Results, paper_scores: dict[str, tuple[str, str, str]]) -> str:
    header = ["variant", "parameters", "accuracy", "F1", "ROC AUC"]
    header += ["paper's accuracy", "paper's F1", "paper's ROC AUC"] if paper_scores else []
    rows = [header, ["---"] * len(header)]
    for variant, runs in results.items():
        rows.append([f"`{variant}`", f"{runs[0][-1]['parameters']:,}"])
        for key, format_spec in _COLUMNS.items():
            final_scores = _collect_scores(runs, key)[:, -1]
            deviation = (
                f" ± {final_scores.std(ddof=1):{format_spec}}" if len(final_scores) > 1 else ""
            )
            rows[-1].append(f"{final_scores.mean():{format_spec}}{deviation}")
        rows[-1] += paper_scores.get(variant, ("", "", "")) if paper_scores else ()
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _plot_scores(results: Results, title: str, path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7), layout="constrained")
    figure.suptitle(title)
    for axes, (key, label) in zip(figure.subplots(2, 2).flat, _CHARTS.items(), strict=True):
        for index, (variant, runs) in enumerate(results.items()):
            mean = _collect_scores(runs, key).mean(0)
            color = colormaps["tab10"](index) if index < 10 else "black"
            line_style = "-" if index < 5 else "--"
            axes.plot(
                range(1, len(mean) + 1), mean, line_style, marker=".", color=color, label=variant
            )
        axes.set(xlabel="epoch", title=label)
        axes.locator_params(axis="x", integer=True)
        axes.grid(color="0.92")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)
