"""The chart of layer_time.py's results."""

from pathlib import Path

_MARKERS = {"eager": "o", "compiled": "s", "inkan": "D", "matmuls": "|"}
_PANELS = {"step_ms": "time", "peak_bytes": "peak memory"}


def draw_chart(environment: dict, rows: list[dict], path: Path) -> None:
    """Plots each baseline's time and peak memory relative to ours, for the group "shapes"."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, NullFormatter

    rows = [row for row in rows if row["group"] == "shapes" and len(row.get("step_ms", ())) > 1]
    if not rows:
        return
    rows.sort(key=lambda row: (row["form"], row["dtype"], row["basis"], row["shape"]))
    figure = Figure(figsize=(11, 1.6 + 0.15 * len(rows)), layout="constrained")
    note = " (interpreted: the times are meaningless)" * environment["interpreted"]
    figure.suptitle(f"Forward and backward on {environment['device']}{note}")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (key, label) in zip(panels, _PANELS.items(), strict=True):
        for name, marker in _MARKERS.items():
            points = [
                (row[key][name] / row[key]["kan_kernels"], index)
                for index, row in enumerate(rows)
                if name in row[key]
            ]
            if points:
                axes.plot(*zip(*points, strict=True), marker, markersize=5, label=name)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FormatStrFormatter("%.3g×"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel(f"{label} ÷ ours")
        axes.grid(color="0.92")
    panels[0].set_yticks(range(len(rows)), [row["case"] for row in rows], fontsize=7)
    panels[0].set_ylim(len(rows), -1)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)
