"""The nn.Modules."""

from .base import KANLayer
from .feedforward import KANFeedForward
from .linear import DimwiseKANLinear, KANLinear

__all__ = ["DimwiseKANLinear", "KANFeedForward", "KANLayer", "KANLinear"]
