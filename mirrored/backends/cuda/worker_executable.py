"""One worker's program on its card, with NCCL's collectives inside the graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mirrored.backends.base import Blocks, Workspace
from mirrored.backends.cuda import driver, nccl
from mirrored.backends.cuda.driver import Stream
from mirrored.backends.cuda.executable import Executable
from mirrored.backends.cuda.planning import LibraryCall
from mirrored.cluster.ending import deadline
from mirrored.cluster.process_group import ProcessGroup
from mirrored.compiler.program import Instruction, Program
from mirrored.config import Settings


class WorkerExecutable(Executable):
    """A worker's program. Loading is local, but the first run connects and captures, on all workers together."""

    def __init__(
        self,
        program: Program,
        blocks: Blocks,
        workspace: Workspace,
        settings: Settings,
        queues: Sequence[Stream],
        group: ProcessGroup,
    ) -> None:
        nccl.library()
        self._group = group
        self._connection: list[nccl.Communicator] = []  # the calls hold this and not `self`, to make no cycle
        self._collectives: list[LibraryCall] = []
        super().__init__(program, blocks, workspace, settings, queues)

    def connect(self) -> None:
        if self._collectives and not self._connection:
            self._connect()

    def run(self) -> None:
        self.connect()
        super().run()

    def _start(self, graph: driver.GraphExec | None, enqueue: Callable[[Stream], object]) -> None:
        super()._start(graph, enqueue)
        if self._connection:
            self._connection[0].expect(self._queues[0].record())

    def _has_other_replicas(self) -> bool:
        return True

    def _settings_for(self, instruction: Instruction) -> Settings:
        """No autotuning for replicated work: nodes might choose different kernels, and get different bits."""
        return replace(self._settings, autotune=False) if instruction.is_replicated else self._settings

    def _library_call(self, instruction: Instruction) -> LibraryCall | None:
        if not instruction.primitive.is_collective:
            return super()._library_call(instruction)
        addresses = map(self._address, (instruction.inputs[0], instruction.outputs[0]))
        self._collectives.append(LibraryCall(partial(_enqueue, self._connection, instruction, *addresses), 0))
        return self._collectives[-1]

    def _capture(self, enqueue: Callable[[Stream], object]) -> driver.GraphExec | None:
        if not self._connection:
            return None if self._collectives else super()._capture(enqueue)
        with deadline(self._group.transport.timeout, "for NCCL to capture a step", nccl.ADVICE):
            graph = super()._capture(enqueue)
        return None if self._group.barrier("capturing a step", payload=graph is None) else graph  # all replay, or none

    def _connect(self) -> None:
        queue = self._queues[0]
        self._connection.append(nccl.communicator(queue.context, self._group))
        with deadline(self._group.transport.timeout, "for NCCL to connect the GPUs", nccl.ADVICE):
            with queue.context:  # NCCL opens connections on first use. Between steps, the buffers hold nothing.
                for collective in self._collectives:
                    collective.enqueue(int(queue.handle), 0)
            queue.synchronize()
        self._graph = self._capture(self._enqueue)


def _enqueue(
    connection: list[nccl.Communicator], instruction: Instruction, source: int, target: int, stream: int, scratch: int
) -> None:
    buffer = instruction.outputs[0]
    if instruction.op == "all_reduce":
        connection[0].all_reduce(target, buffer.size, buffer.dtype, stream)
    elif instruction.op == "reduce_scatter":
        connection[0].reduce_scatter(source, target, buffer.size, buffer.dtype, stream)
    else:
        connection[0].all_gather(target, buffer.shape[1], stream)
