"""Replacing other libraries' layers inside a live model."""

import copy
import re
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..backends.constraints import use_backend
from ..layers import KANLayer
from ..tools.grids import find_kan_layers
from . import conv, formats
from .converter import Converter

_CONVERTERS = [formats.CONVERTER, conv.CONVERTER]
# (matches, build) for whole models. `build` checks its own result. kan_kernels.models adds pykan's.
MODEL_CONVERTERS: list[tuple[Callable[[nn.Module], bool], Callable[[nn.Module], nn.Module]]] = []
_TOLERANCE = 1e-5  # relative, in float64; it allows for grids that were rounded to float32
# KAN, and variants such as KACN and KAGN.
_KAN_CLASS_NAME = re.compile(r"KA[A-Z]?N|Kan(?![a-z])|Kolmogorov")
_KAN_MEMBER_NAME = re.compile(r"spline|cheby|fouriercoeffs|poly_weights|wavelet_weights")


def convert(model: nn.Module) -> nn.Module:
    """Replaces each layer of a supported KAN library in `model`, and returns the model.

    Each replacement is first compared with the layer's own output. If one fails, a ValueError
    names it and nothing is changed. A warning names the KAN-like modules that were left.

    Args:
        model: changed in place. If it is itself such a layer, a new module is returned.

    Example:
        >>> model = kk.convert(efficient_kan.KAN([784, 64, 10]))
        >>> optimizer = torch.optim.AdamW(model.parameters())
    """
    owner_counts = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    replacements: dict[nn.Module, nn.Module] = {}
    builders: list[tuple[Callable, Callable]] = [
        *MODEL_CONVERTERS,
        *((c.matches, partial(_build_replacement, c)) for c in _CONVERTERS),
    ]
    for name, module in model.named_modules():
        build = next((build for matches, build in builders if matches(module)), None)
        if build is None or any(module in replaced.modules() for replaced in replacements):
            continue
        try:
            if any(owner_counts[id(parameter)] > 1 for parameter in module.parameters()):
                raise ValueError("it shares a parameter with another module")
            replacements[module] = build(module)
        except ValueError as error:
            raise ValueError(f"cannot convert {_format_label(name, module)}: {error}") from error
    unconverted = ", ".join(_find_unconverted(model, set(replacements)))
    if not replacements and not find_kan_layers(model):
        raise ValueError(
            "expected a model with a KAN layer of a supported library, found none"
            + (f". Unsupported KAN-like modules: {unconverted}" if unconverted else "")
        )
    if unconverted:
        message = f"kk.convert left these unsupported KAN-like modules unchanged: {unconverted}"
        warnings.warn(message, stacklevel=2)
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):  # named_children omits repeats
            if child in replacements:
                setattr(parent, name, replacements[child])
    return replacements.get(model, model)


def _format_label(name: str, module: nn.Module) -> str:
    return f"{name or 'the model'!r} ({type(module).__name__})"


def _find_unconverted(model: nn.Module, converted: set[nn.Module]) -> list[str]:
    """The labels of the innermost modules that look like KAN layers and stay third-party."""
    handled = {module for layer in converted for module in layer.modules()}
    handled |= {
        module
        for module in model.modules()
        if isinstance(module, KANLayer) or type(module).__module__.startswith("kan_kernels.")
    }
    candidates = {m: name for name, m in model.named_modules() if _is_kan_like(m)}
    known = handled | candidates.keys()
    return [
        _format_label(name, module)
        for module, name in candidates.items()
        if module not in handled and not any(m in known for m in list(module.modules())[1:])
    ]


def _is_kan_like(module: nn.Module) -> bool:
    member_names = " ".join([*module._parameters, *module._modules])
    matches = _KAN_CLASS_NAME.search(type(module).__name__) or _KAN_MEMBER_NAME.search(member_names)
    return bool(matches) and next(module.parameters(), None) is not None


def _build_replacement(converter: Converter, module: nn.Module) -> nn.Module:
    if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in module.modules()):
        raise ValueError("it has hooks, which would be lost; register them after converting")
    if any(parameter.is_meta for parameter in module.parameters()):
        raise ValueError("it is on the meta device, so it has no values")
    _check_same_function(converter, copy.deepcopy(module).cpu().double().eval())
    return converter.build(module).train(module.training)


def _has_dropout(module: nn.Module) -> bool:
    return any("Dropout" in type(m).__name__ and getattr(m, "p", 1) > 0 for m in module.modules())


@torch.no_grad()
def _check_same_function(converter: Converter, module: nn.Module) -> None:
    replacement = converter.build(module).eval()
    if _has_dropout(module) and not _has_dropout(replacement):
        raise ValueError("it applies dropout, which the replacement does not")
    x = converter.make_input(replacement)
    try:
        expected = module(x.clone())
    except Exception as error:
        raise ValueError(f"calling it on shape {tuple(x.shape)} failed with {error!r}") from error
    with use_backend("torch"):
        actual = replacement(x)
    if not isinstance(expected, Tensor) or expected.shape != actual.shape:
        raise ValueError(f"expected it to return one tensor of shape {tuple(actual.shape)}")
    if not (error_norm := (actual - expected).norm()) <= _TOLERANCE * expected.norm():
        raise ValueError(
            f"its output differs from what its state implies by {error_norm / expected.norm():.2g}"
        )
