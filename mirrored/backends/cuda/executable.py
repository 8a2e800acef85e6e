"""A program on its cards: planned, compiled, and captured as one graph that spans all the replicas."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property, partial

from mirrored.backends import spans
from mirrored.backends.base import Blocks, Workspace
from mirrored.backends.cuda import driver, handwritten, libraries, nvrtc, spot_check
from mirrored.backends.cuda.driver import Context, Event, Stream
from mirrored.backends.cuda.launches import COUNTER_BYTES, KernelLaunch, Target
from mirrored.backends.cuda.memsets import replace_memsets
from mirrored.backends.cuda.planning import (
    LibraryCall,
    Memcpy,
    RecordEvent,
    StreamCall,
    UnchosenCall,
    WaitEvent,
    plan_calls,
)
from mirrored.backends.cuda.stopwatch import Stopwatch
from mirrored.compiler.garbage import without_collecting
from mirrored.compiler.program import HOST, Buffer, Instruction, Program, Slot, StreamId
from mirrored.config import Settings

_PAUSE_CYCLES_A_CALL = 20_000  # about 10 microseconds, which is more than the host takes to launch one


def load_sources(context: Context, sources: Iterable[str]) -> None:
    """Compile and load the sources that the context lacks."""
    _load_modules(_compile({context: {source for source in sources if not context.has_module(source)}}))


def _compile(sources: dict[Context, set[str]]) -> dict[Context, dict[str, bytes]]:
    """Each context's binaries. Cards of one architecture share the work."""
    shared: dict[tuple[int, int], set[str]] = defaultdict(set)
    for context, own in sources.items():
        shared[context.device.capability] |= own
    binaries = {capability: nvrtc.compile_all(own, capability) for capability, own in shared.items() if own}
    return {context: {s: binaries[context.device.capability][s] for s in own} for context, own in sources.items()}


def _load_modules(binaries: dict[Context, dict[str, bytes]]) -> None:
    for context, own in binaries.items():
        for source, binary in own.items():
            if not context.has_module(source):
                context.load_module(source, binary)


def launch_plainly(program: Program, blocks: Blocks, queues: Sequence[Stream]) -> None:
    """Launch a few kernels directly on the replicas' queues. They must need no library, scratch memory or waits."""

    def address(buffer: Buffer) -> int:
        return driver.address_on(queues[buffer.replica].context, blocks[buffer.replica, buffer.slot]) + buffer.offset

    for stream_id, call in plan_calls(program, address, lambda _: None):
        if isinstance(call, KernelLaunch):
            queue = queues[stream_id.replica]
            load_sources(queue.context, [call.source])
            queue.launch(queue.context.kernel(call.source, call.name), call.grid, call.block, call.args, 0)


@contextmanager
def joined(queues: Sequence[Stream]) -> Iterator[Stream]:
    """Yield the first queue. Work put on it in the block follows all queues' earlier work, and precedes their later."""
    first, *others = queues
    for queue in others:
        first.wait(queue.record())
    yield first
    if others:
        finished = first.record()
        for queue in others:
            queue.wait(finished)


