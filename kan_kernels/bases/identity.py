"""A basis as a string of its content, which is how a custom operator receives it.

The string is an attribute, because Dynamo can guard on one but cannot trace its construction.
"""

import ast
import dataclasses
import inspect
import math
from abc import ABCMeta
from functools import lru_cache
from importlib import import_module
from typing import Any, ClassVar

CLASSES: dict[str, Any] = {}  # every subclass of Basis, by `class_key`


class _KeyedMeta(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        instance = super().__call__(*args, **kwargs)
        _update_key(instance)
        return instance

    @property
    def __signature__(cls) -> inspect.Signature:
        """For `help`, which would otherwise show that of `__call__`."""
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class ContentKeyed(metaclass=_KeyedMeta):
    """`content_key` holds the class and the attributes, or is None if one is not a literal."""

    class_key: ClassVar[str]
    content_key: str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        key = f"{cls.__module__}:{cls.__qualname__}"
        # A notebook or a factory function can define several classes with one name.
        cls.class_key = f"{key}:{len(CLASSES)}" if key in CLASSES else key
        CLASSES[cls.class_key] = cls

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if "content_key" in vars(self):  # a subclass that is not frozen
            _update_key(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _update_key(self)

    def __fx_create_arg__(self, tracer: Any) -> Any:
        """Stores the basis on the traced module, so that it is saved with the graph."""
        name = tracer.get_fresh_qualname("_basis")
        setattr(tracer.root, name, self)
        return tracer.create_node("get_attr", name, (), {})


def _update_key(basis: Any) -> None:
    names = {*vars(basis), *(field.name for field in dataclasses.fields(basis))} - {"content_key"}
    attributes = tuple((name, getattr(basis, name, None)) for name in sorted(names))
    key = repr((basis.class_key, attributes)) if _is_literal(attributes) else None
    vars(basis)["content_key"] = key


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)


@lru_cache(maxsize=256)
def decode_basis(key: str) -> Any:
    class_key, attributes = ast.literal_eval(key)
    if class_key not in CLASSES:  # a graph from another process
        import_module(class_key.partition(":")[0])
    basis = object.__new__(CLASSES[class_key])
    for name, value in attributes:
        object.__setattr__(basis, name, value)
    return basis
