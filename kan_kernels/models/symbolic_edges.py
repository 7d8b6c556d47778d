"""Edges with a closed-form function, as pykan's `fix_symbolic` makes them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

SymbolicEdge = tuple[int, int, str]  # output index, input index, function name

_EXPONENTS = {"x": 1, "1/x": -1, "sqrt": 0.5, "x^0.5": 0.5, "x^1.5": 1.5}
_EXPONENTS |= {"1/sqrt(x)": -0.5, "1/x^0.5": -0.5}
_EXPONENTS |= {f"x^{n}": n for n in range(2, 6)} | {f"1/x^{n}": -n for n in range(2, 6)}
_TORCH_NAMES = ("exp", "log", "abs", "sin", "cos", "tan", "tanh", "sgn")
# The keys are pykan's names.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: partial(torch.pow, exponent=exponent) for name, exponent in _EXPONENTS.items()},
    **{
        name: getattr(torch, name)
        for name in (*_TORCH_NAMES, "arcsin", "arccos", "arctan", "arctanh")
    },
    "gaussian": lambda x: torch.exp(-x.square()),
    "0": torch.zeros_like,
}


class SymbolicEdges(nn.Module):
    """Edge e adds c·f(a·x[input] + b) + d to its output, where (a, b, c, d) = affine[e]."""

    def __init__(self, edges: Sequence[SymbolicEdge], like: Tensor) -> None:
        super().__init__()
        self.edges = tuple((output, index, name) for output, index, name in edges)
        if unknown := [name for *_, name in edges if name not in FUNCTIONS]:
            raise ValueError(f"expected symbolic functions in {list(FUNCTIONS)}, got {unknown}")
        self.affine = nn.Parameter(like.new_zeros(len(edges), 4))

    def forward(self, x: Tensor, affine: Tensor | None = None) -> Tensor:
        """(*, in) -> (*, edges). `affine` replaces the parameter, and may have x's dimensions *."""
        a, b, c, d = (self.affine if affine is None else affine).unbind(-1)
        arguments = (a * x[..., [index for _, index, _ in self.edges]] + b).unbind(-1)
        values = [FUNCTIONS[edge[2]](z) for edge, z in zip(self.edges, arguments, strict=True)]
        return c * torch.stack(values, -1) + d

    def get_indices(self) -> tuple[Tensor, Tensor]:
        """The output index and the input index of each edge."""
        indices = torch.tensor([edge[:2] for edge in self.edges], device=self.affine.device)
        return indices[:, 0], indices[:, 1]

    def extra_repr(self) -> str:
        return ", ".join(f"{index}→{output}: {name}" for output, index, name in self.edges)
