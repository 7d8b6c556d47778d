"""Initialisation inside `from_pretrained`. The private names of transformers are all here.

transformers builds a model on the meta device, allocates the tensors that the checkpoint lacks
with `torch.empty`, and initialises only the module types that it knows.
"""

from torch import Tensor, nn

_FLAG = "_is_hf_initialized"


def is_transformers_initializing() -> bool:
    # During initialisation it replaces these functions with versions that skip loaded tensors.
    return nn.init.uniform_.__module__.startswith("transformers")


def is_loaded_by_transformers(tensor: Tensor) -> bool:
    """Whether `reset_parameters` has to skip `tensor`, as that of `nn.Linear` then does."""
    return getattr(tensor, _FLAG, False) and is_transformers_initializing()


class InitializedByTransformers:
    """Makes `from_pretrained` call `reset_parameters` of a module that sets `_built_on_meta`."""

    _built_on_meta = False

    def reset_parameters(self) -> None:
        raise NotImplementedError

    @property
    def _is_hf_initialized(self) -> bool:
        # transformers reads this just before the model's `_init_weights`, which can still override.
        is_initialized = vars(self).get(_FLAG, False)
        if self._built_on_meta and not is_initialized and is_transformers_initializing():
            self.reset_parameters()
        return is_initialized

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        vars(self)[_FLAG] = value
