"""Guards on traces: detecting that a Python value which a trace treated as a constant has changed since."""

import argparse
import dataclasses
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from mirrored.graph.operators import Operators
from mirrored.layers.reads import Observed, Reads, Record, recording_reads
from mirrored.serialization import Configurable
from mirrored.training.bytecode import attributes_read, first_parameter, global_names
from mirrored.variables import Variable

# Larger values count as unchanged while they are the same object of the same size, so that a check stays quick.
MOST_ITEMS, MOST_BYTES, _MOST_DEPTH = 256, 1 << 16, 8
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
BOOKKEEPING = frozenset({"_arguments", "_assigned_at", "_declared", "_finder", "_nodes", "_updated"})
_ARRAYS, _CONTAINERS = (np.ndarray, np.generic), (list, tuple, dict, set)
_OPAQUE = Observed, Operators, type, types.ModuleType
_SETTINGS = Configurable, types.SimpleNamespace, argparse.Namespace
_MISSING = object()
T = TypeVar("T")
_tracing = threading.RLock()  # tracing builds layers, which two threads must not do at once


class Assumptions:
    """The attributes of layers that some traces have read, and the values that they had."""

    def __init__(self) -> None:
        self._record: Record = {}
        self._watched: list[tuple[weakref.ref[Any], list[str]]] = []
        self._values: list[Any] = []
        self._version = 0

    def version(self, roots: Sequence[Any] = ()) -> int:
        """A number that goes up when a recorded value or one of the `roots` changes, which makes traces stale."""
        if self._values != self._snapshot(roots):
            self._record, self._watched = {}, []
            self._values = self._snapshot(roots)
            self._version += 1
        return self._version

    @contextmanager
    def recording(self, roots: Callable[[], Sequence[Any]] = tuple) -> Iterator[None]:
        """Record what a trace inside the block reads. Changes that the trace itself makes do not count as stale."""
        with _tracing:
            self.version(roots())
            before = _summaries(roots())
            try:
                with recording_reads(self._record):
                    yield
            finally:
                self._watched = [(reads.owner, _worth_watching(reads)) for reads in self._record.values()]
                self._values = self._snapshot(roots())
                self._values[: len(before)] = map(_without_scratch, before, self._values)

    def _snapshot(self, roots: Sequence[Any]) -> list[Any]:
        seen: set[int] = set()
        with recording_reads(None):
            return _summaries(roots) + [_attributes(owner(), names, seen) for owner, names in self._watched]


def _summaries(roots: Sequence[Any]) -> list[Any]:
    with recording_reads(None):
        return [_summary(root, set(), _MOST_DEPTH) for root in roots]


def reachable(value: Any, cls: type[T]) -> list[T]:
    """The instances of `cls` that `value` holds or that its code refers to, nearest first."""
    seen: dict[int, Any] = {}
    level = [value]
    for _ in range(_MOST_DEPTH):
        fresh = {id(item): item for item in level if type(item) not in _PLAIN and id(item) not in seen}
        seen |= fresh
        level = [part for item in fresh.values() for part in _contents(item)]
    return [item for item in seen.values() if isinstance(item, cls)]


def _contents(value: Any) -> list[Any]:
    if isinstance(value, _CONTAINERS):
        return [] if len(value) > MOST_ITEMS else list(value.values() if isinstance(value, dict) else value)
    return [value.__func__, value.__self__] if isinstance(value, types.MethodType) else _parts(value)


class _Picked(list[Any]):
    """Some of an object's attributes. The list is rebuilt for each check, so compare its items, not its identity."""


def used_by(function: Any, name: str, value: Any) -> Any:
    """The part of `value` that `function` depends on through its variable `name`: the attributes it reads, or all.

    Other attributes, such as a counter or a history, can then change without causing a new trace.
    """
    is_users = isinstance(value, types.SimpleNamespace | argparse.Namespace) or not _is_library(type(value))
    if not is_users or isinstance(value, Observed | type) or not name.isidentifier():
        return value
    names = attributes_read(function, name, type(value))
    if names is None:
        return value
    own = getattr(value, "__dict__", {})
    found = [own[each] if each in own else getattr(type(value), each, _MISSING) for each in names]
    is_hidden = any(item is _MISSING or isinstance(item, types.MemberDescriptorType) for item in found)
    return value if is_hidden else _Picked([_Same(value), *found])


def _worth_watching(reads: Reads) -> list[str]:
    """The attributes to guard. The library's private methods and constants are most reads, and never change."""
    if (owner := reads.owner()) is None:
        return []
    names = reads.names - reads.overwritten - BOOKKEEPING
    is_users, own = not _is_library(type(owner)), vars(owner)
    return [n for n in names if not n.startswith("__") and (is_users or n in own or not n.startswith("_"))]


