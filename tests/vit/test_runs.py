from pathlib import Path

import pytest
import torch
from filelock import FileLock
from PIL import Image
from sklearn.datasets import load_digits
from vit_support import assert_same_weights, read_metrics

from vit import classify, evaluate, reproduce, train
from vit.checkpoints import load_checkpoint
from vit.trainer import Trainer

DIGITS = ["--dataset", "digits", "--device", "cpu"]
RUN = [*DIGITS, "--epochs", "2", "--shift", "1", "--lr", "0.02", "--depth", "1"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    train.main([*RUN, "--out", str(run_directory)])
    return run_directory


def test_metrics_and_evaluation_agree(finished_run, capsys):
    entries = read_metrics(finished_run)
    assert [entry["epoch"] for entry in entries] == [1, 2]
    assert {"train_accuracy", "test_accuracy", "f1", "roc_auc", "loss"} <= entries[0].keys()
    assert 0.3 < entries[-1]["test_accuracy"] <= 1
    evaluate.main([str(finished_run), "--device", "cpu"])
    assert f"digits: test accuracy {entries[-1]['test_accuracy']:.2%}" in capsys.readouterr().out


@pytest.mark.parametrize("fatal_write", range(5))
def test_a_run_killed_at_any_write_ends_with_the_same_weights(
    finished_run, tmp_path, fatal_write, monkeypatch
):
    write_indices, replace = iter(range(99)), Path.replace

    def replace_or_interrupt(partial, target):
        if next(write_indices) == fatal_write:
            partial.write_bytes(partial.read_bytes()[:9])
            raise KeyboardInterrupt
        replace(partial, target)

    monkeypatch.setattr(Path, "replace", replace_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train.main([*RUN, "--out", str(tmp_path)])
    train.main([*RUN, "--out", str(tmp_path)])
    assert_same_weights(tmp_path, finished_run)
    assert read_metrics(tmp_path) == read_metrics(finished_run)


def test_existing_files_are_never_overwritten(finished_run, tmp_path):
    original = (finished_run / "checkpoint.pt").read_bytes()
    with pytest.raises(SystemExit, match="seed is 0 there and 1 here"):
        train.main([*RUN, "--seed", "1", "--out", str(finished_run)])
    with FileLock(finished_run / ".lock"), pytest.raises(SystemExit, match="locked by another"):
        train.main([*RUN, "--out", str(finished_run)])
    assert (finished_run / "checkpoint.pt").read_bytes() == original
    (tmp_path / "metrics.json").write_text("user data")
    with pytest.raises(SystemExit, match="do not belong to a run"):
        train.main([*RUN, "--out", str(tmp_path)])


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(
        Trainer, "_get_learning_rate", lambda self, step: 0.01 if step < 15 else torch.nan
    )
    with pytest.raises(SystemExit, match="epoch 2: the loss is NaN.*epoch 1 is kept"):
        train.main([*RUN, "--out", str(tmp_path)])
    assert len(read_metrics(tmp_path)) == 1
    assert all(tensor.isfinite().all() for tensor in load_checkpoint(tmp_path)["model"].values())


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision(precision, finished_run, tmp_path):
    train.main([*RUN, "--precision", precision, "--out", str(tmp_path)])
    loss, float32_loss = read_metrics(tmp_path)[-1]["loss"], read_metrics(finished_run)[-1]["loss"]
    assert loss != float32_loss and loss == pytest.approx(float32_loss, rel=0.2)


def test_classify(tmp_path, capsys):
    train.main([*DIGITS, "--epochs", "2", "--variant", "mlp", "--out", str(tmp_path / "run")])
    image = Image.fromarray((load_digits().images[4] * 15).astype("uint8")).resize((40, 40))
    image.convert("RGBA").save(tmp_path / "four.PNG")
    capsys.readouterr()
    classify.main([str(tmp_path / "run"), str(tmp_path / "four.PNG")])
    assert capsys.readouterr().out.split("\t")[1] == "4"
    with pytest.raises(SystemExit, match="absent.png"):
        classify.main([str(tmp_path / "run"), str(tmp_path / "absent.png")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--variant", "kan"], "variant.*'kan'"),
        (["--width", "9"], "multiple of heads"),
        (["--patch-size", "3"], "patch_size"),
        (["--epochs", "0"], "epochs"),
        (["--lr", "nan"], "lr"),
        (["--variant", "cnn", "--basis", "rbf"], "no KAN layer"),
        (["--variant", "vit", "--form", "rational"], "no KAN layer"),
        (["--form", "rational", "--basis", "rbf"], "no basis with form='rational'"),
        (["--device", "abacus"], "abacus"),
    ],
)
def test_invalid_settings_are_named(arguments, message):
    with pytest.raises(SystemExit, match=message):
        train.main([*DIGITS, *arguments])


def test_reproduce_writes_its_report_and_skips_finished_runs(tmp_path, monkeypatch):
    arguments = [*DIGITS, "--epochs", "1", "--presets", "paper", "--variants", "sine", "mlp"]
    reproduce.main([*arguments, "--out", str(tmp_path)])
    table = (tmp_path / "digits_paper.md").read_text("utf-8")
    scores = [read_metrics(tmp_path / f"digits/paper/mlp-seed{seed}")[0]["f1"] for seed in range(3)]
    assert f"{sum(scores) / 3:.4f} ±" in table and (tmp_path / "digits_paper.png").stat().st_size
    monkeypatch.delattr(Trainer, "iterate_steps")
    reproduce.main([*arguments, "--out", str(tmp_path)])
    assert (tmp_path / "digits_paper.md").read_text("utf-8") == table
