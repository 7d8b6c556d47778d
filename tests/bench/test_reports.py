import epoch_report
import layer_report


def make_row(shape, group="shapes", basis="bspline", dtype="bfloat16", size=8, **step_ms):
    row = {"group": group, "form": "edgewise", "basis": basis, "dtype": dtype, "shape": shape}
    step_ms["kan_kernels"] = step_ms.pop("ours")
    return row | {"case": f"{basis} {dtype} {shape} {size}", "basis_size": size, "step_ms": step_ms}


def get_summary_line(device_type, rows, prefix):
    lines = layer_report.format_summary({"device_type": device_type}, rows).splitlines()
    return next(line for line in lines if line.startswith(prefix))


def test_gpu_summary_compares_each_ratio_with_its_target():
    rows = [
        make_row([1, 8, 8], ours=1, eager=16, compiled=8, matmuls=0.1),
        make_row([9, 768, 3072], ours=4, eager=2, compiled=3, matmuls=4),
        make_row([1, 8, 8], dtype="tf32", ours=4, eager=1),
        make_row([1, 8, 8], "held_out", ours=1, eager=100),
        make_row([2, 8, 8], "no_graph", ours=3, linear=1),
        make_row([1, 8, 8], basis="bspline_nonuniform", ours=1.2),
    ]
    expected = {
        "edgewise bfloat16": "2 cases: geometric mean 2.00× (target 3×: MISSED), worst 0.50× at",
        "edgewise float32": "not measured",
        "all precisions": "worst 0.25× (target 1×: MISSED) at bspline tf32",
        "held-out shapes, all": "worst 100.00× (target 1×: met)",
        "768→3072": "worst 1.00× (target 1.15×: met)",
        "non-uniform": "worst 1.20× (target 1.25×: met)",
        "without a CUDA graph": "worst 3.00× (target 2×: MISSED)",
    }
    for prefix, text in expected.items():
        assert text in get_summary_line("cuda", rows, prefix)


def test_cpu_summary_compares_each_ratio_with_its_target():
    rows = [
        make_row([1, 8, 8], ours=4, compiled=3, kan_kernels_compiled=2),
        make_row([2, 8, 8], "held_out", ours=2, eager=4, inkan=2),
        make_row([3, 8, 8], "large_grid", size=93, ours=2, lookup=2),
        make_row([3, 8, 8], "large_grid", size=903, ours=5, lookup=5),
        make_row([4, 2, 8], "laplacian", ours=1, efficient_kan=3),
    ]
    expected = {
        "edgewise, speedup with both": "mean 1.50× (target 1×: met)",
        "held-out shapes, edgewise": "1.00× (target 1.2×: MISSED), worst 1.00× (target 0.9×: met)",
        "grid 900": "worst 2.50× (target 2×: MISSED)",
        "Laplacian": "mean 3.00× (target 2×: met)",
    }
    for prefix, text in expected.items():
        assert text in get_summary_line("cpu", rows, prefix)


def test_case_with_wrong_results_counts_in_no_ratio():
    rows = [make_row([1, 8, 8], ours=1, eager=9) | {"difference": {"eager": float("nan")}}]
    assert "not measured" in get_summary_line("cuda", rows, "edgewise bfloat16")
    assert "eager differs" in get_summary_line("cuda", rows, "failed")


def test_epoch_summary_compares_with_compiled_reference():
    model = dict.fromkeys(epoch_report.MODEL_FIELDS, "") | {"preset": "tiny", "form": "edgewise"}
    seconds = {"kan_kernels": 4, "kan_kernels_compiled": 2, "reference": 8, "reference_compiled": 3}
    rows = [
        model | {"implementation": name, "seconds_per_epoch": value, "backend": "triton"}
        for name, value in seconds.items()
    ]
    assert epoch_report.format_summary(rows, has_targets=True).endswith(
        "2.00× with both eager, 0.75× with only the reference compiled, "
        "1.50× with both compiled (target 1.3×: met)"
    )
