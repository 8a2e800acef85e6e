"""Every NCCL call, and a thread that ends the job if one never finishes."""

import atexit
import operator
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mirrored.backends.cuda import driver, probe
from mirrored.backends.cuda.driver import Context, Event, Stream
from mirrored.cluster.ending import abort, deadline, described
from mirrored.cluster.process_group import ProcessGroup
from mirrored.compiler.program import Buffer, Slot
from mirrored.devices import links
from mirrored.devices.state import per_process

# As in nccl.h.
_TYPES = {"uint8": 1, "int32": 2, "int64": 4, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_SUM = 0
_SOUND = (0, 7)  # ncclSuccess, ncclInProgress
_POLL_SECONDS = 0.1
ADVICE = (
    "If all the workers are running, NCCL is probably stuck on a link. On one node the usual cause is the IOMMU or "
    "PCIe ACS: try all_reduce='host', which sets NCCL_P2P_DISABLE=1. Between nodes, name the right network in "
    "NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO tells more."
)
_WRONG_SUM = (
    "NCCL gave a wrong sum of random numbers on {where}, so a link between the cards corrupts data. The usual cause "
    "is the IOMMU or PCIe ACS. Turn that off in the machine's firmware, or start again with all_reduce='host', which "
    "makes no peer copies."
)

Collective = list[Callable[[], object]]  # the calls that start one on all the cards of a process


@per_process
def _communicators() -> dict[Context, "Communicator"]:
    return {}


@per_process
def _local_communicators() -> dict[tuple[Context, ...], "LocalCommunicator"]:
    return {}


@per_process
def library() -> Any:
    """NCCL's bindings. Raises ImportError, with advice, if they are not installed."""
    # With the buffers of a graph registered, NCCL can hang when a large all-gather follows small collectives.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    try:
        from nccl.bindings import nccl

        nccl.get_version()  # which loads it
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "GPUs in several processes, and all_reduce='nccl', need nccl4py and NCCL. In your clone of mirrored, run "
            "`pip install '.[cuda13,cluster]'`, or the same with `cuda12`."
        ) from error
    return nccl


def communicator(context: Context, group: ProcessGroup) -> "Communicator":
    """This worker's communicator, which is created on first use. All workers must call this together."""
    if group.barrier("connecting the GPUs", payload=context not in _communicators()):
        _communicators()[context] = Communicator(context, group)
    return _communicators()[context]


class Communicator:
    """One worker's rank in an NCCL communicator, with a watchdog thread.

    It lasts as long as the process, since destroying it would wait for every graph that has captured it. Its
    collectives are enqueued with the context current, and must never run two at a time.
    """

    def __init__(self, context: Context, group: ProcessGroup) -> None:
        self._nccl, self._group = library(), group
        with context:
            address = group.from_chief("starting NCCL", lambda: bytes(self._nccl.get_unique_id()))
            with deadline(group.transport.timeout, "for the other workers to start NCCL", ADVICE):
                self._handle = self._nccl.comm_init_rank(group.size, bytearray(address), group.rank)
                is_right = self._sums_are_right(Stream(context))
        if wrong := group.barrier("trying NCCL's links", payload=not is_right):
            raise RuntimeError(_WRONG_SUM.format(where=", ".join(f"worker {rank}" for rank in wrong)))
        self._latest: Event | None = None
        self._closing = threading.Event()
        self._watchdog = threading.Thread(target=self._guard, name="mirrored-watchdog", daemon=True)
        self._watchdog.start()
        atexit.register(self.close)

    def all_reduce(self, address: int, count: int, dtype: str, stream: int) -> None:
        self._nccl.all_reduce(address, address, count, _TYPES[dtype], _SUM, self._handle, stream)

    def all_gather(self, address: int, row_bytes: int, stream: int) -> None:
        own = address + self._group.rank * row_bytes
        self._nccl.all_gather(own, address, row_bytes, _TYPES["uint8"], self._handle, stream)

    def reduce_scatter(self, source: int, target: int, count: int, dtype: str, stream: int) -> None:
        """Enqueue a reduce-scatter. `count` is the number of elements in the target."""
        self._nccl.reduce_scatter(source, target, count, _TYPES[dtype], _SUM, self._handle, stream)

    def expect(self, event: Event) -> None:
        """Have the watchdog abort the job unless this event passes in time. The host may be stuck in CUDA by then."""
        self._latest = event

    def close(self) -> None:
        """Stop the watchdog, before CUDA shuts down."""
        self._closing.set()
        self._watchdog.join()

    def _sums_are_right(self, stream: Stream) -> bool:
        trial = probe.TrialSum(stream, self._group.rank, self._group.size)
        for address, count in trial.pieces:
            self.all_reduce(address, count, "int32", int(stream.handle))
        return trial.is_right()

    def _guard(self) -> None:
        passed = None
        try:
            while not self._closing.wait(_POLL_SECONDS):
                if (event := self._latest) is not None and event is not passed:
                    self._await(event)
                    passed = event
        except Exception as error:
            abort(f"The GPU of worker {self._group.rank} has failed:\n{described(error)}")

    def _await(self, event: Event) -> None:
        what = f"for the other workers' GPUs, on worker {self._group.rank}"
        with deadline(self._group.transport.timeout, what, ADVICE):
            while not event.has_passed():
                if (status := int(self._nccl.comm_get_async_error(self._handle))) not in _SOUND:
                    raise RuntimeError(f"NCCL: {self._nccl.get_error_string(status)}. NCCL_DEBUG=INFO tells more.")
                time.sleep(_POLL_SECONDS)


