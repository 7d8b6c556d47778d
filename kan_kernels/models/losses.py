"""The losses of `KAN.fit`, each with the factors of its Gauss–Newton approximation."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

_MIN_PROBABILITY = 1e-12


class Loss(ABC):
    @abstractmethod
    def compute_mean(self, output: Tensor, y: Tensor) -> Tensor:
        """The mean over the rows."""

    @abstractmethod
    def factorize(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Residuals r (K, rows) and factors L (K, rows, outputs).

        For one row's loss and its output, the gradient is Σ_k r_k·L_k and the Hessian Σ_k L_k·L_kᵀ.
        """

    def estimate_dispersion(self, mean_loss: float, degrees_of_freedom_fraction: float) -> float:
        """The ratio of a row's loss to its negative log-likelihood."""
        return 1.0


class SquaredError(Loss):
    """The mean squared error, in units of each output's variance."""

    def __init__(self, deviation: Tensor) -> None:
        self.deviation = deviation

    def compute_mean(self, output: Tensor, y: Tensor) -> Tensor:
        return ((output - y) / self.deviation).square().mean()

    def factorize(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        root = (2 / y.shape[1]) ** 0.5
        factors = torch.diag(root / self.deviation)[:, None].expand(-1, len(y), -1)
        return ((output - y) * (root / self.deviation)).T, factors

    def estimate_dispersion(self, mean_loss: float, degrees_of_freedom_fraction: float) -> float:
        output_count = len(self.deviation)
        remaining = max(1 - degrees_of_freedom_fraction / output_count, 0.1)
        return 2 * mean_loss / remaining / output_count


class CrossEntropy(Loss):
    """y (rows, 1) holds class indices. A single output is the logit of class 1."""

    def compute_mean(self, output: Tensor, y: Tensor) -> Tensor:
        if output.shape[1] == 1:
            return functional.binary_cross_entropy_with_logits(output, y)
        return functional.cross_entropy(output, y[:, 0].long())

    def factorize(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if output.shape[1] == 1:
            probability = output.sigmoid()
            root = (probability * (1 - probability)).clamp(min=_MIN_PROBABILITY).sqrt()
            return ((probability - y) / root).T, root[None]
        probabilities = output.softmax(1).clamp(min=_MIN_PROBABILITY)
        identity, roots = torch.eye(output.shape[1]).to(output), probabilities.sqrt()
        residuals = (probabilities - identity[y[:, 0].long()]) / roots
        return residuals.T, roots.T[..., None] * (identity[:, None] - probabilities)
