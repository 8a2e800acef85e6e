"""Every NCCL call, and a thread that ends the job if one never finishes."""

import atexit
import os
import threading
import time
from typing import Any

from mirrored.backends.cuda.driver import Context, Event
from mirrored.cluster.ending import abort, deadline, described
from mirrored.cluster.process_group import ProcessGroup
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


@per_process
def _communicators() -> dict[Context, "Communicator"]:
    return {}


@per_process
def library() -> Any:
    # With the buffers of a graph registered, NCCL can hang when a large all-gather follows small collectives.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    try:
        from nccl.bindings import nccl

        nccl.get_version()  # which loads it
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "GPUs in several processes need nccl4py and NCCL. In your clone of mirrored, run "
            "`pip install '.[cuda13,cluster]'`, or the same with `cuda12`."
        ) from error
    return nccl


def communicator(context: Context, group: ProcessGroup) -> "Communicator":
    """All workers must ask at once."""
    if group.barrier("connecting the GPUs", payload=context not in _communicators()):
        _communicators()[context] = Communicator(context, group)
    return _communicators()[context]


class Communicator:
    """It lasts as long as the process: destroying it would wait for every graph that has captured it.

    Its collectives are enqueued with the context current, and must never run two at a time.
    """

    def __init__(self, context: Context, group: ProcessGroup) -> None:
        self._nccl, self._group = library(), group
        with context:
            address = group.from_chief("starting NCCL", lambda: bytes(self._nccl.get_unique_id()))
            with deadline(group.transport.timeout, "for the other workers to start NCCL", ADVICE):
                self._handle = self._nccl.comm_init_rank(group.size, bytearray(address), group.rank)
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
        """`count` is the target's."""
        self._nccl.reduce_scatter(source, target, count, _TYPES[dtype], _SUM, self._handle, stream)

    def expect(self, event: Event) -> None:
        """End the job unless this passes in time. The host may by then be stuck in any call to CUDA."""
        self._latest = event

    def close(self) -> None:
        """Stop the thread, before CUDA goes."""
        self._closing.set()
        self._watchdog.join()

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