def local_communicator(contexts: tuple[Context, ...]) -> "LocalCommunicator":
    with driver.exclusive:
        if contexts not in _local_communicators():
            _local_communicators()[contexts] = LocalCommunicator(contexts)
        return _local_communicators()[contexts]


class LocalCommunicator:
    """An NCCL rank on each of this process's cards, each with one stream for its collectives."""

    def __init__(self, contexts: Sequence[Context]) -> None:
        self._nccl, self._streams = library(), [Stream(context) for context in contexts]
        if links.has_faulty_link([context.device for context in contexts]):
            os.environ["NCCL_P2P_DISABLE"] = "1"  # which NCCL reads once, when it starts
        with contexts[0]:  # NCCL goes back to the device that was current, and would start gpu:0 if none were
            self._handles = self._nccl.comm_init_all(len(contexts), [context.device.index for context in contexts])
        self._try_links()

    def collective(self, op: str, root: int | None, like: Buffer, addresses: Sequence[int]) -> Collective:
        """The calls for an instruction of `compiler/exchange/nccl.py`, in place at each card's address."""
        nccl, summed = self._nccl, (like.size, _TYPES.get(like.dtype), _SUM)
        how: tuple[int | None, ...]
        if op == "all_gather":
            call, how = nccl.broadcast, (like.nbytes, _TYPES["uint8"], root)
        else:
            call, how = (nccl.all_reduce, summed) if root is None else (nccl.reduce, (*summed, root))
        ranks = zip(addresses, self._handles, self._streams, strict=True)
        calls = [partial(call, at, at, *how, handle, int(stream.handle)) for at, handle, stream in ranks]
        return [nccl.group_start, *calls, nccl.group_end]

    def start(self, collectives: Sequence[Collective], queues: Sequence[Stream]) -> None:
        """Start the collectives after the queues' present work. They overlap what is queued next."""
        with driver.exclusive, self._streams[0].context:
            for stream, queue in zip(self._streams, queues, strict=True):
                stream.wait(queue.record())
            for calls in collectives:
                # No Python runs between the calls, so Ctrl-C cannot leave some cards waiting for the others.
                list(map(operator.call, calls))

    def join(self, queues: Sequence[Stream]) -> None:
        """Make the queues wait for the collectives that have been started."""
        for stream, queue in zip(self._streams, queues, strict=True):
            queue.wait(stream.record())

    def _try_links(self) -> None:
        streams = self._streams
        trials = [probe.TrialSum(stream, rank, len(streams)) for rank, stream in enumerate(streams)]
        for pieces in zip(*(trial.pieces for trial in trials), strict=True):
            addresses, counts = zip(*pieces, strict=True)
            like = Buffer.dense(0, Slot("input"), counts[:1], "int32")
            self.start([self.collective("all_reduce", None, like, addresses)], streams)
        for stream in streams:
            probe.finish(stream, "A trial of NCCL", trials)
        if wrong := [s.context.device.name for s, trial in zip(streams, trials, strict=True) if not trial.is_right()]:
            raise RuntimeError(_WRONG_SUM.format(where=", ".join(wrong)))
