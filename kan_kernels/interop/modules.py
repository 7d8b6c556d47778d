"""Modules for converted layers whose parameters a plain `KANLinear` cannot hold."""

from typing import Any

import torch
from torch import Tensor, nn

from ..bases.activations import ACTIVATIONS
from ..functional import kan_linear
from ..layers import KANLinear
from ..layers.huggingface import is_loaded_by_transformers
from ..numerics.curves import Curves

torch.fx.wrap("kan_linear")


class ScaledKANLinear(KANLinear):
    """efficient-kan's layer: a `KANLinear` whose terms have a learned factor on each edge.

    The factor stays separate, so gradients and `regularization_loss`, which ignores it, equal
    those of that library. Arguments and shapes are those of `KANLinear`.

    Attributes:
        spline_scaler: (out_features, in_features). It multiplies `weight`, not `base_weight`.
    """

    _optional_in_format_1 = ("mask", "spline_scaler")  # format 1 stored the product in `weight`

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.spline_scaler = nn.Parameter(self.weight.new_ones(self.mask.shape))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if not is_loaded_by_transformers(self.spline_scaler):
            nn.init.ones_(self.spline_scaler)

    def forward(self, x: Tensor) -> Tensor:
        return kan_linear(
            x,
            self.weight * self.spline_scaler[:, None],
            self.basis.description,
            self.basis(x),
            base_weight=self.base_weight,
            bias=self.bias,
            mask=self._get_mask(x),
            activation=self.base_activation or "silu",
        )

    def _get_curves(self) -> Curves:
        curves = super()._get_curves()
        return curves._replace(coefficients=curves.coefficients * self.spline_scaler[:, None])

    def _get_regularized_curves(self) -> Curves:
        return super()._get_curves()


class NormalizedKAN(nn.Module):
    """fast-kan's layer: kan(layernorm(x)) + base(activation(x)).

    Args:
        layernorm: normalises the input of `kan`, unless `forward` gets `use_layernorm=False`.
        kan: the Gaussian terms.
        base: the weights of the base term, which sees the raw input. None omits it.
        base_activation: the name of the base term's activation.

    Shape:
        - input: (*, in_features)
        - output: (*, out_features)

    Example:
        >>> kan = kk.KANLinear(20, 30, "rbf", base=False, bias=False)
        >>> layer = kk.NormalizedKAN(nn.LayerNorm(20), kan, nn.Linear(20, 30))
        >>> layer(torch.randn(128, 20), use_layernorm=False).shape
        torch.Size([128, 30])
    """

    base_activation = "silu"  # for pickles of format 1, which lack the attribute

    def __init__(
        self,
        layernorm: nn.LayerNorm,
        kan: KANLinear,
        base: nn.Linear | None,
        base_activation: str = "silu",
    ) -> None:
        super().__init__()
        if base_activation not in ACTIVATIONS:
            raise ValueError(
                f"expected base_activation to be one of {list(ACTIVATIONS)}, "
                f"got {base_activation!r}"
            )
        self.in_features, self.out_features = kan.in_features, kan.out_features
        self.layernorm, self.kan, self.base = layernorm, kan, base
        self.base_activation = base_activation

    def forward(self, x: Tensor, use_layernorm: bool = True) -> Tensor:
        y = self.kan(self.layernorm(x) if use_layernorm else x)
        if self.base is None:
            return y
        return y + self.base(ACTIVATIONS[self.base_activation].forward(x))


class GaussianKANLinear(KANLinear):
    """fast-kan's layer without a LayerNorm: a `KANLinear` that accepts `use_layernorm`."""

    def forward(self, x: Tensor, use_layernorm: bool = True) -> Tensor:
        return super().forward(x)
