import numpy as np
import pytest
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import kan_kernels as kk
from support import run_python


@pytest.mark.parametrize("name", ["KANRegressor", "KANClassifier"])
def test_scikit_learn_checks(name):
    check_estimator(getattr(kk, name)([], steps_per_grid=3, max_grid_size=5), on_skip=None)


@pytest.mark.parametrize(
    ("table", "min_gain"),
    [
        (datasets.load_diabetes(return_X_y=True, scaled=False, as_frame=True), -0.03),
        (datasets.make_friedman1(400, 5, noise=0.5, random_state=0), 0.15),
    ],
    ids=["diabetes", "friedman1"],
)
def test_regressor_against_a_linear_model(table, min_gain):
    train_x, test_x, train_y, test_y = train_test_split(*table, random_state=0)
    scores = [
        estimator.fit(train_x, train_y).score(test_x, test_y)
        for estimator in (
            kk.KANRegressor(random_state=0),
            make_pipeline(StandardScaler(), RidgeCV()),
        )
    ]
    assert scores[0] - scores[1] > min_gain


def test_classifier_separates_an_interaction_with_string_labels():
    x = np.random.default_rng(0).normal(size=(400, 2))
    y = np.where(x[:, 0] * x[:, 1] > 0, "same", "opposite")
    train_x, test_x, train_y, test_y = train_test_split(1000 * x + 5000, y, random_state=0)
    classifier = kk.KANClassifier(random_state=0, steps_per_grid=20).fit(train_x, train_y)
    assert classifier.score(test_x, test_y) > 0.9
    assert LogisticRegression().fit(train_x / 1000, train_y).score(test_x / 1000, test_y) < 0.7


def test_torch_alone_suffices_and_missing_extras_are_named():
    code = """
import sys
sys.modules.update(dict.fromkeys(["numpy", "scipy", "sympy", "sklearn", "tqdm", "matplotlib"]))
from kan_kernels import *
import kan_kernels as kk, torch
x = torch.rand(20, 1)
model = KAN([1, 1])
model.fit(x, x)
for use in (lambda: kk.KANRegressor, lambda: find_formula(x, x), lambda: model.to_symbolic(x)):
    try:
        use()
    except ImportError as error:
        print(error)
"""
    output = run_python("-c", code).stdout
    assert output.count("kan_kernels[sklearn]") == 1 and output.count("kan_kernels[formulas]") == 2
