"""A small Vision Transformer on kan_kernels, and its training."""
