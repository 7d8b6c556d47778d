"""Tuned configurations: one JSON file for each architecture, written by bench/tune.py.

An entry gives, for one form, precision, basis and shape, each path of each pass with its time in
microseconds and its kernel configurations, fastest first. default.json serves every other GPU, and
any path that an entry lacks.
"""

import json
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...utils.problem import KernelConfig, Problem

DIRECTORY = Path(__file__).parent
Choices = dict[str, tuple[KernelConfig, ...]]  # by path, fastest first

_FAMILY_PENALTY, _PRECISION_PENALTY = 0.35, 100.0


class Entry(NamedTuple):
    form: str
    precision: str
    family: str
    shape: tuple[int, int, int]  # rows, in, out
    forward: Choices
    backward: Choices


@cache
def load_table(name: str) -> tuple[Entry, ...]:
    path = DIRECTORY / f"{name}.json"
    rows = json.loads(path.read_bytes()) if path.exists() else []
    return tuple(
        Entry(
            row["form"],
            row["precision"],
            row["family"],
            tuple(row["shape"]),
            _parse_choices(row["forward"]),
            _parse_choices(row["backward"]),
        )
        for row in rows
    )


def _parse_choices(choices: dict[str, list]) -> Choices:
    return {
        path: tuple(KernelConfig(*config) for config in configs)
        for path, (_, *configs) in choices.items()
    }


def find_nearest_entry(table_name: str, problem: Problem) -> Entry | None:
    entries = [entry for entry in load_table(table_name) if entry.form == problem.form]
    return min(entries, key=lambda entry: _measure_distance(entry, problem), default=None)


def _measure_distance(entry: Entry, problem: Problem) -> float:
    """In octaves. The outputs matter most, and too narrow a tile costs more than too wide a one."""
    sizes = (max(problem.row_count, 1), problem.in_features, problem.out_features)
    rows, inputs, outputs = (math.log2(a / b) for a, b in zip(sizes, entry.shape, strict=True))
    precision = "bfloat16" if problem.precision == "float16" else problem.precision
    family = problem.kernel_basis.family
    return (
        0.6 * abs(rows)
        + abs(inputs)
        + max(3 * outputs, -1.5 * outputs)
        + _FAMILY_PENALTY * (entry.family != family)
        + _FAMILY_PENALTY * ((entry.family == "bspline") != (family == "bspline"))  # a recurrence
        + _PRECISION_PENALTY * (entry.precision != precision)
    )
