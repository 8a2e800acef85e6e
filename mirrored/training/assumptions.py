"""Noticing that Python values have changed since a trace turned them into constants."""

import argparse
import dataclasses
import dis
import functools
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from mirrored.graph.operators import Operators
from mirrored.layers.reads import Observed, Reads, Record, recording_reads
from mirrored.serialization import Configurable
from mirrored.variables import Variable

# Larger values count as unchanged while they are the same object of the same size, so that a check stays quick.
_MOST_ITEMS, _MOST_BYTES, _MOST_DEPTH = 256, 1 << 16, 8
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_BOOKKEEPING = frozenset({"_arguments", "_assigned_at", "_declared", "_finder", "_nodes", "_updated"})
_MISSING = object()
_tracing = threading.RLock()  # tracing builds layers, which two threads must not do at once


class Assumptions:
    """The attributes of layers that some traces have read, and the values that they had."""

    def __init__(self) -> None:
        self._record: Record = {}
        self._watched: list[tuple[weakref.ref[Any], list[str]]] = []
        self._values: list[Any] = []
        self._version = 0

    def version(self) -> int:
        """A number that goes up when one of the values has changed. Traces from before that are stale."""
        if self._values != self._snapshot():
            self._record, self._watched, self._values = {}, [], []
            self._version += 1
        return self._version

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Trace inside. What the trace itself changes does not make it, or earlier ones, stale."""
        with _tracing:
            self.version()
            try:
                with recording_reads(self._record):
                    yield
            finally:
                self._watched = [(reads.owner, _worth_watching(reads)) for reads in self._record.values()]
                self._values = self._snapshot()

    def _snapshot(self) -> list[Any]:
        seen: set[int] = set()
        with recording_reads(None):
            return [_attributes(owner(), names, seen) for owner, names in self._watched]


def _worth_watching(reads: Reads) -> list[str]:
    """Not the library's private methods and constants, which are most of what a call reads."""
    if (owner := reads.owner()) is None:
        return []
    names = reads.names - reads.overwritten - _BOOKKEEPING
    is_users = not _is_library(type(owner))
    return [n for n in names if not n.startswith("__") and (is_users or n in vars(owner) or not n.startswith("_"))]


def _attributes(owner: Any, names: list[str], seen: set[int]) -> list[Any]:
    """As they are stored. A property is not run: the trace has recorded what it reads."""
    own, cls = getattr(owner, "__dict__", {}), type(owner)
    values = (own[name] if name in own else getattr(cls, name, _MISSING) for name in names)
    return [_summary(value, seen, _MOST_DEPTH) for value in values]


class _Same:
    """Equal for the very same object. Where it can, it does not keep that object alive."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        try:
            self._kept: Any = weakref.ref(value)
        except TypeError:
            self._kept = lambda: value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._id == other._id and self._kept() is other._kept()


def _summary(value: Any, seen: set[int], depth: int) -> Any:
    """Something that compares equal for as long as `value` would give the same trace."""
    if type(value) in _PLAIN:
        return type(value), value
    if isinstance(value, np.ndarray | np.generic):
        return (value.shape, value.dtype, value.tobytes()) if value.nbytes <= _MOST_BYTES else _Same(value)
    is_container = isinstance(value, list | tuple | dict | set)
    if is_container and (len(value) > _MOST_ITEMS or not depth):
        return _Same(value), len(value)
    if is_container:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return [_summary(item, seen, depth - 1) for item in items]
    if isinstance(value, types.MethodType):  # each lookup makes a new one
        return _summary([value.__func__, value.__self__], seen, depth)
    if id(value) in seen or not depth:
        return _Same(value)
    seen.add(id(value))
    return _Same(value), [_summary(part, seen, depth - 1) for part in _parts(value)]


def _parts(value: Any) -> list[Any]:
    """The values inside an object that may shape a trace. A layer has none here: its reads are recorded."""
    if isinstance(value, Variable):
        return [value.trainable, value.autocast, value.regularizer, value.constraint]
    if isinstance(value, Observed | Operators | type | types.ModuleType):
        return []
    if isinstance(value, types.FunctionType):
        return [] if _is_library(value) else _free_variables(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    holds_settings = isinstance(value, Configurable | types.SimpleNamespace | argparse.Namespace)
    if holds_settings or dataclasses.is_dataclass(value) or not _is_library(type(value)):
        return [part for name, part in getattr(value, "__dict__", {}).items() if name not in _BOOKKEEPING]
    return []


def _is_library(definition: Any) -> bool:
    package = str(definition.__module__).partition(".")[0]
    return package in ("mirrored", "numpy") or package in sys.stdlib_module_names


def _free_variables(function: types.FunctionType) -> list[Any]:
    values = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _global_names(part)]
    return list(dict.fromkeys(own + inner))
