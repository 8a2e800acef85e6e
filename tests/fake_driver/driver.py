"""`cuda.bindings.driver`, on the cards of a `Machine`."""

import contextlib
import ctypes
import functools
import itertools
import math
import struct
import threading
from collections import Counter

import numpy as np

from mirrored.backends.cuda.launches import most_shared_bytes
from mirrored.devices import cards
from tests.fake_driver.conditionals import ConditionalNodes
from tests.fake_driver.kernels import Kernels, Work
from tests.fake_driver.locking import CallLock
from tests.fake_driver.machine import ContextId
from tests.fake_driver.ordering import Access, Order, merged

PROCESSORS = 132
CALL_MS, SIGNAL_MS = 1.0, 0.25  # what a kernel or a copy takes, and an event on its way to another stream
_checked_calls = set()


class Bindings:
    """`cuda.bindings.driver`, with the functions of `Driver`."""

    def __init__(self, real, driver):
        self._real, self._driver = real, driver

    def __getattr__(self, name):
        real = getattr(self._real, name)
        if not name.startswith("cu"):
            return real
        results, check_types = self._real.CUresult, not _has_real_driver()

        def call(*arguments):
            if check_types and name not in _checked_calls:
                _checked_calls.add(name)
                with contextlib.suppress(RuntimeError, OSError):  # that there is no driver
                    real(*arguments)
            try:
                with self._driver.lock:
                    answer = getattr(self._driver, name)(*arguments)
            except MemoryError:
                return results.CUDA_ERROR_OUT_OF_MEMORY, None
            if isinstance(answer, results):
                return (answer,)
            return results.CUDA_SUCCESS, *(answer if isinstance(answer, tuple) else (answer,))

        setattr(self, name, call)
        return call


@functools.cache
def _has_real_driver():
    return cards.libcuda.__wrapped__() is not None


class Capture:
    """A graph: the work that was captured, in one legal order."""

    def __init__(self, origin, races):
        self.order = Order(races)
        self.members = {origin}  # the streams that have joined it, and the events that they have recorded
        self.contexts, self.accesses, self.computations = set(), [], []


