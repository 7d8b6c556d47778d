"""Thread-local constraints on the planner."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .plan import PATHS, Constraints

_BACKENDS = ("auto", "triton", "torch")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.constraints = Constraints()


_state = _ThreadState()


def use_backend(name: str) -> AbstractContextManager[None]:
    """Runs this thread's layers on one backend. A backward pass follows its forward pass.

    Args:
        name: "triton", "torch", or "auto" for the fastest that can run.

    Example:
        >>> with use_backend("torch"):
        ...     y = layer(x)
    """
    return use_constraints(backend=name)


@contextmanager
def use_constraints(**changes: Any) -> Iterator[None]:
    """Replaces fields of this thread's `Constraints`, as in `use_constraints(path="expanded")`."""
    previous = _state.constraints
    constraints = previous._replace(**changes)
    if constraints.backend not in _BACKENDS:
        raise ValueError(
            f"expected backend to be one of {list(_BACKENDS)}, got {constraints.backend!r}"
        )
    if constraints.path not in (None, *PATHS):
        raise ValueError(f"expected path to be one of {list(PATHS)}, got {constraints.path!r}")
    _state.constraints = constraints
    try:
        yield
    finally:
        _state.constraints = previous


def get_constraints() -> Constraints:
    return _state.constraints
