"""A file that holds a whole model: its state and the arguments that rebuild it."""

from __future__ import annotations

import dataclasses
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..bases import Basis
from ..bases.identity import CLASSES
from .block import KANBlock, make_layer
from .network import Network, read_structure

_FORMAT = "kan_kernels.KAN"  # the version is in the state
Model = TypeVar("Model", bound=Network)


def save_model(model: Network, path: str | os.PathLike) -> None:
    layers = [
        {
            "basis": layer.basis.description.class_key,
            "arguments": _get_arguments(layer.basis.description),
            "base": layer.base_activation or False,
        }
        for layer in model.layers
    ]
    path = Path(path).resolve()
    # A failed write must not destroy an earlier file.
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        temporary = Path(directory, "model.pt")
        torch.save({"format": _FORMAT, "layers": layers, "state": model.state_dict()}, temporary)
        temporary.replace(path)


def load_model(model_class: type[Model], path: str | os.PathLike) -> Model:
    message = f"expected a file written by KAN.save, got {os.fspath(path)!r}"
    with open(path, "rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            raise ValueError(message) from error
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise ValueError(message)
    state, blocks = stored["state"], []
    structure = read_structure(state["_extra_state"])
    for layer, arities in zip(stored["layers"], structure["arities"], strict=True):
        if layer["basis"] not in CLASSES:
            raise ValueError(f"expected the basis class {layer['basis']} to be imported")
        basis = CLASSES[layer["basis"]](**layer["arguments"])
        # Loading the state gives each block its inputs and symbolic edges.
        template = make_layer(1, sum(arities), basis, layer["base"], state["input_shift"])
        blocks.append(KANBlock(template, arities))
    model = assemble_model(model_class, structure["in_features"], blocks)
    model.load_state_dict(state)
    return model


def assemble_model(model_class: type[Model], in_features: int, blocks: list[KANBlock]) -> Model:
    """A model with these blocks, on their device and in their dtype."""
    like = blocks[0].layer.weight
    with torch.random.fork_rng(devices=[]):
        model = model_class([in_features, 1], device="cpu", dtype=like.dtype).to(like.device)
    model._replace_blocks(blocks, range(in_features))
    model.out_features = len(blocks[-1].arities)
    return model


def _get_arguments(basis: Basis) -> dict[str, Any]:
    """Without NumPy scalars, which a file of tensors and plain values cannot hold."""
    values = {f.name: getattr(basis, f.name) for f in dataclasses.fields(basis) if f.init}
    return {name: v.item() if getattr(v, "shape", None) == () else v for name, v in values.items()}
