"""The structure of a KAN model, its forward pass and its stored state."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from ..bases import Basis
from ..layers import KANLinear
from ..utils.parameters import is_distributed
from ..utils.validation import MAX_FEATURES, check_size
from .block import KANBlock
from .data import convert_table

VERSION = 1
_MAX_ARITY = 64
Width = int | Sequence[Any]


class Network(nn.Module):
    """What `KAN` computes and stores. `KAN` adds the methods that work on data."""

    input_shift: Tensor
    input_scale: Tensor

    def __init__(
        self,
        widths: Sequence[Width],
        basis: Basis | str = "bspline",
        *,
        base: bool | str = "identity",
        product_arity: int = 2,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(widths, Sequence) or len(widths) < 2:
            raise ValueError(f"expected widths to list at least inputs and outputs, got {widths!r}")
        arities = [parse_width(width, product_arity) for width in widths]
        if max(arities[0]) > 1:
            raise ValueError(f"expected no product nodes among the inputs, got {widths[0]!r}")
        self.in_features, self.out_features = len(arities[0]), len(arities[-1])
        self.input_indices, self.is_fitted = list(range(self.in_features)), False
        # pykan's models select columns by index, and do not record how many there were.
        self.allows_extra_columns = False
        blocks = [
            KANBlock(KANLinear(len(a), sum(b), basis, base=base, device=device, dtype=dtype), b)
            for a, b in zip(arities, arities[1:], strict=False)
        ]
        for block in blocks if base else ():
            block.layer.weight.data.mul_(0.1)  # a nearly linear start reaches smoother minima
        self.blocks = nn.ModuleList(blocks)
        like = blocks[0].layer.weight
        self.register_buffer("input_shift", like.new_zeros(self.in_features))
        self.register_buffer("input_scale", like.new_ones(self.in_features))

    def get_blocks(self) -> list[KANBlock]:
        return list(self.blocks)  # type: ignore[arg-type]

    @property
    def layers(self) -> list[KANLinear]:
        return [block.layer for block in self.get_blocks()]

    @property
    def widths(self) -> list[Width]:
        widths: list[Width] = [len(self.input_indices)]
        for block in self.get_blocks():
            products = [arity for arity in block.arities if arity > 1]
            widths.append((block.arities.count(1), products) if products else len(block.arities))
        return widths

    def standardize(self, x: Tensor) -> Tensor:
        """The input of the first block. A float64 x is shifted before it is rounded."""
        x = (x - self.input_shift) / self.input_scale
        if self.input_indices != list(range(self.in_features)):
            x = x[..., self.input_indices]
        return x.to(self.input_shift.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if self.allows_extra_columns:
            x = x[..., : self.in_features]
        if not isinstance(x, Tensor) or x.shape[-1:] != (self.in_features,):
            actual = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"expected a tensor of shape (..., {self.in_features}), got {actual}")
        x = self.standardize(x)
        for block in self.blocks:
            x = block(x)
        return x

    def _convert_input(self, x: Any) -> Tensor:
        if self.allows_extra_columns:
            x = convert_table("x", x)[:, : self.in_features]
        return convert_table("x", x, self.in_features).to(self.input_shift.device)

    def _replace_blocks(self, blocks: Sequence[KANBlock], input_indices: Sequence[int]) -> None:
        self.blocks = nn.ModuleList(blocks).train(self.training)
        self.input_indices = list(input_indices)

    def get_extra_state(self) -> Tensor:
        """The structure as JSON in a tensor, so that formats such as safetensors can store it."""
        structure = {
            "version": VERSION,
            "in_features": self.in_features,
            "input_indices": self.input_indices,
            "arities": [block.arities for block in self.get_blocks()],
            "symbolic_edges": [block.symbolic_edges for block in self.get_blocks()],
            "is_fitted": self.is_fitted,
            "allows_extra_columns": self.allows_extra_columns,
        }
        return torch.tensor(list(json.dumps(structure).encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Resizes the blocks, which PyTorch loads afterwards, for the state of a pruned model."""
        structure = read_structure(state)
        arities, input_count = structure["arities"], len(structure["input_indices"])
        expected = (self.in_features, self.out_features, len(self.blocks))
        if (actual := (structure["in_features"], len(arities[-1]), len(arities))) != expected:
            raise ValueError(
                f"expected a state with (inputs, outputs, layers) {expected}, got {actual}"
            )
        blocks = []
        for block, nodes, edges in zip(
            self.get_blocks(), arities, structure["symbolic_edges"], strict=True
        ):
            stored = (input_count, tuple(nodes), tuple(map(tuple, edges)))
            is_equal = stored == (block.layer.in_features, block.arities, block.symbolic_edges)
            blocks.append(block if is_equal else block.make_resized(*stored))
            input_count = len(nodes)
        self._replace_blocks(blocks, structure["input_indices"])
        self.is_fitted = structure["is_fitted"]
        self.allows_extra_columns = structure["allows_extra_columns"]

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As `nn.Module.load_state_dict`, but a failure leaves the model unchanged."""
        if (
            not assign
            and not self.input_shift.is_meta
            and not is_distributed(self.layers[0].weight)
        ):
            nn.Module.load_state_dict(copy.deepcopy(self), state_dict, strict)
        return super().load_state_dict(state_dict, strict, assign)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, widths={self.widths}"


def read_structure(state: Tensor) -> dict[str, Any]:
    structure = json.loads(bytes(state.tolist()))
    if structure["version"] > VERSION:
        raise ValueError(
            f"expected a KAN state of version at most {VERSION}, got {structure['version']}: "
            "it comes from a later release of kan_kernels"
        )
    return structure


def parse_width(width: Any, product_arity: int) -> tuple[int, ...]:
    """The arity of each node, from `sums`, `(sums, products)` or `(sums, [arity, ...])`."""
    check_size("product_arity", product_arity, _MAX_ARITY, minimum=2)
    is_pair = isinstance(width, list | tuple) and len(width) == 2
    sum_count, products = width if is_pair else (width, 0)
    check_size("each width", sum_count, MAX_FEATURES, minimum=0 if products else 1)
    if isinstance(products, Integral) or not isinstance(products, Sequence):
        check_size("the number of product nodes", products, MAX_FEATURES, minimum=0)
        products = [product_arity] * int(products)
    for arity in products:
        check_size("each arity", arity, _MAX_ARITY, minimum=2)
    return (1,) * int(sum_count) + tuple(map(int, products))
