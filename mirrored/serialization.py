"""Objects as JSON-ready configs, and back. A name is only ever looked up in a table, never imported."""

import inspect
from collections import Counter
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
_numbers: ContextVar[dict[Any, int] | None] = ContextVar("layer_numbers", default=None)
_revived: ContextVar[dict[Any, Any] | None] = ContextVar("revived_layers", default=None)
_originals: ContextVar[dict[str, Any] | None] = ContextVar("originals", default=None)
_catalogs: list["Catalog[Any]"] = []

KERAS_2 = "Keras2"  # the package name, in configs, of variants that keep Keras 2's behaviour
_SHARED = "shared_object_id"
_KERAS_MODULES = {"Functional": "keras.src.models.functional", "SeedGenerator": "keras.random"}


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)


def register_keras_serializable(package: str = "Custom", name: str | None = None) -> Callable[[T], T]:
    """A decorator that registers your class or function, so that loading needs no `custom_objects`.

    Files store it as "package>name". `name` defaults to its own.
    """

    def register(item: Any) -> Any:
        full_name = f"{package}>{name or item.__name__}"
        _registered[full_name], _registered_names[item] = item, full_name
        return item

    return register


@contextmanager
def custom_object_scope(custom_objects: Mapping[str, Any] | None) -> Iterator[None]:
    """A context manager in which loading finds your classes and functions by these names."""
    with _setting(_scoped, {**(_scoped.get() or {}), **(custom_objects or {})}):
        yield


def get_custom_objects() -> dict[str, Any]:
    """The dict of names that `register_keras_serializable` fills. Entries that you add are used too."""
    return _registered


def get_registered_name(obj: Any) -> str:
    """What files call this class or function: "package>name" if it is registered, and else its own name."""
    return name_of(obj)


