"""Whether a tool may write to a tensor of a layer."""

import gc
from collections.abc import Iterable
from weakref import WeakSet

from torch import Tensor, nn

from ..utils.parameters import has_values

# A tensor has no reference to its modules, so ties are found by searching all live layers.
_LAYERS: WeakSet[nn.Module] = WeakSet()


def register_layer(layer: nn.Module) -> None:
    _LAYERS.add(layer)


def check_writable(layer: nn.Module, names: Iterable[str]) -> None:
    """Raises a ValueError unless `layer` stores each named tensor whole, and for itself alone."""
    stored = get_stored_tensors(layer)
    for name in names:
        if name not in stored:
            raise ValueError(
                f"cannot change {name}, which is computed from other tensors: "
                "remove its parametrization, weight_norm or torch.nn.utils.prune hook first"
            )
        tensor = stored[name]
        if not has_values(tensor):
            raise ValueError(
                f"cannot change {name}, a {type(tensor).__name__} on device {tensor.device}: "
                "change the layer before it is sharded or offloaded"
            )
        if _is_tied(layer, tensor):
            gc.collect()  # the other layer may be unreachable already
            if _is_tied(layer, tensor):
                raise ValueError(
                    f"cannot change {name}, which is tied to a tensor of another layer, "
                    "whose function would change too"
                )


def get_stored_tensors(layer: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}" if path else name: tensor
        for path, module in layer.named_modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    }


def _is_tied(layer: nn.Module, tensor: Tensor) -> bool:
    start, stop = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    return any(
        other.data_ptr() < stop and start < other.data_ptr() + other.nbytes
        for module in list(_LAYERS)
        if module is not layer
        for other in get_stored_tensors(module).values()
        if has_values(other) and other.device == tensor.device
    )
