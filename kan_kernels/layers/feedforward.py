"""A transformer's feed-forward block."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..bases import Basis, BSpline, as_basis
from ..numerics.activations import EXACT_TOLERANCE, find_closest_activation, fit_spline
from ..utils.parameters import assign_parameter
from ..utils.validation import MAX_FEATURES, check_size
from .linear import DimwiseKANLinear, KANLinear
from .mlp import inspect_mlp
from .rational import GroupRational

_LAYER_TYPES = {"dimwise": DimwiseKANLinear, "edgewise": KANLinear}
_RATIONAL_GROUPS = 8  # as in KAT
# Fits the difference between GELU and its approximations to within _FIT_TOLERANCE.
_CORRECTION_SPLINE = BSpline(64, 3, (-8.0, 8.0))
_FIT_TOLERANCE = 3e-5


class KANFeedForward(nn.Module):
    """A Linear to `hidden_features`, then a KAN layer. It takes the arguments of timm's `Mlp`.

    With form="rational" it is KAT's block: GroupRational, Linear, GroupRational, Linear.

    Args:
        in_features: the size of each input row.
        hidden_features: the output size of the first Linear. None omits that Linear, and leaves
            the KAN layer alone, or one GroupRational and one Linear.
        out_features: the size of each output row. None means `in_features`.
        act_layer: ignored, since the KAN layer is the activation.
        norm_layer: builds a normalisation of the hidden rows from their size.
        bias, drop: one value, or a pair for the first and the second half of the block.
        form: "dimwise" for a `DimwiseKANLinear`, "edgewise" for a `KANLinear`, or "rational".
        basis, base: those of the KAN layer. The rational form has no basis, and its last
            activation starts as `base` if that is a name, and otherwise as GELU.
        device, dtype: of the parameters.

    Shape:
        - input: (*, in_features)
        - output: (*, out_features)

    Attributes:
        expand, norm, kan, drop: the steps, in this order.
        act1, drop1, fc1, act2, norm, drop2, fc2: those of the rational form, named as in KAT.

    Example:
        >>> block = kk.KANFeedForward(192, 768, form="edgewise", basis="bspline")
        >>> block(torch.randn(2, 50, 192)).shape
        torch.Size([2, 50, 192])
    """

    is_rational = False  # for pickles of format 1, which lack the attribute

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        act_layer: object = None,
        norm_layer: Callable[..., nn.Module] | None = None,
        bias: bool | tuple[bool, bool] = True,
        drop: float | tuple[float, float] = 0.0,
        *,
        form: str = "dimwise",
        basis: Basis | str = "sine",
        base: bool | str = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if form not in (forms := [*_LAYER_TYPES, "rational"]):
            raise ValueError(f"expected form to be one of {forms}, got {form!r}")
        has_hidden = hidden_features is not None
        width = in_features if hidden_features is None else hidden_features
        out_features = in_features if out_features is None else out_features
        check_size("in_features", in_features, MAX_FEATURES)
        check_size("hidden_features", width, MAX_FEATURES)
        check_size("out_features", out_features, MAX_FEATURES)
        biases = bias if isinstance(bias, tuple | list) else (bias, bias)
        drops = drop if isinstance(drop, tuple | list) else (drop, drop)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        first = nn.Linear(in_features, width, biases[0], **factory) if has_hidden else nn.Identity()
        norm = nn.Identity() if norm_layer is None else norm_layer(width).to(device, dtype)
        self.is_rational = form == "rational"
        if self.is_rational:
            init = base if isinstance(base, str) else "gelu"
            self.act1 = (
                _build_rational(in_features, "identity", factory) if has_hidden else nn.Identity()
            )
            self.drop1 = nn.Dropout(drops[0]) if has_hidden else nn.Identity()
            self.fc1 = first
            self.act2 = _build_rational(width, init, factory)
            self.norm = norm
            self.drop2 = nn.Dropout(drops[1])
            self.fc2 = nn.Linear(width, out_features, biases[1], **factory)
        else:
            self.expand = nn.Sequential(*([first, nn.Dropout(drops[0])] if has_hidden else []))
            self.norm = norm
            self.kan = _LAYER_TYPES[form](
                width, out_features, basis, base=base, bias=biases[1], **factory
            )
            self.drop = nn.Dropout(drops[1])

    def forward(self, x: Tensor) -> Tensor:
        if self.is_rational:
            hidden = self.act2(self.fc1(self.drop1(self.act1(x))))
            return self.fc2(self.drop2(self.norm(hidden)))
        return self.drop(self.kan(self.norm(self.expand(x))))

    @classmethod
    @torch.no_grad()
    def from_mlp(
        cls, mlp: nn.Module, *, form: str = "dimwise", basis: Basis | str | None = None
    ) -> Self:
        """Builds a block with the function of a trained MLP block, whose curves can then learn.

        The MLP's activation becomes the base activation, and the terms start at zero. If it only
        approximates a base activation, as tanh GELU does, B-splines start as the difference.

        Args:
            mlp: any module that computes Linear, activation, Linear. It is not changed.
            form: "dimwise" or "edgewise".
            basis: None means "sine", or a fine B-spline if there is a difference to fit.

        Example:
            >>> for block in model.blocks:
            ...     block.mlp = kk.KANFeedForward.from_mlp(block.mlp)
        """
        if form not in _LAYER_TYPES:
            raise ValueError(f"expected form to be one of {list(_LAYER_TYPES)}, got {form!r}")
        first, second, drop, points, values = inspect_mlp(mlp)
        base, basis, curve = _fit_activation(points, values, basis)
        weight = second.weight
        block = cls(
            first.in_features,
            first.out_features,
            second.out_features,
            bias=(first.bias is not None, second.bias is not None),
            drop=drop,
            form=form,
            basis=basis,
            base=base,
            device=weight.device,
            dtype=weight.dtype,
        )
        kan: Any = block.kan
        linear: Any = block.expand[0]
        curve = curve.to(weight)[:, None]
        if form == "dimwise":
            kan.base_weight.fill_(1)
            kan.amplitude.copy_(curve)
        else:
            kan.weight.copy_(weight[:, None] * curve)
        for target, source in (
            (linear.weight, first.weight),
            (linear.bias, first.bias),
            (kan.weight if form == "dimwise" else kan.base_weight, weight),
            (kan.bias, second.bias),
        ):
            if source is not None:
                assign_parameter(target, source)
                target.requires_grad_(source.requires_grad or not isinstance(source, nn.Parameter))
        return block.train(mlp.training)


def _build_rational(features: int, init: str, factory: dict[str, Any]) -> nn.Module:
    return GroupRational(features, math.gcd(features, _RATIONAL_GROUPS), init, **factory)


def _fit_activation(x: Tensor, y: Tensor, basis: Basis | str | None) -> tuple[str, Basis, Tensor]:
    """A base activation, a basis and term coefficients whose sum is y = activation(x)."""
    base, residual = find_closest_activation(x, y)
    if residual.abs().max() <= EXACT_TOLERANCE:
        basis = as_basis("sine" if basis is None else basis)
        return base, basis, x.new_zeros(basis.terms)
    basis = as_basis(_CORRECTION_SPLINE if basis is None else basis)
    if isinstance(basis, BSpline):
        coefficients, residual = fit_spline(basis, x, residual)
        if residual.abs().max() <= _FIT_TOLERANCE:
            return base, basis, coefficients
    raise ValueError(
        f"expected an activation that a base activation plus B-splines can reproduce, but with "
        f"base={base!r} and {basis} it differs by {residual.abs().max():.2g}"
    )
