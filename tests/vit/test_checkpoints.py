import random
import shutil

import pytest
import torch
from vit_support import load_held_out, read_metrics, read_split, train_on_files, write_classes

from support import DATA
from vit import classify, evaluate, train
from vit.checkpoints import load_checkpoint

# Each of these runs has finished the first of its two epochs on a copy of SAVED / "run_images".
SAVED = DATA / "saved"
FILE_RUNS = ["v1_folder_run", "v2_folder_run"]
VALIDATION = ["--validation", "6"]

pytestmark = pytest.mark.filterwarnings("ignore:this run began in checkpoint format 1")


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(SAVED / "run_images", tmp_path / "data")


def test_a_format_1_run_on_digits_resumes_in_format_2(tmp_path):
    run = shutil.copytree(SAVED / "v1_run", tmp_path / "run")
    train.main(["--dataset", "digits", "--device", "cpu", "--epochs", "2", "--out", str(run)])
    first, second = read_metrics(run)
    assert first == read_metrics(SAVED / "v1_run")[0] and second["loss"] < first["loss"]
    stored = torch.load(run / "checkpoint.pt", weights_only=True)
    assert stored["version"] == 2 and stored["fingerprint"]["test"].shape == (360, 2)


@pytest.mark.parametrize("name", FILE_RUNS)
def test_a_saved_run_evaluates_classifies_and_resumes(name, root, tmp_path, capsys):
    run = shutil.copytree(SAVED / name, tmp_path / "run")
    evaluate.main([str(run), "--data", str(root), "--device", "cpu"])
    assert capsys.readouterr().out.endswith(f"ROC AUC {read_metrics(run)[0]['roc_auc']:.5f}\n")
    expected = torch.load(run / "expected.pt", weights_only=True)
    classify.main([str(run), str(root / "train/top/00.png"), "--device", "cpu"])
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(
        expected["probability"], abs=1e-4
    )
    train_on_files(root, run, *VALIDATION)
    assert read_metrics(run)[1]["loss"] == pytest.approx(expected["second_loss"], rel=1e-4)
    assert torch.equal(read_split(load_held_out(run, root))[0], expected["held_out_images"])


@pytest.mark.parametrize("keep_count", [False, True])
def test_format_1_refuses_data_that_does_not_reproduce_it(keep_count, root, tmp_path):
    run = shutil.copytree(SAVED / "v1_folder_run", tmp_path / "run")
    seeds = range(8) if keep_count else [50]
    write_classes(root / "train", seeds, lambda pixels: (pixels[::-1] * 16).astype("uint16"))
    with pytest.raises(ValueError, match="other data: its format 1 checkpoint records"):
        load_held_out(run, root)
    with pytest.raises(SystemExit, match="other data"):
        train_on_files(root, run, *VALIDATION)


def test_format_1_warns_that_it_does_not_rescale(root):
    with pytest.warns(UserWarning, match="does not rescale uint16"):
        classify.main([str(SAVED / "v1_folder_run"), str(root / "train/top/00.png")])


@pytest.mark.parametrize("name", FILE_RUNS)
def test_a_flipped_bit_is_detected_or_harmless(name, tmp_path):
    content, path = (SAVED / name / "checkpoint.pt").read_bytes(), tmp_path / "checkpoint.pt"
    expected, rng = load_checkpoint(SAVED / name), random.Random(0)
    weight_offset = content.index(expected["model"]["head.weight"].numpy().tobytes())
    attribute_offset = content.rindex(b"archive/data/0") - 8
    fatal_flips = [(weight_offset, 1), (attribute_offset, 0x10)]
    random_flips = [(rng.randrange(len(content)), 1 << rng.randrange(8)) for _ in range(15)]
    for offset, bit in fatal_flips + random_flips:
        path.write_bytes(content[:offset] + bytes([content[offset] ^ bit]) + content[offset + 1 :])
        try:
            actual = load_checkpoint(path)
        except ValueError as error:
            assert "checkpoint.pt is damaged" in str(error)
            continue
        assert (offset, bit) not in fatal_flips
        for key in ("model", "optimizer", "fingerprint"):
            torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=0)


def test_truncated_and_later_checkpoints_are_named(tmp_path):
    path, source = tmp_path / "checkpoint.pt", SAVED / "v1_run" / "checkpoint.pt"
    for content in (b"", b"hello", source.read_bytes()[:5000]):
        path.write_bytes(content)
        with pytest.raises(SystemExit, match="checkpoint.pt is damaged"):
            evaluate.main([str(tmp_path)])
    torch.save(load_checkpoint(source) | {"version": 3}, path)
    with pytest.raises(SystemExit, match="later release"):
        evaluate.main([str(path)])
