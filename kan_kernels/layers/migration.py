"""Upgrades what earlier releases stored: state_dicts of format 1, and pickled modules."""

import sys
from typing import Any

import torch
from torch import Tensor

VERSION = 2

# Pickles name a class by the module that defined it.
_MOVED_MODULES = {
    "kan_kernels.basis_state": "kan_kernels.layers.basis_state",
    "kan_kernels.feedforward": "kan_kernels.layers.feedforward",
    "kan_kernels.peers": "kan_kernels.interop.modules",
}


def register_moved_modules() -> None:
    for old_name, new_name in _MOVED_MODULES.items():
        sys.modules[old_name] = sys.modules[new_name]


def check_version(version: Tensor, prefix: str) -> None:
    if not version < VERSION + 0.5:  # an averaged state may hold an inexact float
        raise ValueError(
            f"expected {prefix}version to be at most {VERSION}, got {version.item()}: "
            "this state comes from a later release of kan_kernels"
        )


def upgrade_state(state: dict[str, Any], prefix: str, defaults: dict[str, Tensor]) -> None:
    """Rewrites a layer's entries of `state` to the current format.

    `defaults` has a template of each tensor that format 1 may omit, which stands for all ones.
    """
    version = state.get(prefix + "version")
    if not isinstance(version, Tensor) or version.is_meta or version.numel() != 1:
        return
    check_version(version, prefix)
    weight_keys = (prefix + "weight", prefix + "parametrizations.weight")
    if version < 1.5 and any(key.startswith(weight_keys) for key in state):
        for name, template in defaults.items():
            ones = torch.ones(template.shape, dtype=template.dtype, device=version.device)
            state.setdefault(prefix + name, ones)
    state[prefix + "version"] = torch.tensor(VERSION, device=version.device)


def upgrade_pickled_layer(layer: Any) -> bool:
    """Upgrades an unpickled layer of format 1 in place. Returns whether it was one."""
    if "base_activation" in vars(layer):
        return False
    layer.base_activation = None if layer.base_weight is None else "silu"
    layer.version = torch.tensor(VERSION, device=layer.version.device)
    if layer._buffers["mask"] is None:
        shape = (layer.out_features, layer.in_features)
        layer.mask = torch.ones(shape, dtype=torch.bool, device=layer.version.device)
    basis = layer.basis
    for name in ("_key", "_stamps"):
        vars(basis).pop(name, None)
    for cls in type(basis.description).__mro__:  # a user's basis may have fields of these names
        if name := {"BSpline": "uniform", "Fourier": "consecutive"}.get(cls.__name__, ""):
            vars(basis.description).pop(name, None)
            basis.description.__setstate__({})  # recomputes its content key
    return True
