import numpy as np
import pytest
import torch
from PIL import Image
from vit_support import CPU, load_held_out, read_split, train_on_files, write_classes, write_dataset

from vit.data import load_data
from vit.data.images import read_image
from vit.settings import Settings
from vit.trainer import Trainer

FILES = Settings(dataset="folder", image_size=8)
VALIDATION = Settings(dataset="folder", image_size=8, validation=4)
MODES_AND_NAMES = [
    ("RGB", "a.JPG"), ("L", "b.jpeg"), ("RGBA", "c.PNG"), ("P", "d.gif"), ("CMYK", "e.jpg"),
    ("LA", "f g.png"), ("I;16", "h.png"), ("RGB", "ü.webp"), ("RGB", "nested/i.bmp"),
    ("L", "j.TIF"),
]  # fmt: skip


def make_grey_image(mode, level, size):
    if mode == "I;16":
        return Image.fromarray(np.full(size, level * 257, np.uint16))
    return Image.new("L", size, level).convert(mode)


def test_mixed_formats_and_unrelated_files(tmp_path):
    levels = {"dark": 20, "dim": 120, "light": 230}
    for split, classes in (("train", levels), ("val", ["dark", "light"])):
        for name in classes:
            directory = tmp_path / split / name
            (directory / "nested").mkdir(parents=True)
            for index, (mode, file_name) in enumerate(MODES_AND_NAMES):
                size = (5 + 9 * index, 40 - 3 * index)
                make_grey_image(mode, levels[name], size).save(directory / file_name)
            for file_name in (".DS_Store", "._a.JPG", "Thumbs.db", "notes.txt", "../labels.csv"):
                (directory / file_name).write_text("not an image")
        (tmp_path / split / ".ipynb_checkpoints").mkdir()
    data = load_data(FILES, tmp_path, CPU)
    assert (data.classes, len(data.train)) == (list(levels), 30)
    images, labels = read_split(data.test)
    assert labels.tolist() == [0] * 10 + [2] * 10  # the training set's class indices
    assert (images - torch.tensor([*levels.values()])[labels].view(-1, 1, 1, 1)).abs().max() <= 2


def test_exif_orientation_is_applied_and_transparency_is_white(tmp_path):
    image, exif = Image.new("RGBA", (2, 2)), Image.Exif()
    image.putpixel((0, 0), (0, 0, 0, 255))
    exif[0x0112] = 3  # rotated by 180 degrees
    image.save(tmp_path / "a.png", exif=exif)
    assert read_image(tmp_path / "a.png", 1, 2, {}).tolist() == [[[255, 255], [255, 0]]]


@pytest.mark.parametrize("name", ["val", "test", "valid", "validation", "Test", "VALID", "testing"])
def test_held_out_directory_names(name, tmp_path):
    write_classes(tmp_path / "Train", range(3))
    write_classes(tmp_path / name, [3])
    data = load_data(FILES, tmp_path, CPU)
    assert (len(data.train), len(data.test), data.format_name()) == (6, 2, f"folder ({name}/)")


def test_val_precedes_test_unless_the_test_set_is_requested(tmp_path):
    root = write_dataset(tmp_path / "data")
    write_classes(root / "test", [20])
    train_on_files(root, tmp_path / "run")
    assert len(load_held_out(tmp_path / "run", root)) == 6
    assert len(load_held_out(tmp_path / "run", root, use_test_set=True)) == 2


@pytest.mark.parametrize("subdirectory", ["train", ""])
def test_validation_needs_no_held_out_directory(subdirectory, tmp_path):
    write_classes(tmp_path / subdirectory, range(5))
    data = load_data(VALIDATION, tmp_path, CPU)
    assert (data.classes, len(data.train), len(data.test)) == (["top", "under"], 6, 4)
    with pytest.raises(FileNotFoundError, match="val/<class>.*--validation N"):
        load_data(FILES, tmp_path, CPU)


def test_a_class_may_have_the_name_of_a_split(tmp_path):
    write_classes(tmp_path, range(5))
    (tmp_path / "top").rename(tmp_path / "train")
    assert load_data(VALIDATION, tmp_path, CPU).classes == ["train", "under"]


@pytest.mark.parametrize("names", [["dataset"], ["learn", "test"]])
def test_splits_are_not_mistaken_for_classes(names, tmp_path):
    for name in names:
        write_classes(tmp_path / name, range(5))
    with pytest.raises(FileNotFoundError, match="train/<class>"):
        load_data(VALIDATION, tmp_path, CPU)


def test_unknown_and_empty_classes_are_named(tmp_path):
    (write_dataset(tmp_path) / "val/other").mkdir()
    with pytest.raises(ValueError, match="val/other is not a class"):
        load_data(FILES, tmp_path, CPU)
    (tmp_path / "train/other").mkdir()
    with pytest.raises(FileNotFoundError, match="no valid file for the classes other"):
        load_data(FILES, tmp_path, CPU)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
@pytest.mark.parametrize("stem", ["train/top/03", "val/under/10"])
def test_a_damaged_image_is_named_before_training(stem, suffix, tmp_path, monkeypatch):
    monkeypatch.delattr(Trainer, "iterate_steps")
    path = write_dataset(tmp_path / "data", suffix=suffix) / (stem + suffix)
    for content in (path.read_bytes()[:-30], b""):
        path.write_bytes(content)
        with pytest.raises(SystemExit, match=f"cannot read the image .*{stem}"):
            train_on_files(tmp_path / "data", tmp_path / "run")
    assert not (tmp_path / "run").exists()
