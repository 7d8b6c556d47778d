"""The Levenberg–Marquardt step, on a parameter vector that is a tensor or an array."""

from collections.abc import Callable
from typing import Any, NamedTuple

_MAX_ATTEMPTS = 8
_MIN_DAMPING = 1e-13


class Iterate(NamedTuple):
    parameters: Any
    loss: float
    damping: float


def take_damped_step(
    current: Iterate, solve: Callable[[float], Any], compute_loss: Callable[[Any], float]
) -> Iterate | None:
    """Increases the damping until a step reduces the loss. Returns None if no step does.

    `solve(damping)` returns the vector to subtract. The last call of `compute_loss` is on the
    returned parameters, so the caller can reuse its intermediate values.
    """
    damping = current.damping
    for attempt in range(_MAX_ATTEMPTS):
        parameters = current.parameters - solve(damping)
        loss = compute_loss(parameters)
        if loss < current.loss:  # False for NaN
            return Iterate(parameters, loss, max(damping / (2 if attempt else 6), _MIN_DAMPING))
        damping *= 3 * 2**attempt
    return None
