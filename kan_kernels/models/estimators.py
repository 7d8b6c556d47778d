"""scikit-learn estimators on the KAN model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ..bases import Basis, Chebyshev
from .data import MIN_ROW_COUNT
from .fitting import is_small_problem
from .kan import KAN, make_seeded_model
from .network import Width

_MIN_ROWS_FOR_HIDDEN_LAYER = 100
_LOSS_RATIO = 0.9  # a smaller gain on the held-out rows is likely to be chance


class _KANEstimator(BaseEstimator):
    def __init__(
        self,
        hidden_widths: Sequence[Width] | None = None,
        *,
        basis: Basis | str = "bspline",
        sparsity: float = 0.0,
        steps_per_grid: int = 50,
        max_grid_size: int | None = None,
        validation_fraction: float = 0.2,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.hidden_widths, self.basis, self.sparsity = hidden_widths, basis, sparsity
        self.steps_per_grid, self.max_grid_size = steps_per_grid, max_grid_size
        self.validation_fraction = validation_fraction
        self.random_state, self.verbose = random_state, verbose

    def _iterate_models(self, x: np.ndarray, output_count: int, seed: int) -> Iterator[KAN]:
        """The candidates, from the simplest."""
        if not isinstance(self.hidden_widths, list | tuple | None):
            raise ValueError(
                f"expected a list or None as hidden_widths, got {self.hidden_widths!r}"
            )
        row_count, input_count = x.shape
        model = make_seeded_model(
            [input_count, *(self.hidden_widths or ()), output_count], self.basis, seed
        )
        if self.hidden_widths is None and not is_small_problem(model.get_blocks(), row_count):
            # AdamW has no prior that makes curves linear. A constant basis leaves the base term.
            yield make_seeded_model([input_count, output_count], Chebyshev(0), seed)
        yield model
        if self.hidden_widths is None and row_count >= _MIN_ROWS_FOR_HIDDEN_LAYER:
            width = min(max(4, 2 * output_count, input_count // 4), 32)
            yield make_seeded_model([input_count, width, output_count], self.basis, seed)

    def _fit_model(self, x: np.ndarray, y: np.ndarray, output_count: int, loss: str) -> Self:
        seed = int(check_random_state(self.random_state).randint(2**31))
        names = ("sparsity", "steps_per_grid", "max_grid_size", "validation_fraction")
        options = {name: getattr(self, name) for name in names}
        best_loss = np.inf
        for model in self._iterate_models(x, output_count, seed):
            history = model.fit(x, y, loss=loss, seed=seed, progress=self.verbose, **options)
            validation_loss = min(history["validation_loss"], default=0)
            if validation_loss < _LOSS_RATIO * best_loss:
                self.model_, self.history_, best_loss = model, history, validation_loss
            if best_loss < 1e-8:
                break
        self.feature_importances_ = self.model_.feature_importances(x).numpy()
        return self

    def _compute_output(self, x: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        return self.model_.predict(validate_data(self, x, reset=False, dtype=np.float64))


class KANRegressor(RegressorMixin, MultiOutputMixin, _KANEstimator):
    """A scikit-learn regressor that takes raw features.

    Args:
        hidden_widths: the hidden entries of the `widths` of `KAN`. [] is an additive model. None
            fits that and a model with one hidden layer, and chooses by the held-out loss. On a
            large table a linear model competes too.
        basis: as in `KAN`.
        sparsity, steps_per_grid, max_grid_size, validation_fraction: as in `KAN.fit`.
        random_state: of the initial weights, the split and the minibatches.
        verbose: whether to show progress.

    Attributes:
        model_: the fitted `KAN`, in float64.
        history_: what its `fit` returned.
        feature_importances_: its `feature_importances` on the training rows.

    Example:
        >>> x, y = sklearn.datasets.load_diabetes(return_X_y=True, scaled=False)
        >>> kk.KANRegressor(random_state=0).fit(x, y).predict(x).shape
        (442,)
    """

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(
            self,
            X,
            y,
            dtype=np.float64,
            multi_output=True,
            y_numeric=True,
            ensure_min_samples=MIN_ROW_COUNT,
        )
        self._target_shape = y.shape[1:]
        return self._fit_model(x, y, y[0].size, "mse")

    def predict(self, X: Any) -> np.ndarray:
        return self._compute_output(X).reshape(-1, *self._target_shape)


class KANClassifier(ClassifierMixin, _KANEstimator):
    """A scikit-learn classifier that takes raw features, with the arguments of `KANRegressor`.

    Attributes:
        classes_: the labels, in the order of the columns of `predict_proba`.
        model_, history_, feature_importances_: as in `KANRegressor`. The model gives logits, and
            for two classes only that of the second.

    Example:
        >>> x, y = sklearn.datasets.load_wine(return_X_y=True)
        >>> kk.KANClassifier(random_state=0).fit(x, y).predict_proba(x).shape
        (178, 3)
    """

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=MIN_ROW_COUNT)
        check_classification_targets(y)
        classes, indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"expected at least 2 classes in y, got 1 class: {classes[0]!r}")
        self._fit_model(x, indices, len(classes) if len(classes) > 2 else 1, "cross_entropy")
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        logits = self._compute_output(X)
        return softmax(np.c_[np.zeros(len(logits)), logits] if logits.shape[1] == 1 else logits, 1)

    def predict(self, X: Any) -> np.ndarray:
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]
