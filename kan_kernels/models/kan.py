"""The KAN model's public methods."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from ..bases import Basis
from ..interop.conversion import MODEL_CONVERTERS
from ..utils.validation import MAX_TERMS, check_size, check_threshold
from . import fitting, pykan, storage
from .adaptation import fit_scales
from .block import trace_blocks
from .data import check_row_counts, compute_moments, convert_table, get_feature_names, split_rows
from .extras import require_extra
from .fitting import History
from .importance import compute_importances, compute_sparsity_penalty
from .losses import CrossEntropy, Loss, SquaredError
from .network import Network, Width
from .optimizers import Objective
from .pruning import prune_blocks

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class KAN(Network):
    """A Kolmogorov–Arnold network that fits a table, prunes itself and converts to a formula.

    Args:
        widths: the number of nodes in each layer, from the inputs to the outputs. An entry
            `(sums, products)` has product nodes too, and `(sums, [2, 3])` gives each one's arity.
        basis: the basis of every layer. `fit` refines the grid of a `BSpline`.
        base: the base activation, as in `KANLinear`. Only this term extrapolates.
        product_arity: the number of factors in a product node.

    Shape:
        - input: (*, in_features), in the original units
        - output: (*, out_features), in the original units

    Attributes:
        layers: the `KANLinear` layers.
        widths: the current widths, which `prune` reduces.
        input_indices: the columns of the input that the first layer reads.

    Example:
        >>> x = torch.rand(1000, 2) * 2 - 1
        >>> model = kk.KAN([2, 5, 1])
        >>> history = model.fit(x, x[:, 0] * x[:, 1])
        >>> model(x).shape
        torch.Size([1000, 1])
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def fit(
        self,
        x: Any,
        y: Any,
        *,
        loss: str = "mse",
        sparsity: float = 0.0,
        method: str = "auto",
        steps_per_grid: int = 50,
        max_grid_size: int | None = None,
        validation_fraction: float = 0.2,
        seed: int = 0,
        progress: bool = True,
    ) -> History:
        """Fits the model, starting from its current parameters. The first call standardises.

        Args:
            x: a tensor, array or data frame of shape (rows, in_features).
            y: targets of shape (rows, out_features) or (rows,), or class indices.
            loss: "mse", or "cross_entropy" on logits. One output is the logit of class 1.
            sparsity: the factor of `regularization_loss`. Use about 1e-3 before `prune`.
            method: "lm" (Levenberg–Marquardt), "adamw", or "auto" to choose by size.
            steps_per_grid: the limit on Levenberg–Marquardt steps or AdamW epochs on one grid.
            max_grid_size: the grid doubles up to this size while the held-out loss improves.
                None chooses by the size of the model.
            validation_fraction: the fraction of rows that decides when to stop.
            seed: of the split and the minibatches.
            progress: whether to show a progress bar, if tqdm is installed.

        Returns:
            The lists "train_loss", "validation_loss" and "grid_size", with an entry for each step.
            A squared error is relative to the variance of y.
        """
        x = self._convert_input(x)
        y = convert_table("y", y, self.out_features if loss == "mse" else 1).to(x.device)
        check_row_counts(x, y)
        is_lm = self._check_fit_options(len(x), sparsity, method, steps_per_grid, max_grid_size)
        generator = torch.Generator().manual_seed(seed)
        splits = split_rows(len(x), validation_fraction, generator)
        # The model itself changes only at the end, so a failure leaves it intact.
        model = copy.deepcopy(self)
        if not model.is_fitted:
            fit_scales(model, x, y if loss == "mse" else None)
        dtype = torch.float64 if is_lm or self.input_shift.dtype == torch.float64 else torch.float32
        x, y = model.to(dtype).standardize(x), y.to(dtype)
        objective = Objective(model.get_blocks(), self._make_loss(loss, y), sparsity)
        if not objective.compute_loss(x, y).isfinite():
            raise ValueError("expected a finite loss before fitting, got NaN or inf")
        tables = tuple((x[rows], y[rows]) for rows in splits)
        with _show_progress(progress) as report:
            trainer = fitting.Trainer(objective, is_lm, tables, generator, report)
            try:
                trainer.run(steps_per_grid, max_grid_size, allows_restarts=not self.is_fitted)
            except KeyboardInterrupt:
                trainer.restore_best()
                self.load_state_dict(model.state_dict())
                raise
        self.load_state_dict(model.state_dict())
        return trainer.history

    def _check_fit_options(
        self, row_count: int, sparsity: float, method: str, step_count: int, grid_size: int | None
    ) -> bool:
        """Returns whether to use Levenberg–Marquardt."""
        if not 0 <= sparsity < math.inf:
            raise ValueError(f"expected a finite sparsity of at least 0, got {sparsity}")
        if method not in fitting.METHODS:
            raise ValueError(f"expected method to be one of {fitting.METHODS}, got {method!r}")
        check_size("steps_per_grid", step_count, 10**9)
        check_size("max_grid_size", 1 if grid_size is None else grid_size, MAX_TERMS - 5)
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise ValueError("expected a parameter that requires a gradient, found none")
        count, limit = fitting.count_parameters(self.get_blocks()), fitting.MAX_LM_PARAMETERS
        if method == "lm" and count > limit:
            raise ValueError(
                f"expected at most {limit:,} parameters for method 'lm', got {count:,}"
            )
        is_small = fitting.is_small_problem(self.get_blocks(), row_count)
        return method == "lm" or (method == "auto" and is_small)

    def _make_loss(self, name: str, y: Tensor) -> Loss:
        if name == "mse":
            deviation = compute_moments(y)[1].to(y)
            return SquaredError(torch.where(deviation > 0, deviation, 1))
        if name != "cross_entropy":
            raise ValueError(f"expected loss to be 'mse' or 'cross_entropy', got {name!r}")
        class_count = max(self.out_features, 2)
        if len(invalid := y[(y != y.round()) | (y < 0) | (y >= class_count)]):
            raise ValueError(
                f"expected class indices from 0 to {class_count - 1}, got {invalid[0]:g}"
            )
        return CrossEntropy()

    @torch.no_grad()
    def predict(self, x: Any) -> Any:
        """The output (rows, out_features), as an array unless x is a tensor."""
        output = self(self._convert_input(x))
        if isinstance(x, Tensor):
            return output
        return output.cpu().to(torch.promote_types(output.dtype, torch.float32)).numpy()

    def regularization_loss(self, x: Tensor) -> Tensor:
        """The sparsity penalty: the sum of the square roots of `edge_importances(x)`."""
        return compute_sparsity_penalty(self._compute_importances(x))

    @torch.no_grad()
    def edge_importances(self, x: Any) -> list[Tensor]:
        """For each layer, the fraction of the output's deviation over x that each edge carries."""
        return self._compute_importances(x)

    @torch.no_grad()
    def feature_importances(self, x: Any) -> Tensor:
        """The importance of each column of x, (in_features,). The total is 1 unless all are 0."""
        importances = torch.zeros_like(self.input_shift)
        importances[self.input_indices] = self._compute_importances(x)[0].sum(0)
        return importances / importances.sum().clamp(min=torch.finfo(importances.dtype).tiny)

    def _compute_importances(self, x: Any) -> list[Tensor]:
        blocks = self.get_blocks()
        return compute_importances(blocks, trace_blocks(blocks, self._convert_sample(x)))

    def _convert_sample(self, x: Any) -> Tensor:
        x = self._convert_input(x)
        check_row_counts(x, x)
        return self.standardize(x)

    def prune(self, x: Any, threshold: float = 0.01) -> Self:
        """Replaces each edge with an importance below `threshold` by its mean over x, in place.

        Nodes and inputs that are left without an edge are removed, so the layers are new and
        smaller. The model still takes all the original columns. Returns the model.
        """
        check_threshold(threshold)
        blocks, columns = prune_blocks(self.get_blocks(), self._convert_sample(x), threshold)
        self._replace_blocks(blocks, [self.input_indices[column] for column in columns])
        return self

    def to_symbolic(
        self,
        x: Any,
        y: Any = None,
        *,
        feature_names: Sequence[str] | None = None,
        extra_functions: Sequence[Callable] = (),
        tolerance: float = 0.05,
    ) -> Any:
        """Matches each edge to a·f(b·x + c) + d, refits all constants, and simplifies.

        Args:
            x: rows that cover the range in which the formula should hold.
            y: the targets to refit the constants to. None uses the model's output.
            feature_names: the names of the symbols. None uses a data frame's columns, or x0, x1, …
            extra_functions: more choices of f, as SymPy functions of one argument.
            tolerance: the largest accepted RMS error, relative to the standard deviation.

        Returns:
            A SymPy expression in the original units, or a list with one for each output.

        Raises:
            FormulaNotFoundError: if the error exceeds `tolerance`.
        """
        require_extra("formulas", "KAN.to_symbolic")
        from .symbolic import convert_to_formulas

        names = get_feature_names(x, feature_names, self.in_features)
        x = self._convert_input(x)
        y = None if y is None else convert_table("y", y, self.out_features)
        check_row_counts(x, x if y is None else y)
        formulas = convert_to_formulas(self, x, y, names, tuple(extra_functions), tolerance)
        return formulas[0] if self.out_features == 1 else formulas

    def _plot_network(self, x: Any, most: int) -> Figure:
        from .diagram import draw_network

        names = get_feature_names(x, None, self.in_features)
        return draw_network(self, None if x is None else self._convert_sample(x), most, names)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the whole model, for `KAN.load`."""
        storage.save_model(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """Reads a file of `save` onto the CPU. It runs no code from the file."""
        return storage.load_model(cls, path)

    @classmethod
    def from_pykan(cls, source: Any) -> Self:
        """Converts a pykan model with its node scales, product nodes and symbolic edges.

        Args:
            source: the live model, the path given to its `saveckpt`, or its `state_dict`. A state
                alone has to be free of symbolic edges and products, and SiLU is assumed.
        """
        return pykan.import_pykan(cls, source)


MODEL_CONVERTERS.append((pykan.is_pykan_model, KAN.from_pykan))


def make_seeded_model(widths: Sequence[Width], basis: Basis | str, seed: int) -> KAN:
    """A float64 model on the CPU, built without advancing the caller's generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return KAN(widths, basis, device="cpu", dtype=torch.float64)


@contextmanager
def _show_progress(is_enabled: bool) -> Iterator[Callable[[History], None]]:
    if not is_enabled or not find_spec("tqdm"):
        yield lambda history: None
        return
    from tqdm.auto import tqdm

    def report(history: History) -> None:
        bar.set_postfix({name: values[-1] for name, values in history.items()}, refresh=False)
        bar.update()

    with tqdm(desc="fit", unit=" steps") as bar:
        yield report
