"""The Triton kernels, each beside its launcher. No other package imports Triton."""
