"""Objects as JSON-ready configs, and back. A name is only ever looked up in a table, never imported."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Generic, Self, TypeVar

import numpy as np

T = TypeVar("T")
Item = TypeVar("Item")

_registered: dict[str, Any] = {}
_registered_names: dict[Any, str] = {}
_scoped: ContextVar[Mapping[str, Any] | None] = ContextVar("custom_objects", default=None)


def register_keras_serializable(package: str = "Custom", name: str | None = None) -> Callable[[T], T]:
    """A decorator that lets files name a class or function of yours, with no `custom_objects`."""

    def register(item: Any) -> Any:
        full_name = f"{package}>{name or item.__name__}"
        _registered[full_name], _registered_names[item] = item, full_name
        return item

    return register


@contextmanager
def custom_object_scope(custom_objects: Mapping[str, Any] | None) -> Iterator[None]:
    """Inside, configs may name these classes and functions."""
    previous = _scoped.set({**(_scoped.get() or {}), **(custom_objects or {})})
    try:
        yield
    finally:
        _scoped.reset(previous)


def name_of(item: Any) -> str:
    """What a config calls a class or function."""
    return _registered_names.get(item) or getattr(item, "__name__", type(item).__name__)


def find_custom(name: str) -> Any:
    """The user's class or function of this name, or None."""
    scoped = _scoped.get() or {}
    return scoped.get(name) or _registered.get(name) or scoped.get(name.rpartition(">")[2])


def serialize(value: Any) -> Any:
    """`value` with objects as `{"class_name", "config"}`, functions as names and arrays as lists."""
    if isinstance(value, dict):
        return {key: serialize(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [serialize(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if hasattr(value, "get_config") and not isinstance(value, type):
        return {"class_name": name_of(type(value)), "config": serialize(value.get_config())}
    return name_of(value) if callable(value) else value


@cache
def _parameters(cls: type[Any]) -> tuple[tuple[str, ...], bool]:
    """The named parameters of the class's own constructor, and whether it passes others on."""
    if "__init__" not in vars(cls):
        return (), True
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    named = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


class Configurable:
    """Gives `get_config` to a class of ours that keeps each constructor argument under the same name.

    A user's subclass that does not define `get_config` gets the arguments that it was called with.
    """

    # Parameters that a base class takes through **kwargs, but that this class sets by itself.
    _not_in_config: tuple[str, ...] = ()
    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
        vars(instance)["_arguments"] = dict(zip(_parameters(owner)[0], args, strict=False), **kwargs)
        return instance

    def get_config(self) -> dict[str, Any]:
        cls = type(self)
        if not _is_ours(cls.__init__) and _is_ours(cls.get_config):
            return serialize(self._arguments)
        config = {}
        for base in cls.__mro__[:-1]:
            if _is_ours(base):
                names, passes_on = _parameters(base)
                config.update({name: getattr(self, name) for name in names if name not in self._not_in_config})
                if not passes_on:
                    break
        return serialize(config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)


def _is_ours(item: Any) -> bool:
    return str(getattr(item, "__module__", "")).startswith("mirrored.")


class Catalog(Generic[T]):
    """The built-in things of one kind, under the names that scripts and files use for them."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._items: dict[str, Any] = {}

    def add(self, *aliases: str) -> Callable[[Item], Item]:
        """Register a class or function under its own name and the aliases: `catalog.add("mse")(item)`."""

        def register(item: Any) -> Any:
            self._items.update(dict.fromkeys((item.__name__, *aliases), item))
            return item

        return register

    def find(self, name: str) -> Any:
        """The user's own come first. Keras 2 put "Custom>" before some built-in names."""
        item = find_custom(name) or self._items.get(name.removeprefix("Custom>"))
        if item is None:
            raise ValueError(
                f"Unknown {self.kind} {name!r}. If it is your own, pass it in `custom_objects` or decorate "
                f"it with `register_keras_serializable`. Built in: {', '.join(sorted(self._items))}."
            )
        return item

    def get(self, identifier: Any) -> T:
        """An object from a name, a config, a class or the object itself."""
        if isinstance(identifier, dict):
            name, config = (
                identifier.get("registered_name") or identifier["class_name"],
                identifier.get("config"),
            )
            if identifier["class_name"] == "function":
                return self.find(str(config))
            cls = self.find(name)
            return cls.from_config(config or {}) if hasattr(cls, "from_config") else cls(**(config or {}))
        item = self.find(identifier) if isinstance(identifier, str) else identifier
        return item() if isinstance(item, type) else item
