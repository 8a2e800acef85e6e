"""A GPU's side of `Device`, and all that we do with CuPy, which only users' own code needs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from mirrored.backends.cuda import driver, probe, transfers
from mirrored.devices import cards, nvml
from mirrored.devices.device import Device
from mirrored.devices.state import per_process

copy, connect = transfers.copy, probe.connect


@per_process
def cupy_module() -> Any:
    try:
        import cupy
    except ImportError:
        return None
    return cupy


def _required_cupy(what: str) -> Any:
    if cupy_module() is None:
        raise ImportError(f"{what} needs CuPy: pip install '.[cupy13]' in your clone of mirrored, or '.[cupy12]'.")
    return cupy_module()


@cache
def _borrowed_stream_type() -> Any:
    """Some versions of CuPy destroy a foreign stream along with their wrapper of it."""
    return type("Stream", (cupy_module().cuda.Stream,), {"__del__": lambda self: None})


@contextmanager
def activated(device: Device) -> Iterator[None]:
    """CuPy follows the driver's current context. Its own `with Device` would end by making a context on card 0."""
    own = driver.stream_of(device)
    with own.context.primary, _borrowed_stream_type().from_external(own) if cupy_module() else nullcontext():
        yield


def stream(device: Device) -> Any:
    if device.user_stream:
        return device.user_stream.owner
    _required_cupy("`Device.stream`")
    own = driver.stream_of(device)
    with own.context.primary:
        return _borrowed_stream_type().from_external(own)


def put(device: Device, array: Any) -> Any:
    cupy = _required_cupy("`Device.put` on a GPU")
    if isinstance(array, cupy.ndarray):
        with driver.context_of(cards.usable_gpus()[array.device.id]) as source:
            source.synchronize()  # whichever stream is writing it
            if source.device != device.whole:
                array = array.get()  # CuPy's own copy would turn on peer access, unverified
    with activated(device):
        copy = cupy.array(array if isinstance(array, cupy.ndarray) else np.asarray(array))
        driver.stream_of(device).synchronize()
    return copy


def view(memory: driver.DeviceMemory, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    cupy = _required_cupy("An array on a GPU")
    with memory.context.primary:
        borrowed = cupy.cuda.UnownedMemory(memory.address, memory.nbytes, memory, memory.context.device.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(borrowed, 0))


def prepare_slices(device: Device, count: int) -> None:
    if count > 1:
        driver.context_of(device).sm_partitions(count)


def memory_free(device: Device) -> int | None:
    return driver.context_of(device.whole).memory_free() if cards.has_context(device) else nvml.memory_free(device)


def release_memory(device: Device) -> None:
    if sys.modules.get("cupy") and cupy_module():
        with driver.exclusive, driver.context_of(device.whole):
            cupy_module().get_default_memory_pool().free_all_blocks()
            cupy_module().get_default_pinned_memory_pool().free_all_blocks()


def synchronize(device: Device) -> None:
    if cards.has_context(device):
        driver.context_of(device.whole).synchronize()
