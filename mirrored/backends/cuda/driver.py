"""The raw CUDA calls. Each object knows its context, because with one card a mix-up would go unnoticed.

A card's context is current only for the length of a call, so no other card is ever touched and other
libraries' current device is left alone.
"""

import ctypes
import gc
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
from cuda.bindings import driver as api

from mirrored.devices import cards
from mirrored.devices.device import Device, UserStream
from mirrored.devices.memory import budget_of
from mirrored.devices.state import per_process
from mirrored.graph.tensor import Array

# Held while capturing, which freeing anything would spoil, and while using a library's handle.
exclusive = threading.RLock()

KernelParameters = ctypes.c_char_p * 2  # every kernel takes its packed arguments, and the address of scratch memory


class CudaError(RuntimeError):
    pass


class _Forked:
    """Stands in for the driver in a child that was forked after CUDA had started. Every use raises."""

    def __getattr__(self, name: str) -> NoReturn:
        raise cards.fork_error()


def _after_fork() -> None:
    global api, exclusive
    exclusive = threading.RLock()  # another thread may have held it
    if cards.forked_after_start():
        api = _Forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def bindings() -> Any:
    """The driver's bindings, for calls that another module makes through `Context.call`."""
    return api


def _checked(result: tuple[Any, ...], where: Device) -> Any:
    status, *values = result
    if status:
        kind = MemoryError if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY else CudaError
        raise kind(f"{status.name} on {where.name}")
    return values[0] if len(values) == 1 else values


