"""Every raw CUDA call. Each object knows its card, because with one card a mix-up would go unnoticed.

A card's context is current only for the length of a call, so no other card is ever touched and other
libraries' current device is left alone.
"""

import ctypes
import gc
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as api

from mirrored.devices.device import Device
from mirrored.graph.tensor import Array

# Held while capturing, which freeing anything would spoil, and while using a library's handle.
exclusive = threading.RLock()


class CudaError(RuntimeError):
    pass


def _checked(result: tuple[Any, ...], where: Device) -> Any:
    status, *values = result
    if status:
        kind = MemoryError if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY else CudaError
        raise kind(f"{status.name} on {where.name}")
    return values[0] if len(values) == 1 else values


class Card:
    """A GPU's primary context. `with card:` makes it current."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._handle = _checked(api.cuDeviceGet(device.index), device)
        self._context = _checked(api.cuDevicePrimaryCtxRetain(self._handle), device)
        self._modules: dict[str, Any] = {}

    def __enter__(self) -> None:
        _checked(api.cuCtxPushCurrent(self._context), self.device)

    def __exit__(self, *exception: object) -> None:
        api.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self:
            return _checked(function(*arguments), self.device)

    def release_with(self, owner: object, function: Callable[..., Any], handle: Any) -> None:
        """Call `function(handle)` when `owner` goes. At exit the driver cleans up by itself."""
        weakref.finalize(owner, _release, self._context, function, handle).atexit = False

    def memory_free(self) -> int:
        return self.call(api.cuMemGetInfo)[0]

    def reach(self, peer: "Card") -> None:
        """Let copies from `peer` go directly, if the machine allows. If not, the driver stages them."""
        if self.call(api.cuDeviceCanAccessPeer, self._handle, peer._handle):
            with self:
                api.cuCtxEnablePeerAccess(peer._context, 0)  # already on, or too many peers: both are fine

    def has_module(self, source: str) -> bool:
        return source in self._modules

    def load_module(self, source: str, binary: bytes) -> None:
        self._modules[source] = self.call(api.cuModuleLoadData, binary)

    def kernel(self, source: str, name: str) -> "Kernel":
        return Kernel(self, self.call(api.cuModuleGetFunction, self._modules[source], name.encode()))


def _release(context: Any, function: Callable[..., Any], handle: Any) -> None:
    with exclusive:
        if not api.cuCtxPushCurrent(context)[0]:  # fails after a fatal error, and in a forked child
            function(handle)
            api.cuCtxPopCurrent()


@cache
def card_of(device: Device) -> Card:
    return Card(device)


class Kernel:
    def __init__(self, card: Card, handle: Any) -> None:
        self.card, self.handle = card, handle


class Memory:
    def __init__(self, card: Card, nbytes: int) -> None:
        self.card, self.nbytes = card, nbytes
        try:
            self.address = self._allocate()
        except MemoryError:
            gc.collect()  # a deleted model may be waiting for it
            self.address = self._allocate()
        card.release_with(self, api.cuMemFree, self.address)

    def _allocate(self) -> int:
        try:
            return int(self.card.call(api.cuMemAlloc, max(self.nbytes, 1)))
        except MemoryError:
            raise MemoryError(
                f"{self.card.device.name} is out of memory: {self.nbytes:,} more bytes are needed and "
                f"{self.card.memory_free():,} are free. Try a smaller batch size or mixed precision."
            ) from None


class PinnedMemory:
    """Host memory that every card can copy to and from while the host goes on."""

    def __init__(self, card: Card, nbytes: int) -> None:
        self.address = int(card.call(api.cuMemHostAlloc, nbytes, api.CU_MEMHOSTALLOC_PORTABLE))
        self.bytes: Array = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(self.address))
        card.release_with(self, api.cuMemFreeHost, self.address)


class Event:
    """A point in a stream. It exists only once recorded, so it cannot be waited for too early."""

    def __init__(self, stream: "Stream", timed: bool) -> None:
        self.card = stream.card
        flags = 0 if timed else api.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.handle = self.card.call(api.cuEventCreate, flags)
        self.card.release_with(self, api.cuEventDestroy, self.handle)
        self.card.call(api.cuEventRecord, self.handle, stream.handle)

    def synchronize(self) -> None:
        self.card.call(api.cuEventSynchronize, self.handle)

    def seconds_since(self, start: "Event") -> float:
        _same_card(self.card, start.card, "an event")
        self.synchronize()
        return self.card.call(api.cuEventElapsedTime, start.handle, self.handle) / 1000


class Stream:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.handle = card.call(api.cuStreamCreate, api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        card.release_with(self, api.cuStreamDestroy, self.handle)

    def record(self, timed: bool = False) -> Event:
        return Event(self, timed)

    def wait(self, event: Event) -> None:
        self.card.call(api.cuStreamWaitEvent, self.handle, event.handle, 0)

    def synchronize(self) -> None:
        self.card.call(api.cuStreamSynchronize, self.handle)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Between any two addresses, on cards or pinned."""
        self.card.call(api.cuMemcpyAsync, target, source, nbytes, self.handle)

    def clear(self, address: int, nbytes: int) -> None:
        self.card.call(api.cuMemsetD8Async, address, 0, nbytes, self.handle)

    def launch(self, kernel: Kernel, grid: tuple[int, int], block: tuple[int, int], args: bytes, scratch: int) -> None:
        _same_card(self.card, kernel.card, "a kernel")
        parameters = args, scratch.to_bytes(8, "little")
        pointers = (ctypes.c_char_p * 2)(*parameters)
        shape = (*grid, 1, *block, 1)
        self.card.call(api.cuLaunchKernel, kernel.handle, *shape, 0, self.handle, ctypes.addressof(pointers), 0)

    def capture(self, enqueue: Callable[[], object]) -> "Graph":
        """What `enqueue` puts on this stream, and on those that fork from it and join it again."""
        collecting = gc.isenabled()
        with exclusive:
            mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            self.card.call(api.cuStreamBeginCapture, self.handle, mode)
            gc.disable()
            try:
                events = enqueue()  # kept until the capture is over
            finally:
                with self.card:
                    ended = api.cuStreamEndCapture(self.handle)
                if collecting:
                    gc.enable()
            del events
            return Graph(self.card, _checked(ended, self.card.device))

    def replay(self, graph: "Graph") -> None:
        _same_card(self.card, graph.card, "a graph")
        self.card.call(api.cuGraphLaunch, graph.handle, self.handle)


class Graph:
    def __init__(self, card: Card, captured: Any) -> None:
        self.card = card
        try:
            self.handle = card.call(api.cuGraphInstantiate, captured, 0)
        finally:
            card.call(api.cuGraphDestroy, captured)
        card.release_with(self, api.cuGraphExecDestroy, self.handle)


def _same_card(user: Card, owner: Card, what: str) -> None:
    if user is not owner:
        raise CudaError(f"{user.device.name} was given {what} of {owner.device.name}. This is a bug in mirrored.")


def address_on(card: Card, memory: Memory) -> int:
    """The address for a kernel on `card` to use."""
    _same_card(card, memory.card, "memory")
    return memory.address
