"""The group-rational activation of the Kolmogorov-Arnold Transformer (KAT)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..backends.constraints import get_constraints
from ..backends.rational import DENOMINATOR_SIZE, NUMERATOR_SIZE
from ..functional import group_rational
from ..ops.rational import get_rational_backend
from ..utils.parameters import assign_parameter
from ..utils.validation import FLOAT_DTYPES, MAX_FEATURES, check_size
from .basis_state import get_tensors
from .huggingface import InitializedByTransformers, is_loaded_by_transformers

torch.fx.wrap("_apply_to_features")  # symbolic tracing takes the call as a leaf

_PARAMETER_NAMES = ("weight_numerator", "weight_denominator")
# Least-squares fits with residuals weighted by 1 for |x| ≤ 3, 0.1 up to 5, and 0.01 up to 8.
_INITIAL_COEFFICIENTS: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "silu": (
        (2.80471e-05, 0.500085, 0.2499177, 0.0521988, 0.005342751, 0.0002207175),
        (0.0003002622, 0.1042292, 3.646187e-05, 0.0004388594),
    ),
    "gelu": (
        (-0.002156706, 0.4992591, 0.4125561, 0.1156048, 0.01214535, 0.0003391777),
        (0, 0.2291548, 0.00105353, 0.0005458831),
    ),
    "relu": (
        (0.04096924, 0.6208308, 1.74348, 1.63313, 0.5836345, 0.06811849),
        (0.8987254, 2.319693, 0.3614896, 0.09205611),
    ),
    "identity": ((0, 1, 0, 0, 0, 0), (0, 0, 0, 0)),
}


class GroupRational(InitializedByTransformers, nn.Module):
    """A learned rational activation, with one function for each group of features.

    y = (a₀ + a₁x + … + a₅x⁵) / (1 + |b₁x| + … + |b₄x⁴|)

    The formula and the state_dict are those of KAT's `KAT_Group`. The output has the dtype of the
    input, and in float16 it saturates instead of overflowing.

    Args:
        num_features: the size of the input's last dimension.
        groups: the number of contiguous, equal groups of features. It divides `num_features`.
        init: the function that the coefficients fit: "silu", "gelu", "relu" or "identity".
        shared_numerator: whether all groups have the same a, as in KAT.
        device, dtype: of the parameters.

    Shape:
        - input and output: (*, num_features)

    Attributes:
        weight_numerator: a, (1, 6) if it is shared and otherwise (groups, 6)
        weight_denominator: b, (groups, 4)

    Example:
        >>> activation = kk.GroupRational(64, init="gelu")
        >>> activation(torch.randn(128, 64)).shape
        torch.Size([128, 64])
    """

    def __init__(
        self,
        num_features: int,
        groups: int = 8,
        init: str = "silu",
        *,
        shared_numerator: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_size("num_features", num_features, MAX_FEATURES)
        check_size("groups", groups, MAX_FEATURES)
        if num_features % groups:
            raise ValueError(f"expected groups to divide num_features={num_features}, got {groups}")
        if init not in (names := list(_INITIAL_COEFFICIENTS)):
            raise ValueError(f"expected init to be one of {names}, got {init!r}")
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise ValueError(f"expected dtype to be one of {FLOAT_DTYPES}, got {dtype}")
        self.num_features, self.groups, self.init = int(num_features), int(groups), init
        shapes = (1 if shared_numerator else groups, NUMERATOR_SIZE), (groups, DENOMINATOR_SIZE)
        self.weight_numerator, self.weight_denominator = (
            nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) for shape in shapes
        )
        self._built_on_meta = self.weight_numerator.is_meta
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Restores the coefficients of `init`."""
        for name, values in zip(_PARAMETER_NAMES, _INITIAL_COEFFICIENTS[self.init], strict=True):
            parameter = getattr(self, name)
            if not is_loaded_by_transformers(parameter):
                initial = torch.tensor(values, dtype=torch.float64, device="cpu")
                assign_parameter(parameter, initial.expand(parameter.shape))

    @property
    def backend(self) -> str:
        """The backend that a call would run on now: "triton" or "torch"."""
        weight, constraints = self.weight_denominator, get_constraints()
        return get_rational_backend(
            weight.device, weight.dtype, constraints.backend, constraints.path
        )

    def forward(self, x: Tensor) -> Tensor:
        return _apply_to_features(x, self.num_features, *get_tensors(self, _PARAMETER_NAMES))

    def extra_repr(self) -> str:
        return f"{self.num_features}, groups={self.groups}, init={self.init!r}"


def _apply_to_features(x: Tensor, num_features: int, *coefficients: Tensor) -> Tensor:
    is_checked = isinstance(x, Tensor) and not torch.jit.is_tracing()
    if is_checked and (x.dim() == 0 or x.size(-1) != num_features):
        raise ValueError(f"expected input of shape (..., {num_features}), got {tuple(x.shape)}")
    return group_rational(x, *coefficients)
