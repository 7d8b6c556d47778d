"""The KAN model, its fitting and pruning, formulas, and the scikit-learn estimators."""
