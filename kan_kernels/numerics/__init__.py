"""Numerical functions on tensors."""
