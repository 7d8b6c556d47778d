"""Summarises a result file of layer_time.py against the targets."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

from layer_chart import draw_chart

HEADER = f"{'case':66}{'':22}{'forward ms':>11}{'+ backward':>11}{'peak MB':>9}{'÷ ours':>8}"
_OURS = "kan_kernels"
_FORMS = ("edgewise", "dimwise")
_ALTERNATIVES = ("eager", "compiled", "inkan")
_WIDE_FEATURES = [768, 3072]
_GPU_MEAN_TARGETS = {
    ("edgewise", "bfloat16"): 3,
    ("edgewise", "float32"): 4,
    ("dimwise", "bfloat16"): 3,
    ("dimwise", "float32"): 3,
}
# inkan evaluates its basis in the layer's dtype, which sets the tolerances of half precision.
_TOLERANCES = {"float32": 2e-4, "tf32": 5e-3, "bfloat16": 1e-1, "float16": 2e-2}

Ratios = dict[str, float]  # by case


def get_failure(row: dict) -> str | None:
    """Returns why the case failed: an exception, or a baseline whose results differ from ours."""
    mismatches = [
        f"{name} differs from {_OURS} by {difference:.1e}"
        for name, difference in row.get("difference", {}).items()
        if not difference <= _TOLERANCES[row["dtype"]]
    ]
    return row.get("error") or "; ".join(mismatches) or None


def format_case(row: dict) -> str:
    label = f"{row['group']}: {row['case']}"
    lines = [
        f"{label if name == _OURS else '':66}{name:22}{row['forward_ms'][name]:11.3f}"
        f"{step_ms:11.3f}{row['peak_bytes'][name] / 1e6:9.1f}{step_ms / row['step_ms'][_OURS]:8.2f}"
        for name, step_ms in row.get("step_ms", {}).items()
    ]
    if failure := get_failure(row):
        lines.append(f"{label} failed: {failure}")
    return "\n".join(lines)


def format_summary(environment: dict, rows: list[dict]) -> str:
    """Ratios are of forward plus backward. A failed case is listed, and counts in no ratio."""
    valid_rows = [row for row in rows if not get_failure(row)]
    on_gpu = environment["device_type"] == "cuda"
    summarize_speedups = _summarize_gpu_speedups if on_gpu else _summarize_cpu_speedups
    lines = [
        *summarize_speedups(valid_rows),
        *_summarize_costs(valid_rows, on_gpu),
        *_summarize_growth(_filter_rows(valid_rows, group="growth")),
        *(f"failed: {row['case']}: {get_failure(row)}"[:240] for row in rows if get_failure(row)),
    ]
    return "\n".join(filter(None, lines))


def _filter_rows(rows: list[dict], **fields: object) -> list[dict]:
    return [row for row in rows if fields.items() <= row.items()]


def _compute_speedups(rows: list[dict], baselines: Sequence[str], ours: str = _OURS) -> Ratios:
    """The time of the fastest of `baselines`, divided by that of `ours`."""
    return {
        row["case"]: min(times) / row["step_ms"][ours]
        for row in rows
        if ours in row["step_ms"]
        and (times := [row["step_ms"][name] for name in baselines if name in row["step_ms"]])
    }


def _compute_costs(rows: list[dict], baseline: str) -> Ratios:
    return {case: 1 / speedup for case, speedup in _compute_speedups(rows, [baseline]).items()}


def _compare_cases(rows: list[dict], field: str, value: object, base_value: object) -> Ratios:
    """Our time where `field` is `value`, divided by that of the same case with `base_value`."""
    fields = [key for key in ("form", "basis", "dtype", "shape", "basis_size") if key != field]
    return {
        row["case"]: row["step_ms"][_OURS] / base["step_ms"][_OURS]
        for row in _filter_rows(rows, **{field: value})
        for base in _filter_rows(rows, **{field: base_value}, **{key: row[key] for key in fields})
    }


def _format_ratios(
    label: str,
    ratios: Ratios,
    mean_target: float | None = None,
    worst_target: float | None = None,
    *,
    is_cost: bool = False,
) -> str:
    """A speedup should be at least its target, and a cost at most its target."""
    if not ratios:
        return "" if mean_target is None and worst_target is None else f"{label}: not measured"

    def format_value(value: float, target: float | None) -> str:
        if target is None:
            return f"{value:.2f}×"
        is_met = value <= target if is_cost else value >= target
        return f"{value:.2f}× (target {target}×: {'met' if is_met else 'MISSED'})"

    worst_case = (max if is_cost else min)(ratios, key=ratios.__getitem__)
    return (
        f"{label}, {len(ratios)} cases: "
        f"geometric mean {format_value(geometric_mean(ratios.values()), mean_target)}, "
        f"worst {format_value(ratios[worst_case], worst_target)} at {worst_case}"
    )


def _summarize_gpu_speedups(rows: list[dict]) -> Iterator[str]:
    for group, prefix in (("shapes", ""), ("held_out", "held-out shapes, ")):
        group_rows = _filter_rows(rows, group=group)
        for form in _FORMS:
            for dtype in _TOLERANCES:
                selected = _filter_rows(group_rows, form=form, dtype=dtype)
                label = f"{prefix}{form} {dtype}, speedup over"
                target = _GPU_MEAN_TARGETS.get((form, dtype)) if group == "shapes" else None
                speedups = _compute_speedups(selected, _ALTERNATIVES)
                yield _format_ratios(f"{label} the best alternative", speedups, target)
                if group == "shapes":
                    yield _format_ratios(f"{label} eager", _compute_speedups(selected, ["eager"]))
        speedups = _compute_speedups(group_rows, _ALTERNATIVES)
        yield _format_ratios(f"{prefix}all precisions", speedups, worst_target=1)
        slower = sorted((speedup, case) for case, speedup in speedups.items() if speedup < 1)
        yield from (f"  slower: {speedup:.2f}× at {case}" for speedup, case in slower)


def _summarize_cpu_speedups(rows: list[dict]) -> Iterator[str]:
    for form in _FORMS:
        tuned, held_out = (_filter_rows(rows, group=g, form=form) for g in ("shapes", "held_out"))
        label = f"{form}, speedup over eager and inkan"
        yield _format_ratios(label, _compute_speedups(tuned, ["eager", "inkan"]))
        speedups = _compute_speedups(held_out, ["eager", "inkan"])
        yield _format_ratios(f"held-out shapes, {label}", speedups, 1.2, 0.9)
        speedups = _compute_speedups(tuned, ["compiled"])
        yield _format_ratios(f"{form}, uncompiled, speedup over compiled", speedups)
        speedups = _compute_speedups(tuned, ["compiled"], "kan_kernels_compiled")
        yield _format_ratios(f"{form}, speedup with both under torch.compile", speedups, 1)


def _summarize_costs(rows: list[dict], on_gpu: bool) -> Iterator[str]:
    shape_rows, grid_rows = (_filter_rows(rows, group=name) for name in ("shapes", "large_grid"))
    # Only half precision: the bare float32 matmuls do not run on tensor cores.
    edgewise_rows = _filter_rows(shape_rows, form="edgewise", dtype="bfloat16")
    wide_rows = [row for row in edgewise_rows if list(row["shape"][1:]) == _WIDE_FEATURES]
    nonuniform = _compare_cases(shape_rows, "basis", "bspline_nonuniform", "bspline")
    no_graph = _compute_costs(_filter_rows(rows, group="no_graph"), "linear")
    for label, costs, target, is_gpu_target in (
        ("768→3072, time over the bare matmuls", _compute_costs(wide_rows, "matmuls"), 1.15, True),
        ("non-uniform knots, time over uniform", nonuniform, 1.25, True),
        ("without a CUDA graph, time over nn.Linear", no_graph, 2, True),
        ("grid 900, time over grid 90", _compare_cases(grid_rows, "basis_size", 903, 93), 2, False),
    ):
        worst_target = target if on_gpu == is_gpu_target else None
        yield _format_ratios(label, costs, worst_target=worst_target, is_cost=True)
    for row in grid_rows:
        times = row["step_ms"]
        yield f"  {row['case']}: default {times[_OURS]} ms, lookup {times['lookup']} ms"
    speedups = _compute_speedups(_filter_rows(rows, group="laplacian"), ["efficient_kan"])
    label = "Laplacian training step, speedup over efficient-kan"
    yield _format_ratios(label, speedups, None if on_gpu else 2)


def _summarize_growth(rows: list[dict]) -> Iterator[str]:
    rows = sorted(rows, key=lambda row: (row["basis_size"], row["shape"][0]))
    for row in rows[1:]:
        base = rows[0]
        factors = (
            f"{name} {step_ms / base['step_ms'][name]:.1f}× time, "
            f"{row['peak_bytes'][name] / base['peak_bytes'][name]:.1f}× memory"
            for name, step_ms in row["step_ms"].items()
            if name in base["step_ms"]
        )
        yield f"growth from {base['case']} to {row['case']}: {'; '.join(factors)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--chart", type=Path, help="also draw a chart in this file")
    arguments = parser.parse_args()
    environment, *rows = json.loads(arguments.json.read_text(encoding="utf-8"))
    print(environment, format_summary(environment, rows), sep="\n")
    if arguments.chart:
        draw_chart(environment, rows, arguments.chart)


if __name__ == "__main__":
    main()
