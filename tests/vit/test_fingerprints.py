import shutil
from pathlib import Path

import pytest
from PIL import Image
from vit_support import (
    assert_same_weights,
    load_held_out,
    read_metrics,
    stop_after_first_epoch,
    train_on_files,
    write_classes,
    write_dataset,
)

from vit import evaluate, reproduce

SPLITS = {"directory": [], "validation": ["--validation", "6"]}


def list_files(split):
    return [Path(record.path) for record in split.records]


def edit_pixel(path):
    image = Image.open(path).copy()
    image.putpixel((4, 4), image.getpixel((4, 4)) ^ 1)
    image.save(path)


CHANGES = {
    "replace": lambda root: write_classes(root / "train", range(8), lambda p: (p // 2).astype("B")),
    "add": lambda root: write_classes(root / "train", [50]),
    "duplicate": lambda root: shutil.copy(root / "train/top/00.png", root / "train/top/a.png"),
    "remove": lambda root: (root / "train/top/00.png").unlink(),
    "edit": lambda root: edit_pixel(root / "train/top/00.png"),
    "relabel": lambda root: (root / "train/top/00.png").rename(root / "train/under/a.png"),
}


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "data")


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_run_does_not_resume_on_changed_data(change, split, root, tmp_path):
    stop_after_first_epoch(train_on_files, root, tmp_path / "run", *SPLITS[split])
    original = (tmp_path / "run/checkpoint.pt").read_bytes()
    CHANGES[change](root)
    with pytest.raises(SystemExit, match="trained on other data"):
        train_on_files(root, tmp_path / "run", *SPLITS[split])
    assert (tmp_path / "run/checkpoint.pt").read_bytes() == original


@pytest.mark.parametrize("split", SPLITS)
def test_a_run_resumes_on_moved_and_renamed_files(split, root, tmp_path):
    train_on_files(root, tmp_path / "expected", *SPLITS[split])
    stop_after_first_epoch(train_on_files, root, tmp_path / "run", *SPLITS[split])
    root = root.rename(tmp_path / "moved")
    for path in list(root.rglob("*.png")):
        path.rename(path.with_stem(str(99 - int(path.stem))))  # reverses the order
    train_on_files(root, tmp_path / "run", *SPLITS[split])
    assert_same_weights(tmp_path / "run", tmp_path / "expected")
    assert read_metrics(tmp_path / "run") == read_metrics(tmp_path / "expected")


def test_evaluate_scores_only_the_images_that_the_run_held_out(root, tmp_path, capsys):
    run = tmp_path / "run"
    train_on_files(root, run, *SPLITS["validation"])
    held_out = list_files(load_held_out(run, root))
    write_classes(root / "train", range(50, 60))
    edit_pixel(next(path for path in root.glob("train/*/0?.png") if path not in held_out))
    assert len(held_out) == 6 and list_files(load_held_out(run, root)) == held_out
    evaluate.main([str(run), "--data", str(root), "--device", "cpu"])
    expected_auc = read_metrics(run)[-1]["roc_auc"]
    assert capsys.readouterr().out.endswith(f"ROC AUC {expected_auc:.5f}\n")
    held_out.pop().unlink()
    assert list_files(load_held_out(run, root)) == held_out
    assert "1 of the run's 6 held-out images are not in" in capsys.readouterr().err
    for path in held_out:
        path.unlink()
    with pytest.raises(ValueError, match="6 of the run's 6"):
        load_held_out(run, root)


def test_training_images_among_the_held_out_files_are_not_scored(root, tmp_path, capsys):
    run, expected = tmp_path / "run", sorted(root.glob("val/*/*"))
    Image.open(root / "train/top/00.png").convert("RGBA").save(root / "val/under/copy.tif")
    train_on_files(root, run)
    assert "1 of the 7 held-out images are copies" in capsys.readouterr().err
    assert read_metrics(run)[-1]["test_images"] == 6
    (root / "train/top/01.png").rename(root / "val/top/moved.png")
    assert list_files(load_held_out(run, root)) == expected
    for path in expected:
        path.unlink()
    with pytest.raises(ValueError, match="2 of the 2 held-out images are copies"):
        load_held_out(run, root)


def test_duplicates_do_not_leak_into_the_validation_split(root, tmp_path):
    for path in list(root.glob("train/top/*")):
        shutil.copy(path, path.with_stem(path.stem + " copy"))
    train_on_files(root, tmp_path / "run", "--validation", "10")
    files = list_files(load_held_out(tmp_path / "run", root))
    stems = [path.stem[:2] for path in files if path.parent.name == "top"]
    assert all(stems.count(stem) == 2 for stem in stems)
    assert read_metrics(tmp_path / "run")[-1]["test_images"] == len(files) < 10


def test_reproduce_does_not_report_finished_runs_for_other_data(root, tmp_path):
    arguments = ["--dataset", "folder", "--data", str(root), "--out", str(tmp_path / "runs")]
    arguments += ["--epochs", "1", "--presets", "paper", "--variants", "vit", "--seeds", "1"]
    stop_after_first_epoch(reproduce.main, arguments)
    edit_pixel(root / "val/top/08.png")
    with pytest.raises(SystemExit, match="other data.*val/top/08.png"):
        reproduce.main(arguments)
