"""Maps samples of more than 8 bits to uint8, with one range per dtype for a whole dataset."""

import warnings
from collections.abc import Sequence

import numpy as np

# For each dtype name, the values that map to black and to white. None is format 1's conversion.
PixelRanges = dict[str, tuple[float, float]] | None
# An image's minimum and maximum, then the same without its most extreme samples.
Extrema = tuple[float, float, float, float]

_NOMINAL_MAXIMA = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_TRIMMED_SAMPLE_FRACTION = 0.0005
_TRIMMED_IMAGE_FRACTION = 0.05
_OUTLIER_DISTANCE = 2  # in widths of the trimmed range


def measure_extrema(samples: np.ndarray) -> Extrema | None:
    """Returns None for uint8, which needs no range, and if no sample is finite."""
    if samples.dtype == np.uint8 or not (values := samples[np.isfinite(samples)]).size:
        return None
    trimmed_count = samples.shape[2] + int(values.size * _TRIMMED_SAMPLE_FRACTION)
    trimmed_count = min(trimmed_count, (values.size - 1) // 2)
    ranks = [0, -1, trimmed_count, -1 - trimmed_count]
    return tuple(np.partition(values, ranks)[ranks].tolist())


def fit_pixel_range(extrema: Sequence[Extrema], *, mixed_dtypes: bool) -> tuple[float, float]:
    """Returns the range of the images' values, without outliers such as hot pixels.

    The nominal range, such as 0 to 4095, replaces it if the values nearly fill that range, or if
    `mixed_dtypes` says that brightness must be comparable with images of another dtype.
    """
    values = np.array(extrema, dtype=float)
    low = np.quantile(values[:, 2], _TRIMMED_IMAGE_FRACTION, method="lower")
    high = np.quantile(values[:, 3], 1 - _TRIMMED_IMAGE_FRACTION, method="higher")
    margin = _OUTLIER_DISTANCE * (high - low) or np.inf
    inliers = values[(low - margin <= values) & (values <= high + margin)]
    low, high = float(inliers.min()), float(inliers.max())
    nominal = next((maximum for maximum in _NOMINAL_MAXIMA if high <= maximum), np.inf)
    if low >= 0 and (high >= nominal / 4 if mixed_dtypes else high - low >= nominal * 3 / 4):
        return 0.0, float(nominal)
    return (low, high) if low < high else (min(low, 0.0), max(high, 1.0))


def convert_to_uint8(samples: np.ndarray, pixel_ranges: PixelRanges) -> np.ndarray:
    """Clips to the range of the dtype; NaN is black. A dtype with no range gets the image's own."""
    if samples.dtype == np.uint8 or (pixel_ranges is None and samples.itemsize == 1):
        return samples.view(np.uint8)
    if pixel_ranges is None:
        warnings.warn(
            f"this run began in checkpoint format 1, which does not rescale {samples.dtype} "
            "images, so they may be nearly black. A new run rescales them.",
            stacklevel=1,
        )
        if samples.dtype.kind != "f":
            return (samples >> 8).astype(np.uint8)
        pixel_ranges = {samples.dtype.name: (0, 256)}
    low, high = pixel_ranges.get(samples.dtype.name) or fit_pixel_range(
        [measure_extrema(samples) or (0, 0, 0, 0)], mixed_dtypes=True
    )
    levels = (samples.astype(float).clip(low, high) - low) * (256 / (high - low))
    return np.nan_to_num(levels).clip(max=255).astype(np.uint8)
