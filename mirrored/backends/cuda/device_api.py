"""The `DeviceApi` of a GPU, and our uses of CuPy, which only users' own code and arrays need."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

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
        raise ImportError(f"{what} needs CuPy: pip install '.[cuda13]' in your clone of mirrored, or '.[cuda12]'.")
    return cupy_module()


@cache
def _borrowed_stream_type() -> Any:
    """A CuPy stream class that never destroys its stream, as some versions do even with a foreign one."""
    return type("Stream", (cupy_module().cuda.Stream,), {"__del__": lambda self: None})


@contextmanager
def activated(device: Device) -> Iterator[None]:
    """Make the card's context and stream current. CuPy's own `with Device` would end by making a context on card 0."""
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
    """A CuPy array over our memory, which it keeps alive."""
    cupy = _required_cupy("An array on a GPU")
    with memory.context.primary:
        borrowed = cupy.cuda.UnownedMemory(memory.address, memory.nbytes, memory, memory.context.device.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(borrowed, 0))


def to_dlpack(memory: driver.DeviceMemory, shape: tuple[int, ...], dtype: np.dtype, options: dict[str, Any]) -> Any:
    """A capsule that keeps the memory alive. CuPy makes it, and checks the consumer's options."""
    with memory.context.primary:
        return view(memory, shape, dtype).__dlpack__(**options)


class ForeignMemory(NamedTuple):
    """Another library's device memory, which serves as a block for as long as its `owner` is kept."""

    context: driver.Context
    address: int
    nbytes: int
    owner: object


def borrow(array: Any) -> tuple[Device, ForeignMemory, tuple[int, ...], np.dtype]:
    """The card, memory, shape and dtype of a dense array on a GPU. Wait for the whole card before reading it."""
    if hasattr(array, "__dlpack__"):
        device = cards.usable_gpus()[array.__dlpack_device__()[1]]
        with activated(device):  # the producer orders its work before this stream
            array = _required_cupy("DLPack on a GPU").from_dlpack(array)
        interface, dtype = array.__cuda_array_interface__, array.dtype  # which can be bfloat16, unlike a `typestr`
    else:
        interface, gpus = array.__cuda_array_interface__, cards.usable_gpus()
        device, dtype = gpus[driver.card_of(interface["data"][0], gpus[0])], np.dtype(interface["typestr"])
    shape = tuple(interface["shape"])
    dense = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axes = zip(shape, interface.get("strides") or dense, dense, strict=True)
    if interface.get("mask") is not None or any(size > 1 and step != wanted for size, step, wanted in axes):
        raise BufferError("An array on a GPU can be shared only if it is contiguous, in C order. Copy it first.")
    memory = ForeignMemory(driver.context_of(device), interface["data"][0], dtype.itemsize * math.prod(shape), array)
    return device, memory, shape, dtype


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
