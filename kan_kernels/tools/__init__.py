"""Functions on modules."""
