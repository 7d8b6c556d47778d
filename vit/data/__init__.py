"""The datasets. Images are uint8 until a batch is on the device."""

from .loading import Data, load_data
from .splits import Split, normalize_images

__all__ = ["Data", "Split", "load_data", "normalize_images"]
