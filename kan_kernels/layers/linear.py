"""The edge-wise and dimension-wise linear layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..backends.plan import Plan
from ..bases import Basis
from ..functional import dimwise_kan_linear, kan_linear
from ..numerics.curves import Curves
from ..ops.linear import explain_layer, get_backend
from ..utils.operands import Operands
from .base import PARAMETER_NAMES, KANLayer
from .basis_state import get_tensors

torch.fx.wrap("kan_linear")  # symbolic tracing takes the call as a leaf
torch.fx.wrap("dimwise_kan_linear")


class _LinearKANLayer(KANLayer):
    form: str

    @property
    def backend(self) -> str:
        """The backend that a call would run on now: "triton" or "torch"."""
        return get_backend(self.basis.description, self.weight)

    def explain(self, x: Tensor) -> Plan:
        """Returns the plan that a call on x would run, without running it. It prints readably."""
        weight, amplitude, base_weight, bias = get_tensors(self, PARAMETER_NAMES)
        operands = Operands(
            x, weight, amplitude, base_weight, bias, self.mask, self.basis.tensors()
        )
        activation = self.base_activation or "silu"
        return explain_layer(self.form, self.basis.description, activation, operands)


class KANLinear(_LinearKANLayer):
    """An edge-wise KAN layer, which has a learned curve from each input to each output.

    y[o] = Σ_i Σ_m weight[o, m, i] · B_m(x[i]) + Σ_i base_weight[o, i] · activation(x[i]) + bias[o]

    Args:
        in_features: the size of each input row.
        out_features: the size of each output row.
        basis: a `Basis` object, or the name of a default one. It defines the terms B_m.
        base: the activation of the base term: "silu", "gelu", "relu", "tanh" or "identity".
            True means "silu", and False omits the base term.
        bias: whether to add a learned bias.
        device, dtype: of the parameters.

    Shape:
        - input: (*, in_features)
        - output: (*, out_features)

    Attributes:
        weight: (out_features, terms, in_features)
        base_weight: (out_features, in_features), or None
        bias: (out_features,), or None
        mask: (out_features, in_features). See `KANLayer` for it and the other attributes.

    Example:
        >>> layer = kk.KANLinear(20, 30, kk.BSpline(grid_size=10), base="gelu")
        >>> layer(torch.randn(128, 20)).shape
        torch.Size([128, 30])
    """

    form = "edgewise"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        basis: Basis | str = "bspline",
        *,
        base: bool | str = True,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, basis, base, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        weight, _, base_weight, bias = get_tensors(self, PARAMETER_NAMES)
        basis: Any = self._modules["basis"]
        return kan_linear(
            x,
            weight,
            basis.description,
            basis(x),
            base_weight=base_weight,
            bias=bias,
            mask=self._get_mask(x),
            activation=self.base_activation or "silu",
        )

    def _get_shapes(self, terms: int) -> dict[str, tuple[int, ...]]:
        edges = (self.out_features, self.in_features)
        return {"weight": (edges[0], terms, edges[1]), "base_weight": edges, "mask": edges}


class DimwiseKANLinear(_LinearKANLayer):
    """A dimension-wise KAN layer: one learned curve f[i] for each input, then a linear map.

    f[i] = Σ_m amplitude[m, i] · B_m(x[i]) + base_weight[i] · activation(x[i])
    y[o] = Σ_i weight[o, i] · f[i] + bias[o]

    Args:
        in_features, out_features, basis, base, bias, device, dtype: as in `KANLinear`.

    Shape:
        - input: (*, in_features)
        - output: (*, out_features)

    Attributes:
        weight: (out_features, in_features)
        amplitude: (terms, in_features)
        base_weight: (in_features,), or None
        bias: (out_features,), or None
        mask: (out_features, in_features). See `KANLayer` for it and the other attributes.

    Example:
        >>> layer = kk.DimwiseKANLinear(20, 30, "fourier")
        >>> layer(torch.randn(128, 20)).shape
        torch.Size([128, 30])
    """

    form = "dimwise"
    _coefficients_name = "amplitude"
    _terms_dim = 0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        basis: Basis | str = "sine",
        *,
        base: bool | str = True,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, basis, base, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        weight, amplitude, base_weight, bias = get_tensors(self, PARAMETER_NAMES)
        basis: Any = self._modules["basis"]
        return dimwise_kan_linear(
            x,
            weight,
            amplitude,
            basis.description,
            basis(x),
            base_weight=base_weight,
            bias=bias,
            mask=self._get_mask(x),
            activation=self.base_activation or "silu",
        )

    def _get_shapes(self, terms: int) -> dict[str, tuple[int, ...]]:
        edges = (self.out_features, self.in_features)
        return {
            "weight": edges,
            "amplitude": (terms, self.in_features),
            "base_weight": (self.in_features,),
            "mask": edges,
        }

    def _to_curve_layout(self, tensor: Tensor) -> Tensor:
        return tensor[None]

    def _from_curve_layout(self, tensor: Tensor) -> Tensor:
        return tensor[0]

    def _to_edge_layout(self, values: Tensor) -> Tensor:
        return values

    def _build_curves(self) -> Curves:
        return Curves(
            basis=self.basis.description,
            parameters=self.basis.tensors(),
            coefficients=self.coefficients[None],
            base_weight=None if self.base_weight is None else self.base_weight[None],
            activation=self.base_activation,
            scale=self.weight,
            mask=self.mask,
        )
