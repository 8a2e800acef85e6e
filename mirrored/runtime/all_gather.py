"""Making a variable whole again on every replica, after steps that left it in shards."""

import threading
from collections.abc import Callable, Sequence
from itertools import count

from mirrored import config
from mirrored.backends.base import Backend, Block, Workspace
from mirrored.compiler.exchange.collectives import Collectives
from mirrored.compiler.layouts import Sharded
from mirrored.compiler.memory import plan_memory
from mirrored.compiler.program import HOST, Buffer, Program, Slot
from mirrored.compiler.schedule import add_waits
from mirrored.devices.interconnect import Topology

_STATE = Slot("state")


class AllGather:
    """Loads all-gathers of sharded variables.

    It has its own workspace, because the variables keep it and may outlive their model's arenas.
    """

    def __init__(self, backend: Backend, topology: Topology, algorithm: str) -> None:
        self._workspace, self._topology, self._algorithm = Workspace(backend), topology, algorithm
        self._lock = threading.RLock()  # for the workspace

    def load(self, blocks: Sequence[Block], dtype: str, layout: Sharded) -> Callable[[], None]:
        """A function that copies each replica's shard of its block to the others."""
        program = self._program(dtype, layout)
        bound = {(replica, _STATE): block for replica, block in enumerate(blocks)}
        with self._lock:
            bound |= {(r, HOST): self._workspace.reserve(r, HOST, n) for r, n in enumerate(program.host_bytes) if n}
            run = self._workspace.backend.load(program, bound, self._workspace, config.current())

        def run_alone() -> None:
            with self._lock:
                run()

        return run_alone

    def _program(self, dtype: str, layout: Sharded) -> Program:
        numbers, size = count(), layout.parts[-1].stop
        collectives = Collectives(self._topology, self._algorithm, lambda kind: Slot(kind, next(numbers)))
        places = tuple(Buffer.dense(replica, _STATE, (size,), dtype) for replica in self._topology._ranks)
        copies = collectives.all_gather_in_place(places, layout.parts)
        shards = (range(1),) * len(places)
        return add_waits(plan_memory(Program(copies, shards, {}, {_STATE: places}, set(), collectives.host_bytes)))
