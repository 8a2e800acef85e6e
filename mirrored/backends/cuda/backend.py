"""Replicas on GPUs. Each has a queue: a stream that orders its transfers with its programs."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from mirrored.backends.base import CHUNK_BYTES, CHUNKS_IN_FLIGHT, Backend, Block, Blocks, Rows, Transfer, Workspace
from mirrored.backends.branching import BranchingProgram
from mirrored.backends.cuda import cusolver, device_api, driver, handwritten, libraries, support
from mirrored.backends.cuda.conditionals import ConditionalProgram, can_hold
from mirrored.backends.cuda.driver import Event, Stream
from mirrored.backends.cuda.executable import Executable, launch_plainly, load_sources
from mirrored.backends.cuda.handwritten import targeted
from mirrored.backends.cuda.nccl_executable import NcclExecutable
from mirrored.backends.cuda.staging import PINNED_CHUNK_BYTES, PinnedChunk, StagingRing
from mirrored.backends.cuda.worker_executable import WorkerExecutable
from mirrored.backends.host_rows import copy_rows, start_copying_rows
from mirrored.cluster.process_group import ALONE, ProcessGroup
from mirrored.compiler.program import Instruction, Program
from mirrored.config import Settings
from mirrored.devices.device import Device
from mirrored.devices.memory import budget_of
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Node, Shape


class _Destination(NamedTuple):
    """Where to copy to, and the stream to do it on."""

    stream: Stream
    block: ref[Block]  # the ring outlives models, and must not keep their memory for an upload that was given up
    offset: int


class _StagedUpload(NamedTuple):
    """A chunk of pinned memory: the jobs that fill it, and a function that sends it."""

    jobs: Sequence[Future[None]]
    sent: Callable[[], Sequence[Event]]


class CudaBackend(Backend):
    """Replicas on GPUs or slices of them. A block is a `driver.DeviceMemory`."""

    def __init__(self, devices: tuple[Device, ...], group: ProcessGroup = ALONE) -> None:
        super().__init__(devices, group)
        for device in devices:
            support.check_card(device)
        self._queues = [driver.stream_of(d) if d.user_stream else Stream(driver.context_of(d)) for d in devices]
        self._uploads = {context: Stream(context) for context in dict.fromkeys(queue.context for queue in self._queues)}
        for context in self._uploads:
            load_sources(context, [handwritten.batch_source()])
        self._batch_kernels = [
            queue.context.kernel(handwritten.batch_source(), "gather_batch") for queue in self._queues
        ]
        self._staging = StagingRing(self._queues[0].context)
        self._lock = threading.RLock()  # for the staging ring

    def has_kernel(self, node: Node) -> bool:
        runs_anywhere = node.op.name in handwritten.LAUNCHERS or libraries.has_kernel(node)
        return runs_anywhere or all(targeted.has_kernel(node, device.capability) for device in self.devices)

    def room_for_data(self) -> int:
        copies = Counter(device.whole for device in set(self.devices))  # each slice of a card keeps its own
        return min(budget_of(whole).room() // (2 * count) for whole, count in copies.items())

    def bytes_to_feed(self, batch_bytes: int) -> int:
        return 2 * CHUNKS_IN_FLIGHT * max(batch_bytes, CHUNK_BYTES // len(self.devices))  # training and validation

    def expect_uploads(self, nbytes: int) -> None:
        # A copy can be queued behind the running step. The host should have the whole next batch pinned by its end.
        with self._lock:
            self._staging.reserve(nbytes)

    def allocate(self, replica: int, nbytes: int) -> Block:
        return driver.DeviceMemory(self._queues[replica].context, nbytes)

    def allocate_on_host(self, replica: int, nbytes: int) -> Block:
        return driver.PinnedMemory(self._queues[replica].context, nbytes)

    def view(self, replica: int, block: Block, shape: Shape, dtype: str) -> Any:
        return device_api.view(block, shape, dtypes.to_numpy(dtype))

    def load(self, program: Program, blocks: Blocks, workspace: Workspace, settings: Settings) -> Callable[[], None]:
        executables: list[Executable] = []

        def load_part(part: Program, blocks: Blocks) -> Callable[[], None]:
            common = part, blocks, workspace, settings, self._queues
            if self.group.size == 1 and any(each.primitive.is_collective for each in part.instructions):
                return NcclExecutable(*common).run
            executables.append(WorkerExecutable(*common, self.group) if self.group.size > 1 else Executable(*common))
            return executables[-1].run

        if not program.basic_blocks:
            return load_part(program, blocks)
        by_host = BranchingProgram(program, blocks, workspace, load_part)
        if self.group.size == 1 and can_hold(program, self._queues):
            return ConditionalProgram(program, executables, by_host, self._queues).run
        return partial(_connect_and_run, executables, by_host)

    def solver(self, instruction: Instruction, blocks: Blocks) -> Callable[[], bool] | None:
        return cusolver.Solver(instruction, blocks, self._queues[0]) if cusolver.can_solve(instruction) else None

    def _run_now(self, program: Program, blocks: Blocks) -> None:
        launch_plainly(program, blocks, self._queues)

    def write(self, replica: int, block: Block, array: Array) -> None:
        data = dtypes.as_bytes(np.ascontiguousarray(array))
        destination = _Destination(self._queues[replica], ref(block), 0)
        self._sent(list(self._stage(data, range(len(data)), data.dtype, [destination])))

    def upload(self, array: Array, rows: Rows, dtype: str, targets: Sequence[Block], start: int) -> Callable[[], None]:
        offset = start * math.prod(array.shape[1:]) * dtypes.ITEMSIZE[dtype]
        destinations = [_Destination(self._uploads[target.context], ref(target), offset) for target in targets]
        return partial(self._finish_upload, list(self._stage(array, rows, dtypes.to_numpy(dtype), destinations)))

    def _finish_upload(self, uploads: Sequence[_StagedUpload]) -> None:
        for event in self._sent(uploads):
            for queue in self._queues:
                if queue.context is event.context:
                    queue.wait(event)

    def _stage(
        self, array: Array, rows: Rows, dtype: np.dtype, destinations: Sequence[_Destination]
    ) -> Iterator[_StagedUpload]:
        """Start copying the rows into pinned memory, a chunk at a time."""
        row_bytes = math.prod(array.shape[1:]) * dtype.itemsize
        step = max(1, PINNED_CHUNK_BYTES // max(row_bytes, 1))
        for start in range(0, len(rows) if row_bytes else 0, step):
            part = rows[start : start + step]
            there = [
                destination._replace(offset=destination.offset + start * row_bytes) for destination in destinations
            ]
            if row_bytes > PINNED_CHUNK_BYTES:
                row = array[part[0]].reshape(-1)
                yield from self._stage(row, range(len(row)), dtype, there)
                continue
            with self._lock:
                chunk = self._staging.take(len(part) * row_bytes)
                jobs = start_copying_rows(chunk.bytes.view(dtype).reshape(len(part), *array.shape[1:]), array, part)
                staged = _StagedUpload(jobs, self._staging.send_later(chunk, partial(_send, chunk, jobs, there)))
            yield staged

    def _sent(self, uploads: Sequence[_StagedUpload]) -> Sequence[Event]:
        """Enqueue the copies of these uploads. Returns the events that follow the last of them."""
        events: Sequence[Event] = ()
        for jobs, sent in uploads:
            with self._lock:
                events = sent()
            for job in jobs:
                job.result()
        return events

    def download(self, replica: int, block: Block, out: Array) -> None:
        queue, data = self._queues[replica], dtypes.as_bytes(out)
        for start in range(0, len(data), PINNED_CHUNK_BYTES):
            part = data[start : start + PINNED_CHUNK_BYTES]
            with self._lock:
                chunk = self._staging.take(len(part))
                queue.copy(chunk.address, block.address + start, len(part))
                self._staging.hold(chunk, [queue.record()], partial(copy_rows, part, chunk.bytes, range(len(part))))

    def gather(self, replica: int, transfers: Sequence[Transfer], rows: range, index: Block | None) -> None:
        queue = self._queues[replica]
        address = partial(driver.address_on, queue.context)
        triples = [
            (address(source), address(target), row_bytes) for source, target, row_bytes in transfers if row_bytes
        ]
        for launch in handwritten.batch(triples, rows, 0 if index is None else address(index)):
            queue.launch(self._batch_kernels[replica], launch.grid, launch.block, launch.args, 0)

    def mark(self) -> Callable[[], None]:
        return self._queues[0].record().synchronize

    def synchronize(self) -> None:
        with self._lock:
            self._staging.drain()
        for queue in self._queues:
            queue.synchronize()


def _connect_and_run(parts: Sequence[Executable], program: BranchingProgram) -> None:
    for part in parts:  # connecting overwrites buffers, so it cannot wait until the step is under way
        part.connect()
    program.run()


def _send(chunk: PinnedChunk, jobs: Sequence[Future[None]], destinations: Sequence[_Destination]) -> list[Event]:
    wait(jobs)
    for stream, block, offset in destinations:
        if target := block():
            stream.copy(target.address + offset, chunk.address, len(chunk.bytes))
    return [destination.stream.record() for destination in destinations]
