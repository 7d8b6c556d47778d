"""Symbolic regression on NumPy arrays. Importing a module here needs NumPy, SciPy and SymPy."""