class Context:
    """A GPU's primary context. `with context:` makes it current."""

    def __init__(self, device: Device) -> None:
        self.device, self.primary = device, self
        self._cu_device = _checked(api.cuDeviceGet(device.index), device)
        self._handle = _checked(api.cuDevicePrimaryCtxRetain(self._cu_device), device)
        self._modules: dict[str, Any] = {}
        self._kernels: dict[tuple[str, str], Kernel] = {}
        self._sm_partitions: dict[int, list[Any]] = {}

    @property
    def handle(self) -> Any:
        return self._handle

    def __enter__(self) -> Self:
        _checked(api.cuCtxPushCurrent(self._handle), self.device)
        return self

    def __exit__(self, *exception: object) -> None:
        api.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a driver function with this context current. Returns its results, and raises if it fails."""
        with self:
            return _checked(function(*arguments), self.device)

    def is_ready(self, query: Callable[..., Any], handle: Any) -> bool:
        with self:
            result = query(handle)
        if result[0] == api.CUresult.CUDA_ERROR_NOT_READY:
            return False
        _checked(result, self.device)
        return True

    def release_with(self, owner: object, function: Callable[..., Any], handle: Any) -> None:
        """Call `function(handle)` when `owner` goes. At exit the driver cleans up by itself."""
        weakref.finalize(owner, _release, api, self.primary._handle, function, handle).atexit = False

    def memory_free(self) -> int:
        return self.call(api.cuMemGetInfo)[0]

    def synchronize(self) -> None:
        with exclusive:  # it would spoil another thread's capture
            self.call(api.cuCtxSynchronize)

    @cached_property
    def stream(self) -> "Stream":
        """The stream for users' work. It is ordered with the default stream, so its results can be read on that."""
        return Stream(self, blocking=True)

    def create_stream(self, blocking: bool) -> Any:
        return self.call(api.cuStreamCreate, 0 if blocking else api.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def check_owns(self, stream: Any) -> None:
        """Raise unless a user's stream belongs to this card."""
        _checked(api.cuCtxPushCurrent(self.primary.call(api.cuStreamGetCtx, stream)), self.device)
        owner = api.cuCtxGetDevice()
        api.cuCtxPopCurrent()
        if (index := int(_checked(owner, self.device))) != self.device.index:
            raise ValueError(f"The stream belongs to gpu:{index}, so it cannot be used on {self.device.name}.")

    def sm_partitions(self, count: int) -> list[Any]:
        """The card's multiprocessors in `count` equal groups, as large as it allows."""
        with exclusive:
            if count not in self._sm_partitions:
                self._sm_partitions[count] = self._split(count)
            return self._sm_partitions[count]

    def _split(self, count: int) -> list[Any]:
        if (cards.driver_version() or 0) < 12050 or self.device.capability < (7, 0):
            raise RuntimeError("Splitting a card needs compute capability 7.0 and a driver for CUDA 12.5 (555).")
        processors = self.call(
            api.cuDeviceGetDevResource, self._cu_device, api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        )
        total, step = processors.sm.smCount, 8 if self.device.capability >= (9, 0) else 2
        for size in range(total // count // step * step, 0, -step):
            groups, found, _ = self.call(api.cuDevSmResourceSplitByCount, count, processors, 0, size)
            if found >= count:
                return groups
        raise ValueError(f"The {total} processors of {self.device.name} cannot make {count} slices. Ask for fewer.")

    def reach(self, peer: "Context") -> None:
        """Enable peer access to `peer`. Raises if the driver refuses, as it does for a ninth peer."""
        with self:
            result = api.cuCtxEnablePeerAccess(peer._handle, 0)
        if result[0] not in (api.CUresult.CUDA_SUCCESS, api.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED):
            raise CudaError(result[0].name)

    def has_module(self, source: str) -> bool:
        return source in self._modules

    def load_module(self, source: str, binary: bytes) -> None:
        self._modules[source] = self.call(api.cuModuleLoadData, binary)

    def kernel(self, source: str, name: str) -> "Kernel":
        with exclusive:  # one object a kernel, since it remembers a setting
            if (source, name) not in self._kernels:
                handle = self.call(api.cuModuleGetFunction, self._modules[source], name.encode())
                self._kernels[source, name] = Kernel(self, handle)
            return self._kernels[source, name]


class GreenContext(Context):
    """A context on some of a card's multiprocessors. Only one thread at a time may have it current."""

    def __init__(self, device: Device, primary: Context) -> None:
        assert device.part
        self.device, self.primary, self._modules, self._kernels = device, primary, {}, {}
        number, count = device.part
        description = primary.call(api.cuDevResourceGenerateDesc, [primary.sm_partitions(count)[number]], 1)
        flags = api.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        self._green = primary.call(api.cuGreenCtxCreate, description, primary._cu_device, flags)
        self._handle = primary.call(api.cuCtxFromGreenCtx, self._green)

    def __enter__(self) -> Self:
        exclusive.acquire()
        try:
            return super().__enter__()
        except BaseException:
            exclusive.release()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            super().__exit__()
        finally:
            exclusive.release()

    def create_stream(self, blocking: bool) -> Any:
        return self.call(api.cuGreenCtxStreamCreate, self._green, api.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)


def _release(maker: Any, context: Any, function: Callable[..., Any], handle: Any) -> None:
    if cards.forked_after_start():
        return
    with exclusive:
        if not maker.cuCtxPushCurrent(context)[0]:  # fails after a fatal error
            function(handle)
            maker.cuCtxPopCurrent()


@per_process
def _contexts() -> dict[Device, Context]:
    return {}


def context_of(device: Device) -> Context:
    """The context of a card or a slice, which is created on first use."""
    device, contexts = replace(device, user_stream=None), _contexts()
    with exclusive:
        if device not in contexts:
            contexts[device] = GreenContext(device, context_of(device.whole)) if device.part else Context(device)
        return contexts[device]


def stream_of(device: Device) -> "Stream":
    """The stream for users' own work on the device: theirs if they gave one, or else the context's."""
    context = context_of(device)
    with exclusive:
        return Stream(context, borrowed=device.user_stream) if device.user_stream else context.stream


def card_of(address: int, any_gpu: Device) -> int:
    """CUDA's number for the card that has this memory. Asking needs no context."""
    if not address:  # of an empty array
        return any_gpu.index
    ordinal = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_checked(api.cuPointerGetAttribute(ordinal, address), any_gpu))


class Kernel:
    """A function of a module that is loaded in one context."""

    def __init__(self, context: Context, handle: Any) -> None:
        self.context, self.handle, self._most_shared_bytes = context, handle, 0

    def allow_shared(self, nbytes: int) -> None:
        """Raise the kernel's limit on dynamic shared memory, which is 48 KiB by default."""
        if nbytes > self._most_shared_bytes:
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.context.call(api.cuFuncSetAttribute, self.handle, limit, nbytes)
            self._most_shared_bytes = nbytes


class DeviceMemory:
    """An allocation on a card. It counts against the card's budget, and is freed with this object."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self.context, self.nbytes = context, nbytes
        budget_of(context.device).allocate(nbytes, self._allocate)

    def _allocate(self) -> Self:
        self.address = int(self.context.primary.call(api.cuMemAlloc, max(self.nbytes, 1)))
        self.context.release_with(self, api.cuMemFree, self.address)
        return self


class PinnedMemory:
    """Host memory that every card can copy to and from while the host goes on."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self.nbytes = nbytes
        self.address = int(context.primary.call(api.cuMemHostAlloc, nbytes, api.CU_MEMHOSTALLOC_PORTABLE))
        memory = (ctypes.c_uint8 * nbytes).from_address(self.address)
        self.bytes: Array = np.ctypeslib.as_array(memory)
        context.release_with(memory, api.cuMemFreeHost, self.address)  # so that any view keeps it


class Event:
    """A point in a stream. It exists only once recorded, so it cannot be waited for too early."""

    def __init__(self, stream: "Stream", timed: bool, as_node: bool) -> None:
        self.context = stream.context
        flags = 0 if timed else api.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.handle = self.context.call(api.cuEventCreate, flags)
        self.context.release_with(self, api.cuEventDestroy, self.handle)
        if as_node:
            external = api.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
            self.context.call(api.cuEventRecordWithFlags, self.handle, stream.handle, int(external))
        else:
            self.context.call(api.cuEventRecord, self.handle, stream.handle)

    def synchronize(self) -> None:
        self.context.primary.call(api.cuEventSynchronize, self.handle)

    def has_passed(self) -> bool:
        return self.context.primary.is_ready(api.cuEventQuery, self.handle)

    def seconds_since(self, start: "Event") -> float:
        _check_context(self.context, start.context, "an event")
        self.synchronize()
        return self.context.call(api.cuEventElapsedTime, start.handle, self.handle) / 1000


class Stream:
    """A CUDA stream of one context: a new one, or one that is `borrowed` from the user."""

    def __init__(self, context: Context, blocking: bool = False, borrowed: UserStream | None = None) -> None:
        self.context, self._borrowed = context, borrowed
        if borrowed:
            self.handle = api.CUstream(borrowed.handle)
            context.check_owns(self.handle)
        else:
            self.handle = context.create_stream(blocking)
            context.release_with(self, api.cuStreamDestroy, self.handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self.handle)

    def record(self, timed: bool = False, as_node: bool = False) -> Event:
        """Record an event. In a capture it only orders streams, unless `as_node` makes it a node of the graph."""
        return Event(self, timed, as_node)

    def wait(self, event: Event) -> None:
        self.context.call(api.cuStreamWaitEvent, self.handle, event.handle, 0)

    def synchronize(self) -> None:
        self.context.primary.call(api.cuStreamSynchronize, self.handle)

    def is_idle(self) -> bool:
        return self.context.primary.is_ready(api.cuStreamQuery, self.handle)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Enqueue a copy between any two addresses, on cards or in pinned memory."""
        self.context.call(api.cuMemcpyAsync, target, source, nbytes, self.handle)

    def zero(self, address: int, nbytes: int) -> None:
        self.context.call(api.cuMemsetD8Async, address, 0, nbytes, self.handle)

    def launch(
        self, kernel: Kernel, grid: tuple[int, int], block: tuple[int, int], args: bytes, scratch: int, shared: int = 0
    ) -> None:
        """Enqueue a kernel. Each block gets `shared` bytes of dynamic shared memory."""
        _check_context(self.context, kernel.context, "a kernel")
        kernel.allow_shared(shared)
        parameters = args, scratch.to_bytes(8, "little")
        pointers = KernelParameters(*parameters)
        shape = (*grid, 1, *block, 1, shared)
        self.context.call(api.cuLaunchKernel, kernel.handle, *shape, self.handle, ctypes.addressof(pointers), 0)

    def capture(self, enqueue: Callable[[], object], revise: Callable[[Any], None] | None = None) -> "GraphExec":
        """Capture as `graph_of` does, and instantiate the graph."""
        with exclusive:
            return GraphExec(self.graph_of(enqueue, revise))

    def graph_of(self, enqueue: Callable[[], object], revise: Callable[[Any], None] | None = None) -> "CudaGraph":
        """Capture what `enqueue` puts on this stream, and on those that fork from it and join it again.

        `revise` may then edit the driver's graph. The garbage collector is off meanwhile: freeing would spoil the
        capture.
        """
        with exclusive:
            collecting = gc.isenabled()
            mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            self.context.call(api.cuStreamBeginCapture, self.handle, mode)
            gc.disable()
            try:
                events = enqueue()  # kept until the capture is over
            finally:
                with self.context:
                    ended = api.cuStreamEndCapture(self.handle)
                if collecting:
                    gc.enable()
            del events
            graph = CudaGraph(self.context, _checked(ended, self.context.device))
            if revise:
                revise(graph.handle)
            return graph

    def replay(self, graph: "GraphExec") -> None:
        _check_context(self.context, graph.context, "a graph")
        self.context.call(api.cuGraphLaunch, graph.handle, self.handle)


class CudaGraph:
    """A CUDA graph, which can still be edited or embedded in another."""

    def __init__(self, context: Context, handle: Any) -> None:
        self.context, self.handle = context, handle
        context.release_with(self, api.cuGraphDestroy, handle)


class GraphExec:
    """An instantiated CUDA graph, ready to launch."""

    def __init__(self, graph: CudaGraph) -> None:
        self.context = graph.context
        self.handle = self.context.call(api.cuGraphInstantiate, graph.handle, 0)
        self.context.release_with(self, api.cuGraphExecDestroy, self.handle)


def _check_context(user: Context, owner: Context, what: str) -> None:
    if user is not owner:
        raise CudaError(f"{user.device.name} was given {what} of {owner.device.name}. This is a bug in mirrored.")


def address_on(context: Context, memory: DeviceMemory) -> int:
    """The address for a kernel in `context` to use."""
    _check_context(context, memory.context, "memory")
    return memory.address
