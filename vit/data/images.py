"""Reads an image file as a model input, or as the record that describes it."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .decoding import decode_image
from .pixel_ranges import Extrema, PixelRanges, convert_to_uint8, measure_extrema


class ImageRecord(NamedTuple):
    path: str
    digest: int
    dtype: str
    extrema: Extrema | None


def read_image(path: str | Path, channels: int, size: int, pixel_ranges: PixelRanges) -> Tensor:
    """Returns uint8 (channels, size, size): EXIF-rotated, composited on white, centre-cropped."""
    samples, alpha = decode_image(path)
    pixels = convert_to_uint8(samples, pixel_ranges)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if alpha is not None:
        image = image.convert("RGBA")
        image.putalpha(Image.fromarray(alpha))
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (size, size))
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def scan_image(path: str) -> ImageRecord:
    samples, alpha = decode_image(path)
    alpha_planes = [] if alpha is None or alpha.min() == 255 else [alpha]
    digest = compute_digest(np.dstack([samples, *alpha_planes]))
    return ImageRecord(path, digest, samples.dtype.name, measure_extrema(samples))


def compute_digest(samples: np.ndarray) -> int:
    """Returns an int64 hash of the shape and the samples. Checkpoints store it."""
    content = str(samples.shape).encode() + samples.tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)