def _attributes(owner: Any, names: list[str], seen: set[int]) -> list[Any]:
    """Summarize the attributes as stored. Properties are not run, since the trace recorded what they read."""
    own, cls = getattr(owner, "__dict__", {}), type(owner)
    values = [own[name] if name in own else getattr(cls, name, _MISSING) for name in names]
    return _summary_of_each(values, seen, _MOST_DEPTH)


class _Same:
    """Compares by identity. It holds its object by a weak reference where that is possible."""

    __slots__ = ("_id", "_kept")

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        try:
            self._kept: Any = weakref.ref(value)
        except TypeError:
            self._kept = lambda: value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._id == other._id and self._kept() is other._kept()


_AS_THEY_ARE = _PLAIN | {_Same, property}


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


def _without_scratch(before: Any, after: Any) -> Any:
    """The summary from `after` a trace, with wildcards for the counters and containers that the trace changed.

    Otherwise two functions that append to one list would make each other stale at every call.
    """
    match before, after:
        case list(), list():
            return list(map(_without_scratch, before, after)) if len(before) == len(after) else _Anything()
        case (_Same(), list(old)), (_Same() as same, list(new)) if before[0] == same:
            return same, [*map(_without_scratch, old, new), *new[len(old) :]]
        case (type(), int(old)), (type(), int(new)) if old != new and after[0] is int:
            return _Anything()
    return after


def _summary(value: Any, seen: set[int], depth: int) -> Any:
    """A snapshot of `value` that compares equal for as long as `value` would give the same trace."""
    if (kind := type(value)) in _AS_THEY_ARE or (kind is types.FunctionType and _is_library(value)):
        return kind, value
    if isinstance(value, Variable):  # the commonest remaining case, so test it early
        parts = value.trainable, value.autocast, value.regularizer, value.constraint
        return _Same(value), _summary_of_each(parts, seen, depth - 1) if depth else []
    if isinstance(value, _ARRAYS):
        if value.nbytes <= MOST_BYTES:
            return value.shape, value.dtype, value.tobytes()
        return _Same(value), value.flat[:: (value.size // MOST_ITEMS) | 1].tobytes()  # a sample catches most changes
    if isinstance(value, _Picked):
        return [_summary(item, seen, max(depth - 1, 0)) for item in value]
    is_container = isinstance(value, _CONTAINERS)
    if is_container and (len(value) > MOST_ITEMS or not depth):
        return _Same(value), len(value)
    if is_container:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return _summary_of_each(items, seen, depth - 1)
    if isinstance(value, types.MethodType) and not depth:
        return _Same(value.__func__), _Same(value.__self__)
    if isinstance(value, types.MethodType):  # each lookup creates a new bound method, so compare its parts
        return _summary(
            [value.__func__, used_by(value.__func__, first_parameter(value.__func__), value.__self__)], seen, depth
        )
    if id(value) in seen or not depth:
        return _Same(value)
    seen.add(id(value))
    return _Same(value), _summary_of_each(_parts(value), seen, depth - 1)


def _summary_of_each(values: Iterable[Any], seen: set[int], depth: int) -> list[Any]:
    return [(type(x), x) if type(x) in _AS_THEY_ARE else _summary(x, seen, depth) for x in values]


def _parts(value: Any) -> list[Any]:
    """The values inside an object that may shape a trace. A layer has none here: its reads are recorded."""
    if hasattr(type(value), "_trace_dependencies"):  # Keras's layers
        return value._trace_dependencies()
    if isinstance(value, _OPAQUE):
        return []
    if isinstance(value, types.FunctionType):
        return [] if _is_library(value) else [*_free_variables(value), value.__defaults__, value.__kwdefaults__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    holds_settings = isinstance(value, _SETTINGS)
    if holds_settings or dataclasses.is_dataclass(value) or not _is_library(type(value)):
        return [part for name, part in getattr(value, "__dict__", {}).items() if name not in BOOKKEEPING]
    return []


def _is_library(definition: Any) -> bool:
    return is_library_module(str(definition.__module__))


@functools.cache
def is_library_module(name: str) -> bool:
    """Whether a module belongs to mirrored, NumPy, Keras or the standard library, and so is not the user's."""
    package = name.partition(".")[0]
    return package in ("mirrored", "numpy", "keras", "keras_mirrored") or package in sys.stdlib_module_names


def _free_variables(function: types.FunctionType) -> list[Any]:
    values = {name: function.__globals__.get(name) for name in global_names(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return [used_by(function.__code__, name, value) for name, value in values.items()]
