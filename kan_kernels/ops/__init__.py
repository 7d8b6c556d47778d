"""Custom operators and autograd Functions."""
