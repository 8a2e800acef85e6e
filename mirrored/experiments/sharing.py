"""Arrays that all workers read from one copy.

The memory is a file with no name, which workers get as a descriptor. So it takes no room in /dev/shm, no other
user can open it, and it goes with the last process that has it, however that ends.
"""

import mmap
import os
import tempfile
import weakref
from typing import Any, NamedTuple, Self

import numpy as np

from mirrored.graph.tensor import Array


class Segment(mmap.mmap):
    """A read-only mapping of a whole file, whose descriptor it owns."""

    descriptor: int

    @classmethod
    def of(cls, descriptor: int) -> Self:
        segment = cls(descriptor, 0, access=mmap.ACCESS_READ)
        segment.descriptor = descriptor
        weakref.finalize(segment, os.close, descriptor).atexit = False
        return segment


class View(NamedTuple):
    """Where in its segment an array lies."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    strides: tuple[int, ...]

    @staticmethod
    def of(array: Array, segment: Segment) -> "View":
        offset = array.ctypes.data - np.frombuffer(segment, np.uint8).ctypes.data
        return View(array.shape, array.dtype, offset, array.strides)

    def on(self, segment: Segment) -> Array:
        return np.ndarray(self.shape, self.dtype, segment, self.offset, self.strides)


def share(array: Any) -> Any:
    """Copy an array into shared memory, so that a `Pool`'s jobs all read one copy of it.

    The result is an ordinary read-only NumPy array. Pass it, or a slice of it, to `Pool.submit`. A tuple or dict of
    arrays gives a tuple or dict. The memory is freed when the last process drops the array.

    ```pycon
    >>> data = mirrored.experiments.share(np.arange(6).reshape(3, 2))
    >>> data.shape, data.flags.writeable
    ((3, 2), False)

    ```
    """
    if isinstance(array, tuple):
        return tuple(map(share, array))
    if isinstance(array, dict):
        return {name: share(value) for name, value in array.items()}
    if segment_of(array) is not None:
        return array
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("`share` would lose a masked array's mask. Share its `.data` and its `.mask` separately.")
    array = np.asarray(array)
    if array.dtype.hasobject:
        raise TypeError("`share` needs an array of numbers or fixed-width text, but got Python objects.")
    descriptor = _unnamed_file()
    try:
        _fill(descriptor, array)
    except BaseException:
        os.close(descriptor)
        raise
    return np.ndarray(array.shape, array.dtype, Segment.of(descriptor))


def segment_of(value: object) -> Segment | None:
    """The shared segment that holds `value`, or None if it is not a plain array in shared memory."""
    if type(value) is not np.ndarray or not value.size:
        return None
    owner: Any = value
    while owner is not None and not isinstance(owner, Segment):
        owner = getattr(owner, "base", None)
    return owner


def _unnamed_file() -> int:
    try:
        return os.memfd_create("mirrored-share")
    except (AttributeError, OSError):  # the page cache of a file on disk is one copy too
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


def _fill(descriptor: int, array: Array) -> None:
    nbytes = max(array.nbytes, 1)
    os.ftruncate(descriptor, nbytes)
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, nbytes)  # otherwise, running out of memory would be a SIGBUS
        except OSError as error:
            raise MemoryError(f"There is no room to share {nbytes:,} bytes: {error.strerror}.") from None
    np.ndarray(array.shape, array.dtype, mmap.mmap(descriptor, nbytes))[...] = array
