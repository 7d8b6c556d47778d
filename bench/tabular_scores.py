"""Five-fold cross-validated scores of the estimators, with default settings, beside scikit-learn's.

The score is R² for regression and accuracy for classification.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn import datasets, ensemble, linear_model, neural_network
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kan_kernels as kk
import measure

REGRESSION = {
    "diabetes": partial(datasets.load_diabetes, return_X_y=True, scaled=False),
    "linear": partial(datasets.make_regression, 500, 10, noise=50, random_state=0),
    "friedman1": partial(datasets.make_friedman1, 1000, noise=1, random_state=0),
    "friedman3": partial(datasets.make_friedman3, 1000, noise=0.1, random_state=0),
}
CLASSIFICATION = {
    **{
        name: partial(getattr(datasets, f"load_{name}"), return_X_y=True)
        for name in ("iris", "wine", "breast_cancer", "digits")
    },
    "moons": partial(datasets.make_moons, 500, noise=0.2, random_state=0),
}


def build_estimators(is_regression: bool) -> dict[str, Any]:
    suffix = "Regressor" if is_regression else "Classifier"
    mlp = getattr(neural_network, f"MLP{suffix}")(max_iter=500, random_state=0)
    linear = linear_model.RidgeCV() if is_regression else linear_model.LogisticRegression()
    if is_regression:
        mlp = TransformedTargetRegressor(mlp, transformer=StandardScaler())
    return {
        "kan": getattr(kk, f"KAN{suffix}")(random_state=0),
        "linear": make_pipeline(StandardScaler(), linear),
        "mlp": make_pipeline(StandardScaler(), mlp),
        "boosting": getattr(ensemble, f"HistGradientBoosting{suffix}")(random_state=0),
    }


def main() -> None:
    loaders, models = REGRESSION | CLASSIFICATION, list(build_estimators(True))
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--datasets", nargs="+", choices=loaders, default=list(loaders))
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in arguments.datasets:
        x, y = loaders[name]()
        folds = (KFold if name in REGRESSION else StratifiedKFold)(5, shuffle=True, random_state=0)
        for model in arguments.models:
            start = time.process_time()
            estimator = build_estimators(name in REGRESSION)[model]
            score = cross_val_score(estimator, x, y, cv=folds, error_score="raise").mean()
            seconds = (time.process_time() - start) / 5
            rows.append({"dataset": name, "model": model, "score": round(score, 4)})
            rows[-1]["cpu_seconds_per_fit"] = round(seconds, 2)
            print(f"{name:14} {model:9} {score:.3f} in {seconds:.1f} s a fit", flush=True)
    if arguments.output:
        environment = measure.get_environment(torch.device("cpu"))
        measure.save_rows(arguments.output, [row | environment for row in rows])


if __name__ == "__main__":
    main()
