"""The schedule of `KAN.fit`: grid updates, refinement and early stopping."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..bases import BSpline
from .adaptation import adapt_blocks, move_trends_to_base
from .block import KANBlock
from .optimizers import LevenbergMarquardt, MinibatchAdamW, Objective

History = dict[str, list[float]]
METHODS = ("auto", "lm", "adamw")
MAX_LM_PARAMETERS = 8000
_AUTO_LM_PARAMETERS = 1600
_AUTO_LM_OPERATIONS = 6e9  # for one Gauss–Newton matrix
_STALLED_STEP_LIMIT = 5
_MIN_IMPROVEMENT = 0.02
_FINAL_STEP_COUNT = 4
_MAX_RESTARTS = 3
_MAX_RESTART_PARAMETERS = 300
_RESTART_LOSS = 0.01
_MIN_LOSS = 1e-14  # the rounding error of float32


def count_parameters(blocks: Sequence[KANBlock]) -> int:
    return sum(parameter.numel() for block in blocks for parameter in block.parameters())


def is_small_problem(blocks: Sequence[KANBlock], row_count: int, growth: float = 1) -> bool:
    """Whether Levenberg–Marquardt is fast with `growth` times the parameters."""
    count = growth * count_parameters(blocks)
    operations = row_count * len(blocks[-1].arities) * count**2
    return count <= _AUTO_LM_PARAMETERS and operations <= _AUTO_LM_OPERATIONS


class Trainer:
    """Fits blocks in place, and remembers the state with the lowest held-out loss."""

    def __init__(
        self,
        objective: Objective,
        is_lm: bool,
        splits: tuple[tuple[Tensor, Tensor], ...],
        generator: torch.Generator,
        report: Callable[[History], None],
    ) -> None:
        self.objective, self.blocks, self.is_lm = objective, objective.blocks, is_lm
        self.generator, self.report, (self.training, validation) = generator, report, splits
        self.validation = validation if len(validation[0]) else self.training
        self.x, self.y = map(torch.cat, zip(*splits, strict=True))
        self.history: History = {"train_loss": [], "validation_loss": [], "grid_size": []}
        self.best_score, self.best_states = math.inf, self._copy_states()
        self.best_optimizer = self.optimizer = self._make_optimizer()

    def run(self, steps_per_grid: int, max_grid_size: int | None, allows_restarts: bool) -> None:
        initial_states = self.best_states
        self._fit_first_grid(steps_per_grid)
        is_narrow = (
            len(self.blocks) > 1 and count_parameters(self.blocks) <= _MAX_RESTART_PARAMETERS
        )
        if allows_restarts and self.is_lm and is_narrow:
            self._restart(initial_states, steps_per_grid)
        is_improving = True
        while self._can_refine(max_grid_size, is_improving):
            previous_score, previous_best = self.best_score, (self.best_states, self.best_optimizer)
            # A curve that the coarse grid misses entirely may need several doublings.
            is_unresolved = self.is_lm and previous_score > 0.3
            if not is_unresolved:
                self.restore_best()
            self._run_stage(2, math.ceil(0.4 * steps_per_grid) if self.is_lm else steps_per_grid)
            is_improving = self.best_score < 0.85 * previous_score
            if self.best_score > 0.93 * previous_score:  # a gain this small is likely to be chance
                self.best_score = previous_score
                self.best_states, self.best_optimizer = previous_best
                if not is_unresolved:
                    break
        self.restore_best()
        if self.is_lm and self.validation is not self.training:
            # With the prior against overfitting, the held-out rows can be used too.
            steps = self.optimizer.iterate_steps(self.x, self.y)
            for _ in itertools.islice(steps, min(_FINAL_STEP_COUNT, steps_per_grid)):
                self.best_states = self._copy_states()
        move_trends_to_base(self.blocks, self.x)

    def _make_optimizer(self) -> LevenbergMarquardt | MinibatchAdamW:
        if self.is_lm:
            return LevenbergMarquardt(self.objective)
        return MinibatchAdamW(self.objective, self.generator)

    def _fit_first_grid(self, step_count: int) -> float:
        """Hidden nodes move most at first, so their grid is updated several times."""
        for count in (step_count // 5, 2 * step_count // 5) if len(self.blocks) > 1 else ():
            count = count if self.is_lm else min(count, 1)
            self._run_stage(1, count)
            step_count -= count
        return self._run_stage(1, step_count)

    def _restart(self, initial_states: list[dict[str, Tensor]], step_count: int) -> None:
        """A narrow network has poor local minima. Two equal results indicate the noise level."""
        for _ in range(_MAX_RESTARTS):
            previous_score = self.best_score
            if previous_score < _RESTART_LOSS:
                break
            self._load_states(initial_states)
            for block in self.blocks:
                for weight in (block.layer.weight, block.layer.base_weight):
                    if weight is not None and weight.requires_grad:
                        factors = torch.randn(weight.shape, generator=self.generator, device="cpu")
                        weight.mul_(factors.to(weight))
            self.optimizer = self._make_optimizer()
            score = self._fit_first_grid(step_count)
            if abs(score - previous_score) < 0.05 * previous_score:
                break
        self.restore_best()

    def restore_best(self) -> None:
        self._load_states(self.best_states)
        self.optimizer = copy.copy(self.best_optimizer)

    def _load_states(self, states: list[dict[str, Tensor]]) -> None:
        for block, state in zip(self.blocks, states, strict=True):
            block.load_state_dict(state)

    def _copy_states(self) -> list[dict[str, Tensor]]:
        return [{k: v.clone() for k, v in block.state_dict().items()} for block in self.blocks]

    def _get_grid_size(self) -> int:
        bases = [block.layer.basis.description for block in self.blocks]
        return max(basis.grid_size if isinstance(basis, BSpline) else 0 for basis in bases)

    def _can_refine(self, max_grid_size: int | None, is_improving: bool) -> bool:
        grid_size, count = 2 * self._get_grid_size(), 2 * count_parameters(self.blocks)
        if not any(block.layer.weight.requires_grad for block in self.blocks):
            return False
        is_cheap = count <= 250 and grid_size <= 40
        if not grid_size or self.best_score < _MIN_LOSS or not (is_improving or is_cheap):
            return False
        if self.is_lm:
            limit = 320 if count <= 450 else 20 * is_small_problem(self.blocks, len(self.x), 1.7)
        else:
            limit = 20
        has_rows = count <= len(self.x) * len(self.blocks[-1].arities)
        return has_rows and grid_size <= (max_grid_size or limit)

    def _run_stage(self, grid_multiplier: int, step_count: int) -> float:
        """Returns the stage's best score, to within the minimum improvement."""
        adapt_blocks(self.blocks, self.x, grid_multiplier)
        stalled_count, reference = 0, math.inf
        self._evaluate()
        for train_loss in itertools.islice(
            self.optimizer.iterate_steps(*self.training), step_count
        ):
            validation_loss, score = self._evaluate()
            values = (train_loss, validation_loss, self._get_grid_size())
            for column, value in zip(self.history.values(), values, strict=True):
                column.append(value)
            self.report(self.history)
            stalled_count += 1
            if score < (1 - _MIN_IMPROVEMENT) * reference:
                stalled_count, reference = 0, score
            if stalled_count == _STALLED_STEP_LIMIT or not train_loss > _MIN_LOSS:
                break
        return reference

    def _evaluate(self) -> tuple[float, float]:
        loss = float(self.objective.compute_loss(*self.validation))
        score = loss + float(self.objective.compute_penalty(self.training[0]))
        if score < self.best_score:
            self.best_score, self.best_states = score, self._copy_states()
            self.best_optimizer = copy.copy(self.optimizer)
        return loss, score
