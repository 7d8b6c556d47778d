import pytest
import torch

import conv_time
import measure
import rational_time


def test_conv_baseline_computes_the_same_function():
    layer, x = conv_time.build_module(conv_time.CASES[3], "kan_kernels", torch.device("cpu"))
    torch.testing.assert_close(conv_time.ReferenceConv2d(layer)(x[:1]), layer(x[:1]))


@pytest.mark.parametrize(
    ("script", "case"),
    [
        (conv_time, conv_time.Case(2, 2, 4, "float32", "channels_last")),
        (rational_time, rational_time.Case(4, 8, "float32")),
    ],
)
def test_script_saves_a_row_for_each_implementation(script, case, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "CASES", [case])
    names, path = ["kan_kernels", "torch", "bare"], tmp_path / "rows.json"
    arguments = ["--device", "cpu", "--seconds", "0", "--json", str(path)]
    with pytest.raises(SystemExit, match="0"):
        script.main([*arguments, "--implementations", *names])
    _, *rows = measure.load_rows(path)
    assert [row["implementation"] for row in rows] == names
    assert all(row["call_us"] > 0 for row in rows)
