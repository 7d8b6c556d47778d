"""Validation, size limits, operand records and the private names of PyTorch."""
