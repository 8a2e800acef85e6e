"""`cuda.bindings.driver`, on the cards of a `Machine`."""

import contextlib
import ctypes
import functools
import itertools
import struct
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np

from mirrored.devices import cards
from tests.fake_driver.machine import ContextId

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


class Driver:
    def __init__(self, real, machine):
        self.real, self.machine = real, machine
        self.owners = {}  # handle: ContextId
        self.names = {}  # of kernels
        self.stuck = set()  # streams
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
        return getattr(self.real, kind)(number)

    def check_own(self, *handles):
        owners = {self.owners[int(handle)] for handle in handles}
        assert owners == {self.current}, f"{self.current} was given something of {owners}"

    def check_addresses(self, addresses):
        places = {found[0] for address in addresses if (found := self.machine.locate(address))}
        assert places <= {self.current.card}, f"{self.current} was given memory of cards {places}"

    def launch(self, stream, addresses):
        self.check_own(stream)
        self.check_addresses(addresses)
        self.machine.launches[self.current] += 1
        self.clocks[int(stream)] += CALL_MS
        if self.captured is not None:
            self.captured.add(self.current)

    @property
    def captured(self):
        return getattr(self.thread, "captured", None)

    def allocate(self, card, nbytes):
        assert self.captured is None, "an allocation spoils a capture"
        data = np.zeros(nbytes, np.uint8)
        self.machine.buffers[data.ctypes.data] = card, data
        return data.ctypes.data

    def destroy(self, handle):
        assert self.owners.pop(int(handle)).card == self.current.card

    cuEventDestroy = cuStreamDestroy = cuGraphDestroy = cuGraphExecDestroy = destroy

    def wait(self, *handles):
        assert all(int(handle) in self.owners for handle in handles[:2])

    cuEventSynchronize = cuStreamSynchronize = wait

    def cuStreamWaitEvent(self, stream, event, flags):
        self.wait(stream, event)
        self.clocks[int(stream)] = max(self.clocks[int(stream)], self.clocks[int(event)] + SIGNAL_MS)

    def cuDeviceGet(self, index):
        return self.real.CUdevice(index)

    def cuDevicePrimaryCtxRetain(self, device):
        card = self.machine.visible[int(device)]
        self.machine.contexts.add(card)
        return self.make("CUcontext", ContextId(card))

    def cuCtxPushCurrent(self, context):
        self.stack.append(self.owners[int(context)])

    def cuCtxPopCurrent(self):
        self.stack.pop()

    def cuCtxGetDevice(self):
        return self.real.CUdevice(self.machine.visible.index(self.current.card))

    def cuCtxSynchronize(self):
        self.machine.synchronized.append(self.current.card)

    def cuStreamQuery(self, stream):
        return self.real.CUresult.CUDA_ERROR_NOT_READY if int(stream) in self.stuck else None

    def cuEventQuery(self, event):
        return self.real.CUresult.CUDA_ERROR_NOT_READY if self.machine.is_frozen else None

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
        return self.machine.memory_total - self.machine.bytes_on(self.current.card), self.machine.memory_total

    def cuMemAlloc(self, nbytes):
        if nbytes > self.cuMemGetInfo()[0]:
            raise MemoryError
        return self.allocate(self.current.card, nbytes)

    def cuMemHostAlloc(self, nbytes, flags):
        return self.allocate(None, nbytes)

    def cuMemFree(self, address):
        assert self.machine.buffers.pop(address)[0] in (None, self.current.card)

    cuMemFreeHost = cuMemFree

    def cuMemcpyAsync(self, target, source, nbytes, stream):
        self.check_own(stream)
        (to, out), (start, data) = self.machine.locate(target), self.machine.locate(source)
        assert self.current.card in (to, start), f"{self.current} copies from card {start} to card {to}"
        assert nbytes <= min(len(out), len(data))
        self.clocks[int(stream)] += CALL_MS
        if (start, to) in self.machine.hanging:
            self.stuck.add(int(stream))
        if self.captured is not None:
            assert None in (start, to) or start == to or (to, start) in self.machine.peers, "no peer access"
            self.machine.captured_copies[start, to] += 1
        else:
            out[:nbytes] = 0 if (start, to) in self.machine.corrupting else data[:nbytes]

    def cuMemsetD8Async(self, address, value, nbytes, stream):
        self.check_own(stream)
        self.check_addresses([address])

    def cuModuleLoadData(self, binary):
        return self.make("CUmodule")

    def cuModuleGetFunction(self, module, name):
        self.check_own(module)
        function = self.make("CUfunction")
        self.names[int(function)] = name
        return function

    def cuLaunchKernel(self, kernel, *arguments):
        *_, stream, parameters, _ = arguments
        self.check_own(kernel)
        if self.names[int(kernel)] == b"copy_words":  # the one kernel that may reach host memory, though no peer's
            target, source, count = struct.unpack("<3Q", ctypes.string_at(ctypes.c_void_p.from_address(parameters), 24))
            assert {self.machine.locate(address)[0] for address in (target, source)} == {None, self.current.card}
            self.cuMemcpyAsync(target, source, 4 * count, stream)
            return
        # The sizes of the parameters are not known here, so only the first word of each is looked at.
        words = [ctypes.string_at(pointer, 8) for pointer in (ctypes.c_void_p * 2).from_address(parameters)]
        self.launch(stream, [struct.unpack("<Q", word)[0] for word in words])

    def cuEventCreate(self, flags):
        return self.make("CUevent")

    def cuEventRecord(self, event, stream):
        self.check_own(event, stream)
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
        self.thread.captured = set()
        self.clocks.clear()

    def cuStreamEndCapture(self, stream):
        self.machine.graphs.append(self.captured)
        self.thread.captured = None
        return self.make("CUgraph")

    def cuGraphGetNodes(self, graph, count):
        """The fake libraries issue no memset, so there is no node to revise."""
        return [], 0

    def cuGraphInstantiate(self, graph, flags):
        return self.make("CUgraphExec")

    def cuGraphLaunch(self, graph, stream):
        self.check_own(graph, stream)
        self.machine.replays.append(int(stream))

    def library(self):
        """cuBLASLt or cuDNN, whose kernels belong to the context that was current when they were made."""
        from mirrored.backends.cuda.tuning import Candidates, LibraryKernel

        def candidates(context, instruction, tf32):
            handle = self.make("CUmodule")

            def run(addresses, stream, scratch):
                self.check_own(handle)
                self.launch(stream, [*addresses, scratch])
                self.machine.library_calls[instruction.op] += 1

            return Candidates(1, lambda number: LibraryKernel(run, 4096))

        return SimpleNamespace(version=lambda: 91900, candidates=candidates)