class Driver(ConditionalNodes):
    def __init__(self, real, machine):
        self.real, self.machine = real, machine
        self.owners = {}  # handle: ContextId
        self.names, self.shared_limits = {}, {}  # of kernels
        self.streams = {}  # likewise ContextIds, kept after a stream is destroyed, since its work goes on
        self.stuck = set()  # streams
        self.kernels, self.order = Kernels(machine), Order(machine.races)
        self.captures = {}  # by graph
        self.conditions = {}  # by the handle of a conditional node
        self.lock = CallLock()
        self.clocks = Counter()  # when each stream or event will have been reached
        self.times = {}  # those of the events whose time can be asked for
        self.numbers, self.thread = itertools.count(16), threading.local()

    @property
    def stack(self):
        return vars(self.thread).setdefault("stack", [])

    @property
    def current(self):
        assert self.stack, "no context is current"
        return self.stack[-1]

    def make(self, kind, owner=None):
        number = next(self.numbers)
        self.owners[number] = owner or self.current
        if kind == "CUstream":
            self.streams[number] = self.owners[number]
        return getattr(self.real, kind)(number)

    def check_own(self, *handles):
        owners = {self.owners[int(handle)] for handle in handles}
        assert owners == {self.current}, f"{self.current} was given something of {owners}"

    @property
    def captured(self):
        return getattr(self.thread, "captured", None)

    def is_capturing(self, handle):
        return self.captured is not None and int(handle) in self.captured.members

    def order_of(self, stream):
        return self.captured.order if self.is_capturing(stream) else self.order

    def streams_on(self, card):
        return [stream for stream, owner in list(self.streams.items()) if owner.card == card]

    def access(self, address, nbytes, writes):
        home = self.machine.allocation(address)
        assert address + nbytes <= home.address + home.data.nbytes, "that reaches past the end of its allocation"
        return Access(home.number, address, address + nbytes, writes)

    def enqueue(self, stream, work, is_copy=False):
        """Plain copies always happen. Anything else does only on a machine that computes."""
        self.check_own(stream)
        self.clocks[int(stream)] += CALL_MS
        accesses = [self.access(*span) for span in work.spans if span[1]]
        self.order_of(stream).run(int(stream), work.what, accesses)
        if self.captured is not None:
            assert self.is_capturing(stream), f"{work.what} is on a stream that has not joined the capture"
            self.captured.accesses += accesses
            self.captured.computations += [work.compute] if work.compute and self.machine.computes else []
        elif work.compute and (is_copy or self.machine.computes):
            with np.errstate(all="ignore"):
                work.compute()

    def launch(self, stream, work):
        places = {self.machine.allocation(address).card for address, nbytes, _ in work.spans if nbytes}
        assert places <= {self.current.card}, f"{self.current} was given memory of cards {places}"
        with self.lock:
            self.enqueue(stream, work)
        self.machine.launches[self.current] += 1
        if self.captured is not None:
            self.captured.contexts.add(self.current)

    def host_writes(self, address, nbytes):
        with self.lock:
            self.order.on_host("the host", self.access(address, nbytes, True))

    def allocate(self, card, nbytes):
        assert self.captured is None, "an allocation spoils a capture"
        return self.machine.allocate(card, nbytes)

    def destroy(self, handle):
        assert self.owners.pop(int(handle)).card == self.current.card
        self.captures.pop(int(handle), None)

    cuEventDestroy = cuStreamDestroy = cuGraphDestroy = cuGraphExecDestroy = destroy

    def finished(self, handle):
        assert int(handle) in self.owners
        assert not self.is_capturing(handle), "waiting for captured work spoils the capture"
        self.order.synchronize(int(handle))

    cuEventSynchronize = cuStreamSynchronize = finished

    def cuStreamWaitEvent(self, stream, event, flags):
        assert {int(stream), int(event)} <= self.owners.keys()
        if self.is_capturing(event):
            self.captured.members.add(int(stream))
        else:
            assert not self.is_capturing(stream), "a capture cannot wait for work outside it"
        self.order_of(stream).wait(int(stream), int(event))
        self.clocks[int(stream)] = max(self.clocks[int(stream)], self.clocks[int(event)] + SIGNAL_MS)

    def cuDeviceGet(self, index):
        return self.real.CUdevice(index)

    def cuDevicePrimaryCtxRetain(self, device):
        card = self.machine.visible[int(device)]
        self.machine.contexts.add(card)
        return self.make("CUcontext", ContextId(card))

    def cuCtxCreate(self, *arguments):
        """The card comes last, in CUDA 12 and in 13."""
        context = self.make("CUcontext", ContextId(self.machine.visible[int(arguments[-1])], extra=next(self.numbers)))
        self.cuCtxPushCurrent(context)
        return context

    def cuCtxPushCurrent(self, context):
        self.stack.append(self.owners[int(context)])

    def cuCtxPopCurrent(self):
        self.stack.pop()

    def cuCtxGetDevice(self):
        return self.real.CUdevice(self.machine.visible.index(self.current.card))

    def cuCtxSynchronize(self):
        for stream in self.streams_on(self.current.card):
            self.order.synchronize(stream)
        self.machine.synchronized.append(self.current.card)

    def cuStreamQuery(self, stream):
        return self.real.CUresult.CUDA_ERROR_NOT_READY if int(stream) in self.stuck else self.finished(stream)

    def cuEventQuery(self, event):
        return self.real.CUresult.CUDA_ERROR_NOT_READY if self.machine.is_frozen else self.finished(event)

    def cuCtxEnablePeerAccess(self, peer, flags):
        pair, peers = (self.current.card, self.owners[int(peer)].card), self.machine.peers
        assert self.machine.can_reach(*pair)
        if pair in peers:
            return self.real.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
        for card in pair:
            if len({other for each in (*peers, pair) if card in each for other in each}) > self.machine.most_peers + 1:
                return self.real.CUresult.CUDA_ERROR_TOO_MANY_PEERS
        return peers.add(pair)

    def cuDeviceGetDevResource(self, device, kind):
        resource = self.real.CUdevResource()
        resource.sm.smCount = PROCESSORS
        return resource

    def cuDevSmResourceSplitByCount(self, count, resource, flags, least):
        found = min(count, (resource.sm.smCount - 12) // least)  # as on real cards, some processors are left over
        return [self.real.CUdevResource() for _ in range(count)], found, self.real.CUdevResource()

    def cuDevResourceGenerateDesc(self, resources, count):
        return self.make("CUdevResourceDesc")

    def cuGreenCtxCreate(self, description, device, flags):
        return self.make("CUgreenCtx", ContextId(self.machine.visible[int(device)], int(description)))

    def cuCtxFromGreenCtx(self, green):
        return self.make("CUcontext", self.owners[int(green)])

    def cuGreenCtxStreamCreate(self, green, flags, priority):
        return self.make("CUstream", self.owners[int(green)])

    def cuMemGetInfo(self):
        total = self.machine.traits(self.current.card).memory_total
        return total - self.machine.bytes_on(self.current.card), total

    def cuMemAlloc(self, nbytes):
        if nbytes > self.cuMemGetInfo()[0]:
            raise MemoryError
        return self.allocate(self.current.card, nbytes)

    def cuPointerGetAttribute(self, attribute, address):
        assert attribute == self.real.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return self.machine.visible.index(self.machine.allocation(address).card)

    def cuMemHostAlloc(self, nbytes, flags):
        return self.allocate(None, nbytes)

    def cuMemFree(self, address):
        """The driver first waits for the card's own work, but not for a peer that is reading the memory."""
        card, data, _, number = self.machine.buffers[address]
        assert card == self.current.card
        self.order.on_host("freeing", self.access(address, data.nbytes, True), after=self.streams_on(card))
        self.order.forget(number)
        self.machine.free(address)

    def cuMemFreeHost(self, address):
        assert self.machine.free(address).card is None

    def cuMemcpyAsync(self, target, source, nbytes, stream):
        start, to = pair = tuple(self.machine.allocation(address).card for address in (source, target))
        assert self.current.card in pair, f"{self.current} copies from card {start} to card {to}"
        if pair in self.machine.hanging:
            self.stuck.add(int(stream))
        if self.captured is not None:
            assert None in pair or start == to or (to, start) in self.machine.peers, "no peer access"
            self.machine.captured_copies[pair] += 1

        def copy():
            data = self.machine.bytes_at(source)[:nbytes]
            self.machine.bytes_at(target)[:nbytes] = 0 if self.machine.corrupts(pair, nbytes) else data

        spans = [(source, nbytes, False), (target, nbytes, True)]
        self.clocks[int(stream)] += 1000 * nbytes / self.machine.speeds.get(pair, math.inf)
        self.enqueue(stream, Work(f"a copy from {start} to {to}", spans, copy), is_copy=True)

    def cuMemsetD8Async(self, address, value, nbytes, stream):
        assert self.machine.allocation(address).card == self.current.card, f"{self.current} was given a peer's memory"
        self.enqueue(stream, Work("a memset", [(address, nbytes, True)]))

    def cuModuleLoadData(self, binary):
        return self.make("CUmodule")

    def cuModuleGetFunction(self, module, name):
        self.check_own(module)
        function = self.make("CUfunction")
        self.names[int(function)] = name.decode()
        return function

    def cuFuncSetAttribute(self, kernel, attribute, nbytes):
        self.check_own(kernel)
        assert attribute == self.real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        assert nbytes <= most_shared_bytes(self.machine.traits(self.current.card).capability)
        self.shared_limits[int(kernel)] = nbytes

    def cuLaunchKernel(self, kernel, *arguments):
        *shape, shared_bytes, stream, parameters, _ = arguments
        self.check_own(kernel)
        assert shared_bytes <= self.shared_limits.get(int(kernel), 48 << 10), "the kernel has not asked for that much"
        name, (args, scratch) = self.names[int(kernel)], (ctypes.c_void_p * 2).from_address(parameters)
        if name == "copy_words":  # the one kernel that may reach host memory, though no peer's
            target, source, count = struct.unpack("<3Q", ctypes.string_at(args, 24))
            assert {self.machine.allocation(address).card for address in (target, source)} == {None, self.current.card}
            self.cuMemcpyAsync(target, source, 4 * count, stream)
        elif self.machine.watches:
            self.launch(stream, self.kernels.work(name, shape[:2], args, ctypes.c_uint64.from_address(scratch).value))

    def cuEventCreate(self, flags):
        return self.make("CUevent")

    def cuEventRecord(self, event, stream):
        self.check_own(event, stream)
        self.order_of(stream).record(int(event), int(stream))
        if self.is_capturing(stream):
            self.captured.members.add(int(event))
        self.clocks[int(event)] = self.clocks[int(stream)]
        if self.captured is None:  # otherwise it is only an edge of the graph
            self.times[int(event)] = self.clocks[int(stream)]

    def cuEventRecordWithFlags(self, event, stream, flags):
        self.check_own(event, stream)
        assert flags == self.real.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        assert self.captured is not None, "that flag is only for captures"
        self.times[int(event)] = self.clocks[int(stream)]

    def cuEventElapsedTime(self, start, end):
        self.check_own(start, end)
        return self.times[int(end)] - self.times[int(start)]

    def cuStreamCreate(self, flags):
        return self.make("CUstream")

    def cuStreamGetCtx(self, stream):
        return self.make("CUcontext", self.owners[int(stream)])

    def cuStreamBeginCapture(self, stream, mode):
        self.check_own(stream)
        self.thread.captured = Capture(int(stream), self.machine.races)
        self.clocks.clear()

    def cuStreamEndCapture(self, stream):
        capture, self.thread.captured = self.captured, None
        if capture.order.unjoined(int(stream)):
            return self.real.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNJOINED
        self.machine.graphs.append(capture.contexts)
        capture.accesses, graph = merged(capture.accesses), self.make("CUgraph")
        self.captures[int(graph)] = capture
        return graph

    def cuGraphGetNodes(self, graph, count):
        """The fake libraries issue no memset, so there is no node to revise."""
        return [], 0

    def cuGraphInstantiate(self, graph, flags):
        ready = self.make("CUgraphExec")
        self.captures[int(ready)] = self.captures[int(graph)]
        return ready

    def cuGraphLaunch(self, graph, stream):
        """The order within it was checked during the capture. To other work it is all one."""
        self.check_own(graph, stream)
        capture, alive = self.captures[int(graph)], {each.number for each in list(self.machine.buffers.values())}
        assert {access.allocation for access in capture.accesses} <= alive, "the graph uses memory that has been freed"
        self.order.run(int(stream), "a graph", capture.accesses)
        self.machine.replays.append(int(stream))
        with np.errstate(all="ignore"):
            for compute in capture.computations:
                compute()
