"""Nests: lists, tuples and dicts, to any depth, with anything else as a leaf."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from mirrored.omitted import explain_omitted

T = TypeVar("T")

_CONTAINERS = (list, tuple, dict)
_LARGE = 256  # items in a container
_FEW = 16  # so few items are not the rows of a table: one may be data, and the next a list of layers
_MOST_TYPES = 512


def flatten(nest: Any) -> list[Any]:
    """The leaves in order. As in Keras, a dict is read in the order of its sorted keys."""
    if not isinstance(nest, _CONTAINERS):
        return [nest]
    leaves = []
    for item in [nest[key] for key in sorted(nest)] if isinstance(nest, dict) else nest:
        leaves += flatten(item) if isinstance(item, _CONTAINERS) else [item]
    return leaves


def map_structure(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """A nest of the same form, with `function` applied in `flatten`'s order to a leaf from each nest."""
    if others:
        if any(form(other) != form(nest) for other in others):
            raise ValueError("`map_structure` needs nests of the same form, but their lengths or keys differ.")
        return pack_like(nest, map(function, flatten(nest), *map(flatten, others)))
    if isinstance(nest, dict):
        mapped = {key: map_structure(function, nest[key]) for key in sorted(nest)}
        return {key: mapped[key] for key in nest}
    if isinstance(nest, (list, tuple)):
        return rebuild(nest, [map_structure(function, item) for item in nest])
    return function(nest)


def rebuild(like: list[Any] | tuple[Any, ...], items: Iterable[Any]) -> Any:
    """A list, a tuple or a named tuple of `items`, whichever `like` is."""
    if isinstance(like, list):
        return list(items)
    return type(like)(*items) if hasattr(like, "_fields") else tuple(items)


def pack_like(nest: Any, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    remaining = iter(leaves)
    return map_structure(lambda _: next(remaining), nest)


def form(nest: Any) -> Hashable:
    """Equal for nests that differ only in their leaves."""
    if isinstance(nest, dict):
        return dict, tuple((key, form(nest[key])) for key in sorted(nest))
    if isinstance(nest, list | tuple):
        return list, tuple(form(item) for item in nest)
    return None


def unsorted_keys(nest: Any) -> list[Any]:
    """The keys of the first dict in the nest that was not written in sorted order, or [] if there is none."""
    if isinstance(nest, dict) and list(nest) != sorted(nest):
        return list(nest)
    return next(filter(None, map(unsorted_keys, _items(nest))), []) if isinstance(nest, _CONTAINERS) else []


class Finder:
    """Searches one object's attributes repeatedly, without rescanning large containers of data each time.

    It caches the types found in a large container until its length, or the caller's `stamp`, changes.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Hashable, set[type]]] = {}  # by the id of the container

    def __reduce__(self) -> tuple[Any, ...]:
        return Finder, ()

    def find(self, attributes: dict[str, Any], cls: type[T], stamp: Hashable = None) -> list[tuple[str, T]]:
        """The instances of `cls` at any depth, each with the name of its attribute. Dicts keep their own order."""
        known, self._known, matters = self._known, {}, _types_that_matter(cls)
        return [
            (name, item)
            for name, value in attributes.items()
            if matters[type(value)]
            for item in self._search(value, cls, known, stamp)
        ]

    def _search(self, value: Any, cls: type[T], known: dict[int, Any], stamp: Hashable) -> list[T]:
        if issubclass(type(value), cls):
            return [value]
        if len(value) > _FEW and _estimated_size(value) > _LARGE and not self._holds(value, cls, known, stamp):
            return []
        matters = _types_that_matter(cls)
        return [x for item in _items(value) if matters[type(item)] for x in self._search(item, cls, known, stamp)]

    def _holds(self, container: Any, cls: type, known: dict[int, Any], stamp: Hashable) -> bool:
        entry, version = known.get(id(container)), (len(container), stamp)
        if entry is None or entry[1] != version:
            entry = container, version, _leaf_types(container)
        self._known[id(container)] = entry
        return any(issubclass(found, cls) for found in entry[2])


class _TypesThatMatter(dict[type, bool]):
    """Caches whether a type is `cls` or a container. Each epoch searches the model, and `isinstance` is slower."""

    def __init__(self, cls: type) -> None:
        self._wanted = cls, *_CONTAINERS

    def __missing__(self, kind: type) -> bool:
        if len(self) > _MOST_TYPES:  # the cache keeps types alive, so bound it
            self.clear()
        matters = self[kind] = issubclass(kind, self._wanted)
        return matters


_types_that_matter: Callable[[type], _TypesThatMatter] = functools.cache(_TypesThatMatter)


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _estimated_size(container: Any) -> int:
    """The number of items at all depths, if every item is like the first, as the rows of a table are."""
    first = next(iter(_items(container)), None) if _FEW < len(container) <= _LARGE else None
    return len(container) * (max(_estimated_size(first), 1) if isinstance(first, _CONTAINERS) else 1)


def _leaf_types(container: Any) -> set[type]:
    types = set(map(type, _items(container)))
    if not any(issubclass(found, _CONTAINERS) for found in types):
        return types
    inner = [leaf for item in _items(container) if isinstance(item, _CONTAINERS) for leaf in _items(item)]
    return types | _leaf_types(inner)


if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists
    __getattr__ = explain_omitted(
        __name__,
        {
            r"assert_same_\w+ flatten_with_path is_nested lists_to_tuples map_\w+ pack_sequence_as traverse": (
                "There are `flatten` and `map_structure`. For more, use the package `optree`."
            ),
        },
    )
