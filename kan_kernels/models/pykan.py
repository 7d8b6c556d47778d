"""Whole pykan models, live or from a checkpoint. pykan itself is never imported."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..interop.converter import identify_activation
from ..interop.formats import from_state_dict
from .block import KANBlock, make_layer
from .network import Network, parse_width
from .storage import Model, assemble_model
from .symbolic_edges import FUNCTIONS

_LAYER_KEYS = ("grid", "coef", "mask", "scale_base", "scale_sp")
_PROBE_ROWS = 64


def is_pykan_model(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("act_fun", "symbolic_fun", "node_scale", "width"))


@torch.no_grad()
def import_pykan(model_class: type[Model], source: Any) -> Model:
    if isinstance(source, nn.Module) and is_pykan_model(source):
        return _import_live_model(model_class, source)
    if isinstance(source, str | os.PathLike):
        return _build_model(model_class, *_read_checkpoint(os.fspath(source)))
    if isinstance(source, Mapping) and "act_fun.0.coef" in source:
        return _build_model(model_class, source, _infer_config(source))
    raise ValueError(
        "expected a pykan model, the path given to its saveckpt, or its state_dict, "
        f"got {type(source).__name__}"
    )


def _read_checkpoint(path: str) -> tuple[Mapping[str, Tensor], dict[str, Any]]:
    import yaml  # a dependency of pykan

    path = re.sub(r"(_state|_config\.yml)$", "", path) if Path(path).is_file() else path
    try:
        config = yaml.safe_load(Path(f"{path}_config.yml").read_text("utf-8"))
    except yaml.YAMLError as error:
        raise ValueError(f"expected plain YAML in {path}_config.yml: {error}") from error
    state = torch.load(f"{path}_state", map_location="cpu", weights_only=True)
    return state, config


def _infer_config(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """A state records neither the base activation nor the symbolic functions nor the arities."""
    depth = sum(key.endswith(".coef") for key in state)
    widths = [len(state["act_fun.0.coef"])]
    for index in range(depth):
        if state[f"symbolic_fun.{index}.mask"].any():
            raise ValueError(
                f"layer {index} has symbolic edges, whose functions a state_dict does not record: "
                "pass the live model, or the path of its saveckpt"
            )
        widths.append(len(state[f"node_bias_{index}"]))
        if len(state[f"subnode_bias_{index}"]) != widths[-1]:
            raise ValueError(
                f"layer {index} has product nodes, whose arities a state_dict does not record: "
                "pass the live model, or the path of its saveckpt"
            )
    width = [[width, 0] for width in widths]
    return {"width": width, "mult_arity": 2, "base_fun_name": "silu", "symbolic_enabled": False}


def _import_live_model(model_class: type[Model], source: Any) -> Model:
    if any(module._forward_hooks or module._forward_pre_hooks for module in source.modules()):
        raise ValueError("the pykan model has hooks, which would be lost")
    activation, points = source.act_fun[0].base_fun, torch.linspace(-3, 3, 7)
    config = {name: getattr(source, name) for name in ("width", "mult_arity", "symbolic_enabled")}
    config["base_fun_name"] = (
        identify_activation(activation) if activation(points).any() else "zero"
    )
    state = dict(source.state_dict())
    for index, symbolic in enumerate(source.symbolic_fun):
        config[f"symbolic.funs_name.{index}"] = symbolic.funs_name
        # The forward pass reads these lists, which pykan's tools may have rebound.
        for name in ("node_scale", "node_bias", "subnode_scale", "subnode_bias"):
            state[f"{name}_{index}"] = getattr(source, name)[index].detach()
    model = _build_model(model_class, state, config, source.input_id.long().tolist())
    _check_same_function(source, model)
    return model.train(source.training)


def _check_same_function(source: Any, model: Network) -> None:
    block = model.get_blocks()[0]
    low, high = block.layer.basis.description.usual_range(*block.layer.basis.tensors())
    steps = torch.rand(
        _PROBE_ROWS, block.layer.in_features, generator=torch.Generator().manual_seed(0)
    )
    x = model.input_shift.new_zeros(_PROBE_ROWS, model.in_features)
    x[:, model.input_indices] = low + (high - low) * steps.to(x)
    attributes = dict(vars(source))  # its forward pass replaces the cached activations
    try:
        expected = source(x)
    finally:
        vars(source).update(attributes)
    # pykan returns NaN where even a masked symbolic function is undefined.
    is_defined = expected.isfinite()
    error, size = (model(x) - expected)[is_defined].abs(), expected[is_defined].abs()
    if len(size) and not error.quantile(0.9) <= 1e-3 * size.mean():
        raise ValueError(
            f"the pykan model's output differs from what its state implies by {error.max():.2g}"
        )


def _build_model(
    model_class: type[Model],
    state: Mapping[str, Tensor],
    config: Mapping[str, Any],
    input_indices: list[int] | None = None,
) -> Model:
    blocks = [_build_block(state, config, index) for index in range(len(config["width"]) - 1)]
    indices = input_indices or list(range(blocks[0].layer.in_features))
    model = assemble_model(model_class, max(indices) + 1, blocks)
    model.input_indices, model.is_fitted = indices, True
    model.allows_extra_columns = input_indices is not None
    return model


def _build_block(state: Mapping[str, Tensor], config: Mapping[str, Any], index: int) -> KANBlock:
    sum_count, product_count = config["width"][index + 1]
    arity, base = config["mult_arity"], config["base_fun_name"]
    products = [arity] * product_count if isinstance(arity, int) else arity[index + 1]
    arities = parse_width((sum_count, list(products)), 2)
    tensors = {key: state[f"act_fun.{index}.{key}"] for key in _LAYER_KEYS}
    if base == "zero":
        tensors["scale_base"], base = torch.zeros_like(tensors["scale_base"]), "identity"
    # `from_state_dict` objects to masked edges, since it cannot see the symbolic ones.
    mask, tensors["mask"] = tensors["mask"], torch.ones_like(tensors["mask"])
    tensors |= {key: tensors[key] * mask for key in ("scale_base", "scale_sp")}
    source: Any = from_state_dict(tensors, base=base)
    scale = state[f"subnode_scale_{index}"]
    if source.out_features != sum(arities):
        raise ValueError(
            f"expected {sum(arities)} sums in layer {index}, got {source.out_features}"
        )
    layer = make_layer(
        source.in_features, sum(arities), source.basis.description, base, source.weight
    )
    changes = {
        "weight": source.weight * scale[:, None, None],
        "bias": state[f"subnode_bias_{index}"],
    }
    changes["base_weight"] = source.base_weight * scale[:, None]
    changes["mask"] = mask.T != 0
    layer.load_state_dict(source.state_dict() | changes)

    mask = state[f"symbolic_fun.{index}.mask"] * bool(config["symbolic_enabled"])
    edges = [
        (o, i, config[f"symbolic.funs_name.{index}"][o][i]) for o, i in mask.nonzero().tolist()
    ]
    for output, input_index, name in edges:
        if name not in FUNCTIONS:
            raise ValueError(
                f"edge ({index}, {input_index}, {output}) has the symbolic function {name!r}, "
                f"which is not one of {list(FUNCTIONS)}"
            )
    block = KANBlock(layer, arities, edges)
    block.node_scale.copy_(state[f"node_scale_{index}"])
    block.node_shift.copy_(state[f"node_bias_{index}"])
    if block.symbolic:
        affine = state[f"symbolic_fun.{index}.affine"].clone()
        affine[..., 2:] *= (mask * scale[:, None])[..., None]
        block.symbolic.affine.copy_(affine[mask != 0])
    return block
