"""The two optimisers of `KAN.fit`. A step is one update of the first, or an epoch of the second."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.least_squares import Iterate, take_damped_step
from .block import KANBlock, trace_blocks
from .importance import compute_edge_variances, compute_importances, compute_sparsity_penalty
from .jacobian import compute_normal_equations, evaluate_terms, list_parameters
from .losses import Loss
from .prior import SmoothnessPrior

_PENALTY_ROWS = 256
_PROBE_FRACTION = 0.5
_MIN_UPDATES_PER_STEP = 40


class Objective(NamedTuple):
    blocks: Sequence[KANBlock]
    loss: Loss
    sparsity: float

    def compute_loss(self, x: Tensor, y: Tensor) -> Tensor:
        return self.loss.compute_mean(trace_blocks(self.blocks, x)[-1].nodes, y)

    def compute_penalty(self, x: Tensor) -> Tensor:
        if not self.sparsity:
            return x.new_zeros(())
        trace = trace_blocks(self.blocks, x[:_PENALTY_ROWS])
        return self.sparsity * compute_sparsity_penalty(compute_importances(self.blocks, trace))


class LevenbergMarquardt:
    """Damped Gauss–Newton steps on the loss, the smoothness prior and the sparsity penalty."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.damping = objective, 0.1
        self.tensors = [tensor for block in objective.blocks for tensor in list_parameters(block)]
        self.prior = SmoothnessPrior(objective.blocks, None)

    def iterate_steps(self, x: Tensor, y: Tensor) -> Iterator[float]:
        """Yields the training loss after each step, until no step reduces the objective."""
        blocks, loss, sparsity = self.objective
        self.prior = SmoothnessPrior(blocks, self.prior)
        is_free = _flatten([torch.full_like(t, t.requires_grad) for t in self.tensors])
        vector, mean_loss, penalty = _flatten(self.tensors), math.nan, math.nan

        def compute_objective(vector: Tensor) -> float:
            nonlocal mean_loss, penalty
            self._assign(vector)
            mean_loss = float(self.objective.compute_loss(x, y))
            penalty = float(self.objective.compute_penalty(x))
            return mean_loss + penalty + float(vector @ prior_hessian @ vector) / 2

        def solve(damping: float) -> Tensor:
            factor, status = torch.linalg.cholesky_ex(_add_to_diagonal(hessian, damping))
            if status:
                return torch.full_like(vector, math.nan)
            step = torch.cholesky_solve(gradient[:, None], factor)[:, 0]
            # Geodesic acceleration: a second solve cancels the output's curvature along the step.
            self._assign(vector - _PROBE_FRACTION * step)
            probe = trace_blocks(blocks, x)[-1].nodes
            self._assign(vector)
            with torch.enable_grad():
                output = trace_blocks(blocks, x)[-1].nodes
                factors = loss.factorize(output.detach(), y)[1]
                change = (factors * (probe - output.detach())).sum(2, keepdim=True)
                product = ((factors * change).sum(0) * output).sum() / len(x)
            curvature = self._compute_gradient(product) + _PROBE_FRACTION * is_free * (
                data_hessian @ step
            )
            correction = torch.cholesky_solve(curvature[:, None], factor)[:, 0] / _PROBE_FRACTION**2
            return step + correction if correction.norm() < step.norm() else step

        prior_hessian = self.prior.compute_hessian()
        compute_objective(vector)
        while True:
            data_hessian, gradient = compute_normal_equations(blocks, loss, x, y)
            hessian, gradient = data_hessian + prior_hessian, gradient + prior_hessian @ vector
            if sparsity:
                self._add_sparsity_terms(x[:_PENALTY_ROWS], hessian, gradient)
            if not is_free.all():
                hessian = hessian * is_free * is_free[:, None] + torch.diag(1 - is_free)
                gradient = gradient * is_free
            total = mean_loss + penalty + float(vector @ prior_hessian @ vector) / 2
            current = Iterate(vector, total, self.damping)
            if (result := take_damped_step(current, solve, compute_objective)) is None:
                self._assign(vector)
                return
            vector, _, self.damping = result
            yield mean_loss
            factor, status = torch.linalg.cholesky_ex(_add_to_diagonal(hessian, 1e-13))
            if not status:
                determined = 1 - (torch.cholesky_inverse(factor) * prior_hessian).sum(1)
                determined *= is_free * (self.prior.groups > 0)
                dispersion = loss.estimate_dispersion(mean_loss, float(determined.sum()) / len(x))
                self.prior.update_strengths(vector, determined, dispersion / len(x))
                prior_hessian = self.prior.compute_hessian()

    def _assign(self, vector: Tensor) -> None:
        parts = vector.split([tensor.numel() for tensor in self.tensors])
        for tensor, part in zip(self.tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))

    def _compute_gradient(self, value: Tensor) -> Tensor:
        """The gradient as a vector, with zeros for frozen parameters."""
        trainable = [tensor for tensor in self.tensors if tensor.requires_grad]
        results = iter(torch.autograd.grad(value, trainable, materialize_grads=True))
        return _flatten([next(results) if t.requires_grad else 0 * t for t in self.tensors])

    def _add_sparsity_terms(self, x: Tensor, hessian: Tensor, gradient: Tensor) -> None:
        """The penalty's gradient, and the Hessian of its tangent in the edges' variances."""
        blocks = self.objective.blocks
        with torch.enable_grad():
            trace = trace_blocks(blocks, x.detach().requires_grad_())
            variances = compute_edge_variances(blocks, trace)
            importances = compute_importances(blocks, trace, variances)
            penalty = self.objective.sparsity * compute_sparsity_penalty(importances)
        slopes = torch.autograd.grad(penalty, variances, retain_graph=True)
        gradient += self._compute_gradient(penalty)
        for depth, (block, edges) in enumerate(zip(blocks, self.prior.edge_indices, strict=True)):
            inputs = trace[depth].inputs.detach()
            base = block.apply_base_activation(inputs).T[None]
            terms = torch.cat([evaluate_terms(block, inputs), base])[: edges.shape[2]]
            centered = (terms - terms.mean(2, keepdim=True)).transpose(0, 1)
            weights = (2 / len(x) * slopes[depth] * block.layer.mask)[..., None, None]
            hessian[edges[..., None], edges[..., None, :]] += weights * (centered @ centered.mT)


