"""The jobs of layer_time.py, in the order of their importance."""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cases
from cases import Case, Shape

OURS = "kan_kernels"
BASELINES = ("eager", "compiled", "inkan", "matmuls", "kan_kernels_compiled")
GROUPS = ("shapes", "tf32", "held_out", "no_graph", "large_grid", "laplacian", "growth")
_DEFAULT_GROUPS = {
    "cuda": ("shapes", "tf32", "held_out", "no_graph", "large_grid", "growth"),
    "cpu": ("shapes", "held_out", "large_grid", "laplacian", "growth"),
}
_MAIN_BASES = ("bspline", "sine")
# The planner is not tuned to these shapes.
_HELD_OUT_SHAPES = ((128, 784, 64), (4096, 100, 100), (50_000, 32, 10))
_SHAPES: dict[str, dict[str, Sequence[Shape]]] = {
    "cuda": {
        "shapes": cases.GPU_SHAPES,
        "held_out": (*_HELD_OUT_SHAPES, (8192, 512, 512), (512, 1024, 1024)),
        "large_grid": [(16_384, 64, 64)],
        "growth": [(16_384, 256, 256)],
    },
    "cpu": {
        "shapes": cases.CPU_SHAPES,
        "held_out": (*_HELD_OUT_SHAPES, (512, 256, 256)),
        "large_grid": [(4096, 16, 16)],
        "growth": [(2048, 64, 64)],
    },
}
_COMMON_SHAPES = {"no_graph": [(128, 784, 64), cases.PAPER_SHAPE], "laplacian": [(1024, 2, 16)]}
_GRID_SIZES = {"cuda": (50, 200, 900), "cpu": (90, 900)}


class LayerJob(NamedTuple):
    group: str
    case: Case  # for "laplacian", the first layer of an in → out → out → 1 network
    baselines: tuple[str, ...]


def select_jobs(arguments: argparse.Namespace) -> list[LayerJob]:
    """`--shapes` alone selects the group "shapes". With `--groups` it replaces their shapes."""
    kind = "cuda" if arguments.device.type == "cuda" else "cpu"
    groups = arguments.groups or (["shapes"] if arguments.shapes else _DEFAULT_GROUPS[kind])
    jobs = (job for group in groups for job in _generate_jobs(group, kind, arguments))
    return sorted(dict.fromkeys(jobs), key=_get_priority)


def _generate_jobs(group: str, kind: str, arguments: argparse.Namespace) -> Iterator[LayerJob]:
    on_gpu, default_shapes = kind == "cuda", _SHAPES[kind] | _COMMON_SHAPES
    shapes = arguments.shapes or default_shapes.get(group, default_shapes["shapes"])
    # Most CPUs emulate bfloat16 matmuls, which makes the baselines too slow to be of interest.
    dtypes = arguments.dtypes or (cases.DTYPES if on_gpu else ["float32"])
    forms, bases = arguments.forms, arguments.bases
    baselines = arguments.baselines
    if baselines is None:
        baselines = BASELINES if group == "shapes" and not on_gpu else BASELINES[:-1]
        baselines = ("eager", "inkan") if group == "held_out" and not on_gpu else baselines

    if group == "tf32" or (group == "held_out" and on_gpu):
        bases = [basis for basis in bases if basis in _MAIN_BASES] or bases
        dtypes = ["tf32"] if group == "tf32" else dtypes[:1]
    if group in ("shapes", "tf32", "held_out"):
        for case in itertools.starmap(Case, itertools.product(forms, bases, dtypes, shapes)):
            yield _make_job("held_out" if group == "held_out" else "shapes", case, baselines)
        return
    for shape in shapes:
        spline = Case("edgewise", "bspline", dtypes[0], shape)
        if group == "no_graph":
            for form, dtype in itertools.product(forms, dtypes):
                yield LayerJob(group, Case(form, bases[0], dtype, shape), ("linear",))
        elif group == "large_grid":
            for basis in ("bspline", "bspline_nonuniform"):
                for grid_size in _GRID_SIZES[kind]:
                    case = spline._replace(basis=basis, basis_size=grid_size + 3)
                    yield LayerJob(group, case, ("lookup",))
        elif group == "laplacian":
            yield LayerJob(group, spline._replace(dtype="float32"), ("efficient_kan",))
        else:
            more_rows = spline._replace(shape=(10 * shape[0], shape[1], shape[2]))
            for case in (spline, more_rows, spline._replace(basis_size=80)):
                yield _make_job(group, case, baselines)


def _make_job(group: str, case: Case, baselines: Sequence[str]) -> LayerJob:
    has_inkan = (case.form, case.basis) == ("edgewise", "bspline")
    return LayerJob(group, case, tuple(name for name in baselines if name != "inkan" or has_inkan))


def _get_priority(job: LayerJob) -> int:
    """Orders the jobs so that a run that times out has data for as many targets as possible."""
    group, (_, basis, dtype, _, _) = job.group, job.case
    is_main = group == "shapes" and basis in _MAIN_BASES
    tiers = (
        is_main and dtype == "bfloat16",
        group == "no_graph",
        is_main and dtype == "float32",
        group == "shapes" and basis == "bspline_nonuniform" and dtype == "bfloat16",
        is_main,  # TF32, which reuses the baselines' kernels of float32
        group in ("held_out", "large_grid", "laplacian"),
        group == "shapes" and dtype == "bfloat16",
        group == "shapes",
        True,
    )
    return tiers.index(True)
