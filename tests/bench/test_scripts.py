import pytest
import torch

import cases
import gpu_check
import layer_suite
import layer_time
import measure
import oracle
from baselines import Reference
from layer_report import get_failure
from support import (
    DEVICE,
    all_bases,
    forms,
    make_inputs,
    make_layer,
    run_forward_backward,
    run_python,
)


@forms
@all_bases
def test_reference_matches_oracle(form, basis):
    layer = make_layer(form, basis, dtype=torch.float64)
    x, grad_y = make_inputs(layer, 20)
    oracle.assert_matches(layer, x, grad_y, run_forward_backward(Reference(layer), x, grad_y))


@pytest.mark.parametrize("basis", cases.BASES + cases.OPTIONAL_BASES)
def test_every_basis_has_a_matching_reference(basis):
    case = cases.Case("edgewise", basis, "float32", (6, 3, 2))
    layer, (x, _) = case.make_layer("cpu"), case.make_inputs("cpu")
    reference = Reference(layer)
    assert layer.terms == (16 if basis == "fourier" else 8)
    assert reference.has_closed_form == (basis in ("bspline", "linear", "quadratic"))
    torch.testing.assert_close(reference(x.view(2, 3, 3)), layer(x).view(2, 3, 2))


def test_reference_rejects_pruned_layer():
    layer = make_layer("edgewise", "sine")
    layer.prune_edges(threshold=1e9)
    with pytest.raises(ValueError, match="pruned"):
        Reference(layer)


def test_gpu_jobs_start_with_bfloat16_splines_and_sines():
    arguments = layer_time.parse_arguments([])
    arguments.device = torch.device("cuda")
    jobs = layer_suite.select_jobs(arguments)
    expected = {
        cases.Case(form, basis, "bfloat16", shape)
        for form in cases.FORMS
        for basis in ("bspline", "sine")
        for shape in cases.GPU_SHAPES
    }
    assert {job.case for job in jobs[: len(expected)]} == expected
    assert {job.case.dtype for job in jobs} == {"bfloat16", "float32", "tf32"}


def test_layer_time_runs_every_group_and_resumes(tmp_path, capsys):
    path = tmp_path / "layers.json"
    arguments = "--device cpu --shapes 4x2x3 --forms edgewise --bases sine --seconds 0"
    arguments = [*arguments.split(), "--baselines", "eager", "matmuls", "--json", str(path)]

    def run_groups(*groups):
        with pytest.raises(SystemExit, match="^0$"):
            layer_time.main([*arguments, "--resume", "--groups", *groups])
        return measure.load_rows(path)[1:]

    initial_rows, rows = run_groups("growth"), run_groups(*layer_suite.GROUPS)
    assert rows[:3] == initial_rows and len(rows) == 12
    assert {row["group"] for row in rows} == set(layer_suite.GROUPS) - {"tf32"}
    assert all(row["plan"] and min(row["peak_bytes"].values()) > 0 for row in rows)
    compared = {name for row in rows if not get_failure(row) for name in row["difference"]}
    assert compared == {"eager", "lookup", "efficient_kan"}
    assert "grid 900, time over grid 90, 2 cases" in capsys.readouterr().out
    assert path.with_suffix(".png").exists()


def test_gpu_check_rehearsal(tmp_path):
    pytest.importorskip("triton")
    run_python("bench/gpu_check.py", "--rehearse", "--minutes", 14, "--out", tmp_path)
    assert (tmp_path / "summary.txt").read_text().count(": passed at") == 5
    assert len(list(tmp_path.iterdir())) <= 6
    environment, *rows = measure.load_rows(tmp_path / "layers.json")
    assert environment["interpreted"] == (DEVICE == "cpu")
    assert [list(row["step_ms"]) for row in rows] == [["kan_kernels", "eager"]] * 2
    ours, reference = measure.load_rows(tmp_path / "epochs.json")
    assert ours["backend"] == "triton" and ours["extrapolated"] and ours["seconds_per_epoch"] > 0
    assert ours["loss"] == pytest.approx(reference["loss"], rel=1e-4)
    assert ("meaningless" in (tmp_path / "check.log").read_text()) == (DEVICE == "cpu")


def test_gpu_check_reports_timeout_and_failure(tmp_path):
    log_path = tmp_path / "log"
    assert gpu_check.run_command(["-c", "import time; time.sleep(60)"], log_path, 0) == "timeout"
    assert gpu_check.run_command(["-c", "exit('the cause')"], log_path, 60) == "failed"
    assert "the cause" in log_path.read_text()
