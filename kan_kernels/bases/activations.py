"""The activations of the base term."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_aten = torch.ops.aten


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]  # x -> a new tensor
    backward: Callable[[Tensor, Tensor], Tensor]  # (grad, x) -> a new tensor
    is_smooth: bool = True  # whether autograd links its derivative of every order to x


ACTIVATIONS = {
    "silu": Activation(functional.silu, _aten.silu_backward.default),
    "gelu": Activation(functional.gelu, _aten.gelu_backward.default),
    "relu": Activation(
        torch.relu, lambda grad, x: _aten.threshold_backward.default(grad, x, 0), False
    ),
    "tanh": Activation(torch.tanh, lambda grad, x: _aten.tanh_backward.default(grad, x.tanh())),
    "identity": Activation(torch.clone, lambda grad, x: grad.clone(), False),
}
