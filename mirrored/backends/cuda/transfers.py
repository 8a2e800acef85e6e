"""Copies of users' arrays. CuPy's own copies would enable peer access without testing it."""

from typing import Any

import numpy as np

from mirrored.backends.cuda import driver
from mirrored.backends.cuda.staging import PINNED_CHUNK_BYTES
from mirrored.devices import links
from mirrored.devices.copying import device_of
from mirrored.graph.dtypes import as_bytes
from mirrored.graph.tensor import Array


class _DeviceArray:
    def __init__(self, array: Any, argument: str) -> None:
        if not array.flags.c_contiguous:
            raise ValueError(f"`{argument}` is on a GPU, so it must be contiguous. See `cupy.ascontiguousarray`.")
        self.device, self.address = device_of(array), array.__cuda_array_interface__["data"][0]
        self.stream = driver.stream_of(self.device)
        self.stream.context.synchronize()  # whichever stream is using the array

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.stream.copy(target, source, nbytes)
        self.stream.synchronize()


def copy(destination: Any, source: Any) -> None:
    """Copy between two arrays of one shape and dtype, at least one of which is on a card."""
    if not source.nbytes:
        return
    if isinstance(destination, np.ndarray):
        dense = destination if destination.flags.c_contiguous else np.empty(destination.shape, destination.dtype)
        _through_host(as_bytes(dense), _DeviceArray(source, "source"), source.nbytes)
        if dense is not destination:
            destination[...] = dense
    elif isinstance(source, np.ndarray):
        _through_host(_DeviceArray(destination, "destination"), as_bytes(np.ascontiguousarray(source)), source.nbytes)
    else:
        target, origin = _DeviceArray(destination, "destination"), _DeviceArray(source, "source")
        if links.verified([target.device, origin.device]).links[0][1] == links.NO_ACCESS:
            _through_host(target, origin, source.nbytes)
        else:
            target.copy(target.address, origin.address, source.nbytes)


def _through_host(target: _DeviceArray | Array, source: _DeviceArray | Array, nbytes: int) -> None:
    context = next(end.stream.context for end in (target, source) if isinstance(end, _DeviceArray))
    pinned = driver.PinnedMemory(context, min(nbytes, PINNED_CHUNK_BYTES))
    for start in range(0, nbytes, PINNED_CHUNK_BYTES):
        size = min(PINNED_CHUNK_BYTES, nbytes - start)
        if isinstance(source, _DeviceArray):
            source.copy(pinned.address, source.address + start, size)
        else:
            pinned.bytes[:size] = source[start : start + size]
        if isinstance(target, _DeviceArray):
            target.copy(target.address + start, pinned.address, size)
        else:
            target[start : start + size] = pinned.bytes[:size]
