"""The layers as functions of tensors and a basis object."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .bases import Basis
from .ops.conv import apply_convolution
from .ops.linear import apply_layer
from .ops.rational import apply_rational
from .utils.operands import Operands

__all__ = [
    "dimwise_kan_linear",
    "group_rational",
    "kan_conv1d",
    "kan_conv2d",
    "kan_conv3d",
    "kan_linear",
]


def kan_linear(
    x: Tensor,
    weight: Tensor,
    basis: Basis,
    parameters: Sequence[Tensor] = (),
    *,
    base_weight: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    activation: str = "silu",
) -> Tensor:
    """Applies an edge-wise KAN layer.

    y[o] = Σ_i Σ_m weight[o, m, i] · B_m(x[i]) + Σ_i base_weight[o, i] · activation(x[i]) + bias[o]

    Args:
        x: the input.
        weight: the coefficient of each term on each edge.
        basis: defines the terms B_m.
        parameters: the tensors of the basis, in the order of `basis.initial_parameters`.
        base_weight: the coefficient of the activation on each edge. None omits the base term.
        bias: added to the output.
        mask: boolean, False where an edge is pruned.
        activation: "silu", "gelu", "relu", "tanh" or "identity".

    Shape:
        - x: (*, in)
        - weight: (out, terms, in); base_weight and mask: (out, in); bias: (out,)
        - output: (*, out)

    Example:
        >>> basis = kk.Sine(terms=4)
        >>> parameters = list(basis.initial_parameters(20).values())
        >>> kan_linear(torch.randn(128, 20), torch.randn(30, 4, 20), basis, parameters).shape
        torch.Size([128, 30])
    """
    operands = Operands(x, weight, None, base_weight, bias, mask, parameters)
    return apply_layer("edgewise", basis, activation, operands)


def dimwise_kan_linear(
    x: Tensor,
    weight: Tensor,
    amplitude: Tensor,
    basis: Basis,
    parameters: Sequence[Tensor] = (),
    *,
    base_weight: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    activation: str = "silu",
) -> Tensor:
    """Applies a dimension-wise KAN layer, which has one curve f[i] for each input.

    f[i] = Σ_m amplitude[m, i] · B_m(x[i]) + base_weight[i] · activation(x[i])
    y[o] = Σ_i weight[o, i] · f[i] + bias[o]

    Args:
        weight: the coefficient of each curve in each output.
        amplitude: the coefficient of each term in each curve.
        base_weight: the coefficient of the activation in each curve. None omits the base term.
        x, basis, parameters, bias, mask, activation: as in `kan_linear`.

    Shape:
        - x: (*, in)
        - weight and mask: (out, in); amplitude: (terms, in); base_weight: (in,); bias: (out,)
        - output: (*, out)

    Example:
        >>> basis = kk.Sine(terms=4)
        >>> parameters = list(basis.initial_parameters(20).values())
        >>> weight, amplitude = torch.randn(30, 20), torch.randn(4, 20)
        >>> dimwise_kan_linear(torch.randn(128, 20), weight, amplitude, basis, parameters).shape
        torch.Size([128, 30])
    """
    operands = Operands(x, weight, amplitude, base_weight, bias, mask, parameters)
    return apply_layer("dimwise", basis, activation, operands)


def group_rational(x: Tensor, numerator: Tensor, denominator: Tensor) -> Tensor:
    """Applies a rational function to each element, with one function for each group of features.

    y = (a₀ + a₁x + … + a₅x⁵) / (1 + |b₁x| + … + |b₄x⁴|)

    Args:
        x: the input. Each group is a contiguous range of its last dimension.
        numerator: a, for all groups or for each.
        denominator: b, for each group.

    Shape:
        - x and the output: (*, features), where features is a multiple of groups
        - numerator: (1, 6) or (groups, 6); denominator: (groups, 4)

    Example:
        >>> group_rational(torch.randn(128, 64), torch.randn(1, 6), torch.randn(8, 4)).shape
        torch.Size([128, 64])
    """
    return apply_rational(x, numerator, denominator)


def _define_convolution(dim_count: int) -> Callable[..., Tensor]:
    def kan_conv(
        x: Tensor,
        weight: Tensor,
        basis: Basis,
        parameters: Sequence[Tensor] = (),
        *,
        base_weight: Tensor | None = None,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        activation: str = "silu",
        stride: int | Sequence[int] = 1,
        padding: str | int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
    ) -> Tensor:
        """Applies `kan_linear` to each patch of the padded input.

        Args:
            x, weight, basis, parameters, base_weight, bias, mask, activation: as in `kan_linear`.
                The parameters of the basis belong to the input channels.
            stride, padding, dilation, groups, padding_mode: as in `nn.Conv2d`.

        Shape:
            - x: ([batch,] in, *sizes); output: ([batch,] out, *output sizes)
            - weight: (out, terms, in / groups, *kernel); bias: (out,)
            - base_weight and mask: (out, in / groups, *kernel)

        Example:
            >>> basis = kk.Sine(terms=4)
            >>> parameters = list(basis.initial_parameters(3).values())
            >>> x, weight = torch.randn(2, 3, 16, 16), torch.randn(8, 4, 3, 5, 5)
            >>> kan_conv2d(x, weight, basis, parameters, padding="same").shape
            torch.Size([2, 8, 16, 16])
        """
        operands = Operands(x, weight, None, base_weight, bias, mask, parameters)
        options = (stride, padding, dilation, groups, padding_mode)
        return apply_convolution(dim_count, basis, activation, operands, options)

    kan_conv.__name__ = kan_conv.__qualname__ = f"kan_conv{dim_count}d"
    return kan_conv


kan_conv1d, kan_conv2d, kan_conv3d = map(_define_convolution, (1, 2, 3))