class MinibatchAdamW:
    """AdamW, whose learning rate halves after each step that does not reduce the loss."""

    def __init__(self, objective: Objective, generator: torch.Generator) -> None:
        self.objective, self.generator = objective, generator
        self.learning_rate = 1e-2

    def iterate_steps(self, x: Tensor, y: Tensor) -> Iterator[float]:
        groups = [
            # A wide layer adds many edges, so each has to move less.
            {
                "params": [p for p in block.parameters() if p.requires_grad],
                "lr": self.learning_rate * min(1, 4 / math.sqrt(block.layer.in_features)),
            }
            for block in self.objective.blocks
        ]
        optimizer = torch.optim.AdamW(groups, weight_decay=0.05)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=0.02
        )
        self.learning_rate /= 2  # for the next grid, which starts from a fitted model
        batch_count = math.ceil(len(x) / min(max(len(x) // 200, 128), 1024))
        while True:
            losses = []
            for _ in range(math.ceil(_MIN_UPDATES_PER_STEP / batch_count)):
                order = torch.randperm(len(x), generator=self.generator, device="cpu")
                for rows in order.to(x.device).tensor_split(batch_count):
                    with torch.enable_grad():
                        loss = self.objective.compute_loss(x[rows], y[rows])
                        (loss + self.objective.compute_penalty(x[rows])).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    losses.append(loss.detach())
            mean_loss = float(torch.stack(losses).mean())
            scheduler.step(mean_loss)
            yield mean_loss


def _add_to_diagonal(matrix: Tensor, value: float) -> Tensor:
    result = matrix.clone()
    result.diagonal().add_(value)
    return result


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