def get_registered_object(name: str, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """Your class or function of this name, among those registered or in `custom_objects`, or None."""
    with custom_object_scope(custom_objects):
        return find_custom(name)


def name_of(item: Any) -> str:
    """What a config calls a class or function."""
    return _registered_names.get(item) or getattr(item, "__name__", type(item).__name__)


def find_custom(name: str) -> Any:
    """The user's class or function of this name, or None."""
    scoped = _scoped.get() or {}
    return scoped.get(name) or _registered.get(name) or scoped.get(name.rpartition(">")[2])


def serialize(value: Any) -> Any:
    """Convert `value` for JSON: objects become `{"class_name", "config"}`, functions names, and arrays lists."""
    if isinstance(value, dict):
        return {key: serialize(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [serialize(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.dtype):
        return value.name
    if hasattr(value, "get_config") and not isinstance(value, type):
        return _entry(value)
    if not callable(value):
        return value
    name = name_of(value) if hasattr(value, "__name__") or value in _registered.values() else f"<{name_of(value)}>"
    return _noted(name, value)


def _entry(item: Any) -> dict[str, Any]:
    cls = type(item)
    entry = {"class_name": _noted(name_of(cls), cls), "config": serialize(item.get_config())}
    if name := _name_with_slash(entry["config"], item):
        entry["name"], entry["config"]["name"] = name, name.replace("/", "_")
    if _is_ours(cls):  # only Keras reads "module"
        kind = "optimizers.schedules" if "schedule" in cls.__module__ else cls.__module__.split(".")[1]
        entry["module"] = _KERAS_MODULES.get(cls.__name__, f"keras.{kind}")
    if (numbers := _numbers.get()) is not None and hasattr(item, "_sublayers"):
        entry[_SHARED] = numbers.setdefault(item, len(numbers) + 1)
    return entry


def _name_with_slash(config: Any, owner: Any) -> str | None:
    """A layer's name if it has a slash. Keras 2 allowed that, but constructors do not, so it is set afterwards."""
    name = config.get("name") if isinstance(config, dict) and hasattr(owner, "_sublayers") else None
    return name if isinstance(name, str) and "/" in name else None


def _from_config(cls: Any, config: dict[str, Any], name: Any = None) -> Any:
    """`name` is the one beside the config, which `_entry` puts there if it has a slash."""
    name = _name_with_slash(config, cls) or _name_with_slash({"name": name}, cls)
    if name is None:
        return cls.from_config(config)
    layer = cls.from_config(config | {"name": name.replace("/", "_")})
    layer.name = name
    return layer


def _noted(name: str, item: Any) -> str:
    """During `copy_from_config`, record which object `name` stands for, so that it need not be registered."""
    if (originals := _originals.get()) is None or _is_ours(item):
        return name
    while originals.setdefault(name, item) is not item:
        name += "_"
    return name


def objects_in(config: Any) -> Iterator[dict[str, Any]]:
    """Every `{"class_name": ...}` in a config, outer ones first."""
    pending = [config]
    while pending:
        value = pending.pop()
        if isinstance(value, dict) and "class_name" in value:
            yield value
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value


def with_shared_layers(make_config: Callable[[], T]) -> T:
    """Call `make_config`, and give an id to each layer that appears in the result more than once."""
    if _numbers.get() is not None:
        return make_config()
    with _setting(_numbers, {}):
        config = make_config()
    entries = [entry for entry in objects_in(config) if _SHARED in entry]
    counts = Counter(entry[_SHARED] for entry in entries)
    for entry in entries:
        if counts[entry[_SHARED]] == 1:
            del entry[_SHARED]
    return config


@contextmanager
def reviving() -> Iterator[None]:
    """Inside, the entries to which `with_shared_layers` gave the same id are deserialized as one layer."""
    known = _revived.get()
    with _setting(_revived, {} if known is None else known):
        yield


def copy_from_config(item: Any) -> Any:
    """A new object like this one. The classes and functions in its config need not be registered."""
    originals: dict[str, Any] = {}
    with _setting(_originals, originals), _setting(_numbers, None):
        config = with_shared_layers(lambda: serialize(item.get_config()))
    with custom_object_scope(originals), _setting(_revived, {}):
        return _from_config(type(item), config)


def serialize_keras_object(obj: Any) -> Any:
    """A JSON-ready config for a layer, loss, function or the like. Use it in your own `get_config`."""
    config = serialize(obj)
    return {"class_name": "function", "config": config} if callable(obj) and isinstance(config, str) else config


def deserialize_keras_object(
    config: Any, custom_objects: Mapping[str, Any] | None = None, safe_mode: bool = True
) -> Any:
    """The inverse of `serialize_keras_object`. Use it in your own `from_config`.

    `custom_objects` maps names to your own classes and functions. `safe_mode` is ignored: no code is ever loaded.
    """
    with custom_object_scope(custom_objects):
        if isinstance(config, list | tuple):
            return [deserialize_keras_object(item) for item in config]
        if not isinstance(config, dict):
            return config
        if "class_name" not in config:
            return {key: deserialize_keras_object(item) for key, item in config.items()}
        name = config["config"] if config["class_name"] == "function" else config["class_name"]
        module = str(config.get("module"))
        # Some names are both a loss and a metric. The module, then the kind, settles that.
        best = max(_catalogs, key=lambda c: (name in c._items, c.kind in module, c.kind == "layer", c.kind == "loss"))
        return best.get(config)


@cache
def _parameters(cls: type[Any]) -> tuple[tuple[str, ...], bool]:
    """The named parameters of the class's own constructor, and whether it passes others on."""
    if "__init__" not in vars(cls):
        return (), True
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    named = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


class Configurable:
    """Provides `get_config` to a built-in class that stores each constructor argument under the same name.

    For a user's subclass that does not define `get_config`, it returns the arguments that the constructor was called
    with.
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
        """The constructor's arguments, ready for JSON."""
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
        """Make a new instance from the result of `get_config`."""
        return cls(**config)


def _is_ours(item: Any) -> bool:
    return str(getattr(item, "__module__", "")).startswith("mirrored.")


class Catalog(Generic[T]):
    """A registry of the built-in objects of one kind, such as losses, by the names that scripts and files use."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._items: dict[str, Any] = {}
        _catalogs.append(self)

    def add(self, *aliases: str) -> Callable[[Item], Item]:
        """Register a class or function under its own name and the aliases: `catalog.add("mse")(item)`."""

        def register(item: Any) -> Any:
            self._items.update(dict.fromkeys((item.__name__, *aliases), item))
            return item

        return register

    def add_variant(self, package: str) -> Callable[[Item], Item]:
        """Register another meaning of a built-in name. Configs call it "package>name", which Keras refuses."""

        def register(item: Any) -> Any:
            _registered_names[item] = name = f"{package}>{item.__name__}"
            self._items[name] = item
            return item

        return register

    def find(self, name: str) -> Any:
        """Look up a name, among the user's objects first. Keras 2 prefixed some built-in names with "Custom>"."""
        item = find_custom(name) or self._items.get(name.removeprefix("Custom>"))
        if item is None:
            built_in = ", ".join(sorted(key for key in self._items if ">" not in key))
            raise ValueError(
                f"Unknown {self.kind} {name!r}. If it is your own, pass it in `custom_objects` or decorate "
                f"it with `register_keras_serializable`. Built in: {built_in}."
            )
        return item

    def get(self, identifier: Any) -> T:
        """An object from a name, a config, a class or the object itself."""
        if not isinstance(identifier, dict):
            item = self.find(identifier) if isinstance(identifier, str) else identifier
            return item() if isinstance(item, type) else item
        known, number = _revived.get(), identifier.get(_SHARED, identifier.get("mirrored_id"))  # as format 1 had it
        if known is None or number is None or self.kind != "layer":
            return self._make(identifier)
        if number not in known:
            known[number] = self._make(identifier)
        return known[number]

    def _make(self, entry: dict[str, Any]) -> Any:
        config = entry.get("config")
        if entry["class_name"] == "function":
            return self.find(str(config))
        if self.kind == "metric" and entry.get("module") == "keras.losses":  # a loss may serve as a metric
            return next(catalog for catalog in _catalogs if catalog.kind == "loss").get(entry)
        cls = self.find(entry.get("registered_name") or entry["class_name"])
        if hasattr(cls, "from_config"):
            return _from_config(cls, dict(config or {}), entry.get("name"))
        return cls(**(config or {})) if isinstance(cls, type) else cls  # a file never gets to call a function