class Executable:
    """A program captured as a CUDA graph. `queues` are the replicas' streams, which order it with their other work."""

    @without_collecting()
    def __init__(
        self, program: Program, blocks: Blocks, workspace: Workspace, settings: Settings, queues: Sequence[Stream]
    ) -> None:
        self._program, self._blocks, self._settings, self._queues = program, blocks, settings, queues
        with spot_check.sharing_memory():
            self._calls = self._plan()
        stream_ids = dict.fromkeys([StreamId(0), *(stream_id for stream_id, _ in self._calls)])
        self._streams = {stream_id: Stream(queues[stream_id.replica].context) for stream_id in stream_ids}
        self._scratch = {stream_id: self._reserve_scratch(stream_id, workspace) for stream_id in stream_ids}
        self._kernels = self._find_kernels()
        self._graph = self._capture(self._enqueue)

    def connect(self) -> None:
        """Connect to the other workers, between steps. A program of one process has nothing to do."""

    def run(self) -> None:
        if (runs := spans.recorder.get()) is None:
            self._start(self._graph, self._enqueue)
        else:
            runs.append(spans.Run(self._program, tuple(q.context.device for q in self._queues), self._run_timed()))

    def _run_timed(self) -> list[spans.Span]:
        """Run with timed events. A pause first lets the host get ahead, as in a fit, so no launch is waited for."""
        graph, first = self._timed_graph, self._queues[0]
        pause = handwritten.pause(_PAUSE_CYCLES_A_CALL * len(self._calls))
        load_sources(first.context, [pause.source])
        first.launch(first.context.kernel(pause.source, pause.name), pause.grid, pause.block, pause.args, 0)
        self._start(graph, lambda origin: self._enqueue_timed(origin, captured=False))
        first.synchronize()
        return self._stopwatch.read()

    @cached_property
    def _timed_graph(self) -> driver.GraphExec | None:
        return self._graph and self._capture(lambda origin: self._enqueue_timed(origin, captured=True))

    def _start(self, graph: driver.GraphExec | None, enqueue: Callable[[Stream], object]) -> None:
        with joined(self._queues) as first:
            if graph:
                first.replay(graph)
            else:
                with driver.exclusive:
                    enqueue(first)

    def _plan(self) -> list[tuple[StreamId, StreamCall]]:
        """The calls, with their modules loaded. Those compile while the libraries load and their kernels are chosen."""
        targets = [Target(queue.context.device.capability, self._settings.tf32) for queue in self._queues]
        choose = cache(self._library_call)

        def put_off(instruction: Instruction) -> LibraryCall | UnchosenCall | None:
            device = self._queues[instruction.stream.replica].context.device
            if not libraries.goes_to_library(instruction, device):
                return choose(instruction)
            spot_check.start_compiling(device.capability)
            return UnchosenCall(instruction)

        calls = list(plan_calls(self._program, self._address, put_off, targets))
        with ThreadPoolExecutor(1) as thread:
            compiling = thread.submit(_compile, self._missing_sources(calls))
            chosen = [(at, choose(c.instruction) if isinstance(c, UnchosenCall) else c) for at, c in calls]
        _load_modules(compiling.result())
        calls = [(at, call) for at, call in chosen if call is not None]
        if len(calls) < len(chosen):  # a library had no kernel, so one of ours takes its place
            calls = list(plan_calls(self._program, self._address, choose, targets))
            _load_modules(_compile(self._missing_sources(calls)))
        return calls

    def _missing_sources(self, calls: Iterable[tuple[StreamId, StreamCall]]) -> dict[Context, set[str]]:
        wanted = {queue.context: {handwritten.bytes_source()} for queue in self._queues}
        for stream_id, call in calls:
            if isinstance(call, KernelLaunch):
                wanted[self._queues[stream_id.replica].context].add(call.source)
        return {context: {s for s in sources if not context.has_module(s)} for context, sources in wanted.items()}

    def _address(self, buffer: Buffer) -> int:
        home, offset = self._program.locate(buffer)
        block, context = self._blocks[buffer.replica, home], self._queues[buffer.replica].context
        return (block.address if home == HOST else driver.address_on(context, block)) + offset + buffer.offset

    def _library_call(self, instruction: Instruction) -> LibraryCall | None:
        queue = self._queues[instruction.stream.replica]
        must_match = instruction.is_replicated and self._has_other_replicas()
        return libraries.library_call(instruction, self._address, queue, self._settings_for(instruction), must_match)

    def _has_other_replicas(self) -> bool:
        return len(self._queues) > 1

    def _settings_for(self, instruction: Instruction) -> Settings:
        return self._settings

    def _reserve_scratch(self, stream_id: StreamId, workspace: Workspace) -> driver.DeviceMemory:
        needs = [
            call.scratch_bytes
            for at, call in self._calls
            if at == stream_id and isinstance(call, KernelLaunch | LibraryCall)
        ]
        scratch = workspace.reserve(
            stream_id.replica, Slot("scratch", stream_id.role), COUNTER_BYTES + max(needs, default=0)
        )
        self._queues[stream_id.replica].zero(scratch.address, COUNTER_BYTES)
        return scratch

    def _find_kernels(self) -> dict[tuple[Context, str, str], driver.Kernel]:
        wanted = {
            (self._streams[stream_id].context, c.source, c.name)
            for stream_id, c in self._calls
            if isinstance(c, KernelLaunch)
        }
        return {(context, source, name): context.kernel(source, name) for context, source, name in wanted}

    def as_graph(self) -> driver.CudaGraph:
        """The program as a graph that is not instantiated, to embed in a larger one."""
        return self._graph_of(self._enqueue)

    def _graph_of(self, enqueue: Callable[[Stream], object]) -> driver.CudaGraph:
        origin = Stream(self._queues[0].context)  # not the queue, which other threads may be using
        return origin.graph_of(lambda: enqueue(origin), partial(replace_memsets, scratches=[*self._scratch.values()]))

    def _capture(self, enqueue: Callable[[Stream], object]) -> driver.GraphExec | None:
        """The instantiated graph, or None, with a warning, if the driver refuses the capture."""
        try:
            with driver.exclusive:
                return driver.GraphExec(self._graph_of(enqueue))
        except driver.CudaError as error:
            warnings.warn(
                f"The driver would not capture the step ({error}), so it runs as slower, plain launches.", stacklevel=2
            )
            self._streams = {stream_id: Stream(stream.context) for stream_id, stream in self._streams.items()}
            return None

    def _enqueue_timed(self, origin: Stream, captured: bool) -> list[Event]:
        self._stopwatch = Stopwatch(origin, self._streams, captured)
        return self._enqueue(origin, self._stopwatch)

    def _enqueue(self, origin: Stream, stopwatch: Stopwatch | None = None) -> list[Event]:
        """Fork every stream from `origin`, issue the calls, and join the streams again. Returns the events."""
        start = origin.record()
        for stream in self._streams.values():
            stream.wait(start)
        events: dict[int, Event] = {}
        for stream_id, call in self._calls:
            if stopwatch:
                stopwatch.note(stream_id, call)
            self._issue(call, self._streams[stream_id], self._scratch[stream_id].address, events)
        ends = [stream.record() for stream in self._streams.values()]
        for end in ends:
            origin.wait(end)
        return [start, *events.values(), *ends]

    def _issue(self, call: StreamCall, stream: Stream, scratch: int, events: dict[int, Event]) -> None:
        match call:
            case KernelLaunch():
                if call.zeroes_scratch:
                    stream.zero(scratch + COUNTER_BYTES, call.scratch_bytes)
                kernel = self._kernels[stream.context, call.source, call.name]
                stream.launch(kernel, call.grid, call.block, call.args, scratch, call.shared_bytes)
            case LibraryCall():
                with stream.context:
                    call.enqueue(int(stream.handle), scratch + COUNTER_BYTES)
            case Memcpy():
                stream.copy(*call)
            case RecordEvent():
                events[call.position] = stream.record()
            case WaitEvent():
                stream.wait(events[call.position])
