"""Decodes an image file at its full bit depth."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF", "AVIF")
# Of 16-bit colour Pillow keeps the high bytes. The opposite byte order yields the low bytes.
_OPPOSITE_BYTE_ORDER = {
    "16B": "16L",
    "16L": "16B",
    "16N": "16B" if sys.byteorder == "little" else "16L",
}

Decoded = tuple[np.ndarray, np.ndarray | None]


def has_image_extension(path: str | Path) -> bool:
    return Image.registered_extensions().get(Path(path).suffix.lower()) in _FORMATS


def decode_image(path: str | Path) -> Decoded:
    """Returns (height, width, 1 or 3) samples in the file's dtype, and uint8 alpha or None."""
    try:
        samples, alpha = _decode_file(path)
    except Exception as error:  # on damaged input, decoders raise many unrelated types
        raise ValueError(f"cannot read the image {path}: {error}") from error
    return np.atleast_3d(samples.astype(samples.dtype.newbyteorder("="), copy=False)), alpha


def _decode_file(path: str | Path) -> Decoded:
    try:
        with Image.open(path) as file:
            file.verify()  # decoding alone ignores a PNG's checksums
    except UnidentifiedImageError:
        if Path(path).suffix.lower() not in (".tif", ".tiff"):
            raise
        return _decode_tiff(path)
    with Image.open(path) as file:
        tags, tile = getattr(file, "tag_v2", {}), next(iter(file.tile), None)
        bit_depth = max(tags.get(Tag.BitsPerSample, [8]))
        if bit_depth > 8 and len(file.getbands()) > 1 and tags.get(Tag.PlanarConfiguration) == 2:
            return _decode_tiff(path)
        if tile and tile.codec_name == "ppm" and tile.args == ("RGB", 65535):
            shape = (file.height, file.width, 3)
            return np.fromfile(path, ">u2", np.prod(shape), offset=tile.offset).reshape(shape), None
        raw_mode = _get_raw_mode(tile.args) if tile else ""
        image = ImageOps.exif_transpose(file)
    if image.mode == "L" and tags.get(Tag.SampleFormat) == (2,):  # mode L is unsigned
        return np.asarray(image).view(np.int8), None
    if image.mode.startswith(("I", "F")):
        unsigned = bit_depth == 32 and tags.get(Tag.SampleFormat, (1,)) == (1,)  # mode I is signed
        return np.asarray(image).view(np.uint32) if unsigned else np.asarray(image), None
    rgba = np.asarray(image.convert("RGBA"))
    samples = rgba[..., :3]
    if raw_mode == "LA;16B":  # its four bytes are grey high, grey low, alpha high, alpha low
        samples = samples[..., 0].astype(np.uint16) << 8 | _decode_as(path, "RGBA")[..., 1]
    elif raw_mode.startswith("RGB") and raw_mode[-3:] in _OPPOSITE_BYTE_ORDER:
        low_bytes = _decode_as(path, raw_mode[:-3] + _OPPOSITE_BYTE_ORDER[raw_mode[-3:]])
        samples = samples.astype(np.uint16) << 8 | low_bytes[..., :3]
    return samples, rgba[..., 3] if image.has_transparency_data else None


def _get_raw_mode(decoder_arguments: object) -> str:
    return str(decoder_arguments[0] if isinstance(decoder_arguments, tuple) else decoder_arguments)


def _decode_as(path: str | Path, raw_mode: str) -> np.ndarray:
    """Decodes `path` with `raw_mode` in place of the sample layout that its header declares."""
    with Image.open(path) as file:
        file.tile = [
            tile._replace(
                args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            )
            for tile in file.tile
        ]
        return np.asarray(ImageOps.exif_transpose(file))


def _decode_tiff(path: str | Path) -> Decoded:
    """Decodes the layouts that Pillow lacks: float16, float64, float colour, planar 16-bit."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        samples, axes = page.asarray(), page.axes
    samples = np.moveaxis(samples, 0, 2) if axes == "SYX" else np.atleast_3d(samples)
    if (
        axes not in ("YX", "YXS", "SYX")
        or samples.shape[2] not in (1, 3)
        or np.iscomplexobj(samples)
    ):
        raise ValueError(f"expected 1 or 3 real channels, got {samples.dtype} {samples.shape}")
    return samples, None
