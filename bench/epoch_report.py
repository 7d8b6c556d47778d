"""The table and the summary of epoch_time.py's rows."""

from collections import defaultdict

MODEL_FIELDS = ("preset", "variant", "form", "precision", "dataset")
HEADER = f"{'model':46}{'implementation':22}{'backend':9}{'epoch s':>9}{'warm-up s':>11}{'loss':>8}"
# The speedup over the compiled reference on a GPU, by preset and form.
_TARGETS = {("paper", "dimwise"): 1.05, ("tiny", "edgewise"): 1.3}
_COMPARISONS = (
    ("kan_kernels", "reference", "both eager"),
    ("kan_kernels", "reference_compiled", "only the reference compiled"),
    ("kan_kernels_compiled", "reference_compiled", "both compiled"),
)


def _get_model_name(row: dict) -> str:
    return " ".join(row[field] for field in MODEL_FIELDS)


def format_row(row: dict) -> str:
    label = f"{_get_model_name(row):46}{row['implementation']:22}"
    if "error" in row:
        return f"{label}failed: {row['error']}"
    note = f"  extrapolated from {row['steps']} steps" * row["extrapolated"]
    times = f"{row['seconds_per_epoch']:9.3f}{row['warm_up_seconds']:11.2f}"
    return f"{label}{row['backend']:9}{times}{row['loss']:8.3f}{note}"


def format_summary(rows: list[dict], *, has_targets: bool) -> str:
    """For each model, the reference's time divided by ours."""
    models: dict[str, dict[str, dict]] = defaultdict(dict)
    for row in rows:
        if "error" not in row:
            models[_get_model_name(row)][row["implementation"]] = row
    lines = []
    for model, results in models.items():
        parts = []
        for ours, baseline, label in _COMPARISONS:
            if ours in results and baseline in results:
                row = results[ours]
                speedup = results[baseline]["seconds_per_epoch"] / row["seconds_per_epoch"]
                parts.append(f"{speedup:.2f}× with {label}")
                target = _TARGETS.get((row["preset"], row["form"]))
                if has_targets and target and label == "both compiled" and row["backend"] != "none":
                    parts[-1] += f" (target {target}×: {'met' if speedup >= target else 'MISSED'})"
        lines.append(f"{model}: speedup {', '.join(parts) or 'not measured'}")
    return "\n".join(lines + [format_row(row)[:240] for row in rows if "error" in row])
