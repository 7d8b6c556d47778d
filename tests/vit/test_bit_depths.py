import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from vit_support import (
    CPU,
    assert_same_weights,
    load_held_out,
    make_pixels,
    read_split,
    train_on_files,
    write_classes,
    write_dataset,
)

from vit import classify
from vit.data import load_data
from vit.data.decoding import decode_image
from vit.data.images import read_image
from vit.data.pixel_ranges import convert_to_uint8, fit_pixel_range, measure_extrema
from vit.settings import Settings

FILES = Settings(dataset="folder", image_size=8)
ENCODINGS = {
    "10-bit": lambda pixels: np.uint16(pixels * 4),
    "12-bit": lambda pixels: np.uint16(pixels * 16),
    "16-bit": lambda pixels: np.uint16(pixels * 257),
    "float to 1": lambda pixels: np.float32(pixels / 255),
    "float to 255": np.float32,
    "float to 4095": lambda pixels: np.float32(pixels * 16),
    "signed 32-bit": lambda pixels: np.int32(pixels * 16 - 1024),
    "large 32-bit": lambda pixels: np.int32(pixels * 2**23),
    "offset 16-bit": lambda pixels: np.uint16(pixels * 3 + 32768),
    "negative float": lambda pixels: np.float32(pixels / 128 - 1),
    "small float": lambda pixels: np.float32(pixels * 1e-9),
}


def assert_loads_as_8_bit(split, seeds):
    expected = np.array([make_pixels(label, seed) for label in (0, 1) for seed in seeds])
    assert np.array_equal(read_split(split)[0][:, 0], expected)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_the_8_bit_pixels(encoding, tmp_path):
    write_dataset(tmp_path, encode=ENCODINGS[encoding], suffix=".tif")
    data = load_data(FILES, tmp_path, CPU)
    assert_loads_as_8_bit(data.train, range(8))
    assert_loads_as_8_bit(data.test, range(8, 11))


def test_each_dtype_of_a_mixed_dataset_has_its_own_range(tmp_path):
    write_classes(tmp_path / "train", [0])
    write_classes(tmp_path / "train", [1], ENCODINGS["12-bit"])
    write_classes(tmp_path / "train", [2], ENCODINGS["float to 1"], ".tif")
    write_classes(tmp_path / "val", [3], ENCODINGS["large 32-bit"], ".tif")
    data = load_data(FILES, tmp_path, CPU)
    assert_loads_as_8_bit(data.train, range(3))
    assert_loads_as_8_bit(data.test, [3])


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -np.inf, 65535, -9999])
def test_outliers_do_not_decide_the_range(outlier, tmp_path):
    def encode(pixels):
        return np.float32(np.where(np.arange(64).reshape(8, 8) == 20, outlier, pixels * 16))

    write_dataset(tmp_path, encode=encode, suffix=".tif")
    write_classes(tmp_path / "train", range(20, 32), encode, ".tif")
    Image.fromarray(np.full((8, 8), outlier, np.float32)).save(tmp_path / "train/top/blank.tif")
    data = load_data(FILES, tmp_path, CPU)
    assert data.pixel_ranges == {"float32": (0, 4095)}
    assert (read_split(data.test)[0][:, 0, 2, 4] == (255 if outlier > 0 else 0)).all()


def test_the_training_range_is_stored_and_used_by_every_command(tmp_path, capsys):
    def classify_file(run, path):
        capsys.readouterr()
        classify.main([str(tmp_path / run), str(path), "--device", "cpu"])
        return capsys.readouterr().out.split("\t")[1:]

    encodings = {"8": np.uint8, "12": ENCODINGS["12-bit"]}
    for name, encode in encodings.items():
        root = write_dataset(tmp_path / f"data{name}", encode=encode)
        write_classes(root / "val", [30], lambda pixels, encode=encode: encode(pixels // 8))
        train_on_files(root, tmp_path / name)
    assert_same_weights(tmp_path / "12", tmp_path / "8")
    dim_results = [classify_file(n, tmp_path / f"data{n}/val/top/30.png") for n in encodings]
    assert dim_results[0] == dim_results[1]
    # A run with no range for the dtype takes the image's own.
    results = [classify_file("8", tmp_path / f"data{n}/val/top/08.png") for n in encodings]
    assert results[0] == results[1]
    write_classes(tmp_path / "data12/val", range(40, 44), ENCODINGS["16-bit"])
    actual, expected = (
        read_split(load_held_out(tmp_path / name, tmp_path / f"data{name}"))[0][:4]
        for name in ("12", "8")
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(("color_type", "channels"), [(2, 3), (4, 2), (6, 4)])
def test_16_bit_color_png(color_type, channels, tmp_path):
    samples = np.random.default_rng(0).integers(2**16, size=(3, 5, channels)).astype(">u2")
    chunks = [
        b"IHDR" + struct.pack(">2I5B", 5, 3, 16, color_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in samples)),
        b"IEND",
    ]
    content = b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + content)
    actual, alpha = decode_image(tmp_path / "a.png")
    assert np.array_equal(actual, samples[..., : 1 if channels == 2 else 3])
    assert alpha is None if channels == 3 else np.array_equal(alpha, samples[..., -1] >> 8)


def test_16_bit_color_ppm(tmp_path):
    samples = np.random.default_rng(0).integers(4096, size=(3, 5, 3)).astype(">u2")
    (tmp_path / "a.ppm").write_bytes(b"P6 5 3 65535\n" + samples.tobytes())
    assert np.array_equal(decode_image(tmp_path / "a.ppm")[0], samples)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i2", "<u4", ">i4", "<f2", ">f4", "<f8"])
def test_tiff_layouts(dtype, tmp_path):
    tifffile, path = pytest.importorskip("tifffile"), tmp_path / "a.tif"
    maximum = np.iinfo(dtype).max if "f" not in dtype else 1
    samples = (np.random.default_rng(0).random((4, 5, 3)) * maximum).astype(dtype)
    layouts = [
        (samples[..., 0], {}),
        (samples, {"photometric": "rgb"}),
        (np.moveaxis(samples, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}),
    ]
    for compression in (None, "zlib"):
        for array, options in layouts:
            tifffile.imwrite(path, array, byteorder=dtype[0], compression=compression, **options)
            assert np.array_equal(decode_image(path)[0], samples[..., : 3 if options else 1])


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.floats(-1e6, 1e6), st.floats(1e-3, 1e9))
def test_any_affine_encoding_keeps_order_and_contrast(offset, scale):
    samples = (offset + scale * np.linspace(0, 1, 64)).reshape(8, 8, 1)
    pixel_range = fit_pixel_range([measure_extrema(samples)], mixed_dtypes=False)
    levels = convert_to_uint8(samples, {"float64": pixel_range}).ravel().astype(int)
    assert (np.diff(levels) > 0).all() and np.ptp(levels) >= 190


def test_a_signed_8_bit_tiff_keeps_the_order_of_its_values(tmp_path):
    values = np.arange(-128, 128, dtype=np.int8).reshape(16, 16)
    pytest.importorskip("tifffile").imwrite(tmp_path / "ramp.tif", values)
    assert read_image(tmp_path / "ramp.tif", 1, 16, {}).flatten().tolist() == list(range(256))
