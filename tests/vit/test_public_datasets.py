import gzip
import hashlib
import pickle
import struct

import numpy as np
import pytest
from torchvision.datasets import CIFAR10
from vit_support import CPU, SMALL_MODEL, load_held_out

from vit import train
from vit.data import load_data
from vit.settings import Settings

MNIST = Settings(dataset="mnist")
PIXELS = np.random.default_rng(0).integers(256, size=(2, 6, 28, 28), dtype=np.uint8)


def write_idx_files(directory, pixels=PIXELS, labels=range(6), suffix="", separator="-"):
    directory.mkdir(parents=True, exist_ok=True)
    for split, images in zip(("train", "t10k"), pixels, strict=True):
        contents = {
            f"images{separator}idx3": struct.pack(">4I", 2051, *images.shape) + images.tobytes(),
            f"labels{separator}idx1": struct.pack(">2I", 2049, len(labels)) + bytes(labels),
        }
        for kind, content in contents.items():
            path = directory / f"{split}-{kind}-ubyte{suffix}"
            path.write_bytes(gzip.compress(content) if suffix else content)


@pytest.fixture
def no_download(monkeypatch):
    monkeypatch.setattr("vit.data.public.download_dataset", lambda *_: pytest.fail("download"))


def test_without_mnist_the_default_is_digits_and_requesting_it_is_an_error(tmp_path, capsys):
    train.main(["--data", str(tmp_path), "--epochs", "1", "--variant", "mlp"])
    stdout, stderr = capsys.readouterr()
    assert "Running on digits" in stderr and stdout.count("on digits") == 2
    with pytest.raises(SystemExit, match=f"Put the files .* in {tmp_path}/MNIST/raw"):
        train.main(["--data", str(tmp_path), "--dataset", "mnist"])


@pytest.mark.parametrize(
    ("suffix", "separator"), [("", "-"), (".gz", "-"), (".gz", "."), ("", ".")]
)
@pytest.mark.parametrize(
    ("name", "directory"),
    [("mnist", "MNIST/raw"), ("mnist", "MNIST"), ("", ""), ("fashion-mnist", "FashionMNIST/raw")],
)
def test_idx_layouts_load_offline(name, directory, suffix, separator, tmp_path, no_download):
    write_idx_files(tmp_path / directory, suffix=suffix, separator=separator)
    original_files = set(tmp_path.rglob("*"))
    data = load_data(Settings(dataset=name), tmp_path, CPU)
    assert np.array_equal([data.train.images[:, 0], data.test.images[:, 0]], PIXELS)
    assert data.test.labels.tolist() == [*range(6)] and data.name == (name or "mnist")
    assert set(tmp_path.rglob("*")) == original_files


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_damaged_and_missing_idx_files_are_named(suffix, tmp_path, no_download):
    write_idx_files(tmp_path, suffix=suffix)
    path = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
    for content in (path.read_bytes()[:-1], b"", b"<html>not found</html>"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            load_data(MNIST, tmp_path, CPU)
    path.unlink()
    with pytest.raises(ValueError, match="t10k-images-idx3-ubyte is missing"):
        load_data(Settings(), tmp_path, CPU)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (range(5), "6 images in .*train-images.* and 5 labels in .*train-labels"),
        (range(7), "6 images in .* and 7 labels"),
        (range(5, 11), "labels from 0 to 9, got 10"),
    ],
)
def test_invalid_idx_labels_are_refused(labels, message, tmp_path):
    write_idx_files(tmp_path, labels=labels)
    with pytest.raises(ValueError, match=message):
        load_data(MNIST, tmp_path, CPU)


def test_idx_data_is_fingerprinted(tmp_path):
    write_idx_files(tmp_path)
    arguments = ["--dataset", "mnist", "--data", str(tmp_path), "--out", str(tmp_path / "run")]
    train.main([*arguments, *SMALL_MODEL, "--epochs", "1"])
    write_idx_files(tmp_path, [PIXELS[0], np.concatenate([PIXELS[0, :2], PIXELS[1, 2:]])])
    with pytest.raises(SystemExit, match="other data: 2 of its 6 test images are missing"):
        train.main([*arguments, *SMALL_MODEL, "--epochs", "1"])
    assert load_held_out(tmp_path / "run", tmp_path).labels.tolist() == [2, 3, 4, 5]


def test_files_in_cifar_format(tmp_path, monkeypatch):
    (directory := tmp_path / CIFAR10.base_folder).mkdir()
    rng, checksums = np.random.default_rng(0), {}
    for name in ["batches.meta", *dict(CIFAR10.train_list + CIFAR10.test_list)]:
        pixels = rng.integers(256, size=(4, 3072), dtype=np.uint8)
        content = pickle.dumps({"data": pixels, "labels": [0, 1] * 2, "label_names": ["a", "b"]})
        (directory / name).write_bytes(content)
        checksums[name] = hashlib.md5(content).hexdigest()
    with pytest.raises(ValueError, match="data_batch_1 is damaged"):
        load_data(Settings(dataset="cifar10"), tmp_path, CPU)
    for listing in ("train_list", "test_list"):
        entries = [[name, checksums[name]] for name, _ in getattr(CIFAR10, listing)]
        monkeypatch.setattr(CIFAR10, listing, entries)
    monkeypatch.setitem(CIFAR10.meta, "md5", checksums["batches.meta"])
    data = load_data(Settings(dataset="cifar10"), tmp_path, CPU)
    assert np.array_equal(data.test.images, pixels.reshape(4, 3, 32, 32))
    assert train.train_model(Settings(epochs=1), data, CPU, None)[0]["test_images"] == 4
