"""Keeping values in temporary files until their first step, so that a worker's host never holds a whole model.

A worker cannot just take its shard when it loads a file. The others may load another file, or none, and it must then
be able to send them all of each value.
"""

import hashlib
import math
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from tempfile import TemporaryFile

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Shape
from mirrored.runtime.initial_values import Deferred, Recipe
from mirrored.runtime.storage import Storage

_LEAST_BYTES = 1 << 14
_FILE_BYTES = 1 << 30  # Values share a file, since a process may open only so many. It lasts as long as any of them.


class _File:
    """It has no name, so the system frees it when its last value has gone, or the process is killed."""

    def __init__(self) -> None:
        self._file = TemporaryFile(buffering=0, prefix="mirrored-")  # noqa: SIM115
        self._lock, self.size = threading.Lock(), 0
        weakref.finalize(self, self._file.close)

    def append(self, data: Array) -> int:
        """Write the bytes, and return their offset."""
        with self._lock:
            self._file.seek(offset := self.size)
            data.tofile(self._file)
            self.size += data.size
            return offset

    def read(self, offset: int, count: int) -> Array:
        with self._lock:
            self._file.seek(offset)
            return np.fromfile(self._file, np.uint8, count)


_files = weakref.WeakSet[_File]()


@dataclass(frozen=True)
class _Spooled(Recipe):
    digest: str  # by which workers that have loaded the same value know that they need not send it
    file: _File = field(repr=False)
    offset: int = field(repr=False)

    def array(self, shape: Shape, dtype: str) -> Array:
        data = self.file.read(self.offset, math.prod(shape) * dtypes.ITEMSIZE[dtype])
        return data.view(dtypes.to_numpy(dtype)).reshape(shape)


def spool(storage: Storage, value: Array, parts: Sequence[Array] = ()) -> None:
    """As `Storage.set`, but the arrays wait on disk until they are needed."""
    storage.set(_on_disk(value), list(map(_on_disk, parts)))


def _on_disk(value: Array) -> Array | Deferred:
    """A lazy copy of the value, or the value itself if it is small or the disk is full."""
    if value.nbytes >= _LEAST_BYTES:
        data = dtypes.as_bytes(np.ascontiguousarray(value))
        with suppress(OSError):
            _files.add(file := next((each for each in _files if each.size < _FILE_BYTES), None) or _File())
            recipe = _Spooled(hashlib.sha256(data.data).hexdigest(), file, file.append(data))
            return Deferred(value.shape, value.dtype, recipe)
    return value
