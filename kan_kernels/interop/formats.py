"""Linear layers of other KAN libraries, rebuilt from their state."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..bases import RBF, Basis, BSpline, Fourier, Sine
from ..bases.rbf import MIN_WIDTH
from ..layers import KANLinear
from ..layers.base import parse_base
from ..numerics.curves import make_default_inputs
from ..tools.grids import find_kan_layers
from .converter import Converter, identify_activation
from .modules import GaussianKANLinear, NormalizedKAN, ScaledKANLinear

State = Mapping[str, Tensor]
# For each tensor of the new module: its value, and the key whose requires_grad it inherits.
Sources = dict[str, tuple[Tensor, str | None]]

_PROBE_ROWS = 16


class CheckpointFormat(NamedTuple):
    name: str
    # The shape of each entry. Equal letters are equal sizes, and "?" marks an optional entry.
    shapes: dict[str, str]
    build: Callable[[State, str], tuple[nn.Module, Sources]]  # (state, base activation)

    def matches(self, keys: set[str]) -> bool:
        return all(key in keys for key, shape in self.shapes.items() if "?" not in shape)

    def check_shapes(self, state: State) -> None:
        if unexpected := sorted(state.keys() - self.shapes.keys()):
            raise ValueError(
                f"expected only {list(self.shapes)} from {self.name}, got {unexpected} too"
            )
        sizes = {"1": 1, "2": 2}
        for key, tensor in state.items():
            letters = self.shapes[key].rstrip("?")
            pairs = zip(letters, tensor.shape, strict=False)
            if tensor.dim() != len(letters) or any(sizes.setdefault(a, n) != n for a, n in pairs):
                expected = ", ".join(str(sizes.get(letter, letter)) for letter in letters)
                raise ValueError(
                    f"expected {self.name}'s {key} of shape ({expected}), got {tuple(tensor.shape)}"
                )


def from_state_dict(
    state: State, *, base: bool | str = True, denominator: float | None = None
) -> nn.Module:
    """Builds a module from one layer of efficient-kan, pykan, fast-kan, FourierKAN or SineKAN.

    Args:
        state: the entries of that layer, without a prefix. They determine the library and sizes.
        base: the layer's base activation, as in `KANLinear`. A state does not record it.
        denominator: the width of fast-kan's Gaussians, which a state does not record either.
            None means that library's default, the spacing of the centres.

    Example:
        >>> layer = kk.from_state_dict(torch.load("layer.pt"), base="gelu")
    """
    tensors = {key: torch.as_tensor(value) for key, value in state.items()}
    if "act_fun.0.coef" in tensors:
        raise ValueError("expected one layer, got a whole pykan model: use kk.KAN.from_pykan")
    module = _build_module(tensors, parse_base(base), denominator)[0]
    if "coef" in tensors and not tensors["mask"].all():
        reason = (
            "pykan also masks symbolic edges, whose functions are not in this layer's state; "
            "load the whole model with kk.KAN.from_pykan"
        )
        if not tensors["mask"].any():
            raise ValueError(f"expected an unmasked edge, got a mask of zeros. {reason}")
        warnings.warn(f"the masked edges of this layer are pruned. {reason}", stacklevel=2)
    return module


def detect_format(keys: set[str]) -> CheckpointFormat | None:
    return next((candidate for candidate in FORMATS if candidate.matches(keys)), None)


@torch.no_grad()
def _build_module(
    state: State, activation: str | None, denominator: float | None
) -> tuple[nn.Module, Sources]:
    layer_format = detect_format(set(state))
    if layer_format is None:
        raise ValueError(
            f"expected the state of one layer of {', '.join(known.name for known in FORMATS)}, "
            f"got the keys {list(state)[:8]}. "
            "Of a whole model, pass one layer's entries without their prefix."
        )
    device = next(iter(state.values())).device
    if denominator is not None:
        if layer_format.name != "fast-kan":
            raise ValueError(f"expected no denominator for {layer_format.name}, got {denominator}")
        state = {**state, "rbf.denominator": torch.tensor(float(denominator), dtype=torch.float64)}
    if activation is None and state.keys() & {"base_weight", "scale_base", "base_linear.weight"}:
        raise ValueError("expected base to name an activation, as the state has base weights")
    layer_format.check_shapes(state)
    # The constructors draw initial weights, which must not advance the caller's generator.
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        module, sources = layer_format.build(state, activation or "silu")
    values = {name: value for name, (value, _) in sources.items()}
    module.load_state_dict(module.state_dict() | values)
    return module, sources


def _build_from_live_layer(module: nn.Module) -> nn.Module:
    state: dict[str, Tensor] = module.state_dict(keep_vars=True)
    if "coef" in state:
        raise ValueError(
            "a pykan layer returns its expansions, which these layers never hold; "
            "use from_state_dict on its state"
        )
    function = getattr(module, "base_activation", None)
    activation = identify_activation(function) if callable(function) else "silu"
    denominator = getattr(getattr(module, "rbf", None), "denominator", None)
    replacement, sources = _build_module(state, activation, denominator)
    for key in state.keys() - {key for _, key in sources.values()}:
        if state[key].requires_grad:
            raise ValueError(f"it trains {key}, which the replacement would keep fixed")
    for name, parameter in replacement.named_parameters():
        parameter.requires_grad_(state[sources[name][1] or ""].requires_grad)
    if isinstance(replacement, NormalizedKAN):
        replacement.layernorm.eps = getattr(module.layernorm, "eps", replacement.layernorm.eps)
    return replacement


def _make_probe_rows(replacement: nn.Module) -> Tensor:
    x = make_default_inputs(next(iter(find_kan_layers(replacement)))._get_curves(), _PROBE_ROWS)
    generator = torch.Generator().manual_seed(0)
    return x + torch.randn(x.shape, generator=generator, dtype=x.dtype, device="cpu")


CONVERTER = Converter(
    matches=lambda module: detect_format(set(module.state_dict())) is not None,
    build=_build_from_live_layer,
    make_input=_make_probe_rows,
)


def _build_layer(
    basis: Basis, sources: Sources, activation: str, layer_type: type[KANLinear] = KANLinear
) -> tuple[KANLinear, Sources]:
    weight = sources["weight"][0]
    layer = layer_type(
        weight.shape[2],
        weight.shape[0],
        basis,
        base="base_weight" in sources and activation,
        bias="bias" in sources,
        device=weight.device,
        dtype=weight.dtype,
    )
    return layer, sources


def _build_spline(grid: Tensor, sources: Sources, activation: str) -> tuple[KANLinear, Sources]:
    weight, weight_key = sources["weight"]
    degree = grid.shape[1] - weight.shape[1] - 1
    basis = BSpline(weight.shape[1] - degree, degree)
    # pykan puts all knots of a constant feature on one point, where every term is zero.
    collapsed = grid[:, :1] == grid[:, -1:]
    spread = grid[:, :1] + (1 + grid[:, :1].abs()) * torch.arange(grid.shape[1]).to(grid)
    sources["basis.knots"] = (torch.where(collapsed, spread, grid).T, None)
    sources["weight"] = (torch.where(collapsed.T, 0, weight), weight_key)
    layer_type = ScaledKANLinear if "spline_scaler" in sources else KANLinear
    return _build_layer(basis, sources, activation, layer_type)


def _build_efficient_kan(state: State, activation: str) -> tuple[nn.Module, Sources]:
    sources = _select_sources(state, {key: key for key in ("base_weight", "spline_scaler")})
    sources["weight"] = (state["spline_weight"].mT, "spline_weight")
    return _build_spline(state["grid"], sources, activation)


def _build_pykan(state: State, activation: str) -> tuple[nn.Module, Sources]:
    mask = state["mask"]
    weight = (state["coef"] * (state["scale_sp"] * mask)[..., None]).permute(1, 2, 0)
    sources: Sources = {
        "weight": (weight, "coef"),
        "base_weight": ((state["scale_base"] * mask).T, "scale_base"),
        "mask": (mask.T != 0, None),
    }
    return _build_spline(state["grid"], sources, activation)


def _build_fast_kan(state: State, activation: str) -> tuple[nn.Module, Sources]:
    grid, flat_weight = state["rbf.grid"], state["spline_linear.weight"]
    if len(grid) < 2 or flat_weight.shape[1] % len(grid):
        raise ValueError(
            f"expected at least 2 centres that divide {flat_weight.shape[1]} weights, "
            f"got {len(grid)}"
        )
    centers = grid.to(torch.promote_types(grid.dtype, torch.float32))[:, None]
    width = state.get("rbf.denominator", (centers[-1] - centers[0]) / (len(grid) - 1))
    if not MIN_WIDTH <= width.abs() < torch.inf:
        raise ValueError(
            f"expected a finite denominator of at least {MIN_WIDTH}, got {float(width)}"
        )
    names = ("offset", "width", "grid")
    basis = RBF(len(grid), fixed=names[:2], shared=names)  # fast-kan learns neither
    values = (torch.zeros_like(centers), width.expand_as(centers), centers)
    sources: Sources = {f"basis.{name}": (v, None) for name, v in zip(names, values, strict=True)}
    sources["weight"] = (flat_weight.unflatten(1, (-1, len(grid))).mT, "spline_linear.weight")
    if "layernorm.weight" not in state:
        keys = {"base_weight": "base_linear.weight", "bias": "base_linear.bias"}
        sources |= _select_sources(state, keys)
        return _build_layer(basis, sources, activation, GaussianKANLinear)
    kan, base = _build_layer(basis, sources, activation)[0], None
    factory: dict[str, Any] = {"device": flat_weight.device, "dtype": flat_weight.dtype}
    norm = nn.LayerNorm(kan.in_features, bias="layernorm.bias" in state, **factory)
    if "base_linear.weight" in state:
        base = nn.Linear(kan.in_features, kan.out_features, "base_linear.bias" in state, **factory)
    outer_keys = (key for key in state if key.startswith(("base_linear.", "layernorm.")))
    sources = {f"kan.{name}": source for name, source in sources.items()}
    sources |= _select_sources(state, {k.replace("base_linear", "base"): k for k in outer_keys})
    return NormalizedKAN(norm, kan, base, activation), sources


def _select_sources(state: State, keys: dict[str, str]) -> Sources:
    return {name: (state[key], key) for name, key in keys.items() if key in state}


def _get_row_bias(state: State) -> Sources:
    return {"bias": (state["bias"][0], "bias")} if "bias" in state else {}


def _build_fourier_kan(state: State, activation: str) -> tuple[nn.Module, Sources]:
    weight = state["fouriercoeffs"].permute(1, 0, 3, 2).flatten(1, 2)
    sources: Sources = {"weight": (weight, "fouriercoeffs")}
    return _build_layer(Fourier(weight.shape[1] // 2), sources | _get_row_bias(state), activation)


def _build_sine_kan(state: State, activation: str) -> tuple[nn.Module, Sources]:
    weight = state["amplitudes"].mT
    sources: Sources = {
        "weight": (weight, "amplitudes"),
        "basis.frequency": (state["freq"].view(-1, 1), "freq"),
        "basis.phase": (state["phase"][0, 0].T, None),
    }
    basis = Sine(weight.shape[1], shared=("frequency",), fixed=("phase",))
    return _build_layer(basis, sources | _get_row_bias(state), activation)


FORMATS = (
    CheckpointFormat(
        "efficient-kan",
        {"spline_weight": "OIM", "base_weight": "OI", "grid": "IK", "spline_scaler": "OI?"},
        _build_efficient_kan,
    ),
    CheckpointFormat(
        "pykan",
        {"coef": "IOM", "grid": "IK", "mask": "IO", "scale_base": "IO", "scale_sp": "IO"},
        _build_pykan,
    ),
    CheckpointFormat(
        "fast-kan",
        {
            "rbf.grid": "M",
            "rbf.denominator": "?",  # not stored by fast-kan; it comes from the caller
            "spline_linear.weight": "OW",
            "layernorm.weight": "I?",
            "layernorm.bias": "I?",
            "base_linear.weight": "OI?",
            "base_linear.bias": "O?",
        },
        _build_fast_kan,
    ),
    CheckpointFormat("FourierKAN", {"fouriercoeffs": "2OIM", "bias": "1O?"}, _build_fourier_kan),
    CheckpointFormat(
        "SineKAN",
        {"amplitudes": "OIM", "freq": "111M", "phase": "11IM", "bias": "1O?"},
        _build_sine_kan,
    ),
)
