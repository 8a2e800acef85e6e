"""From a program's instructions to the calls that go on each stream."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mirrored.backends.cuda import generated, handwritten
from mirrored.backends.cuda.generated.source_writer import Signature
from mirrored.backends.cuda.handwritten import targeted, transposing
from mirrored.backends.cuda.launches import Address, KernelLaunch, Target
from mirrored.compiler.program import HOST, Extent, Instruction, Program, Slot, StreamId

_BYTES_A_LAUNCH = 1 << 20  # a kernel moves this many bytes in less time than its launch takes


class LibraryCall(NamedTuple):
    """A call to a library. `enqueue(stream, scratch address)` is called with the stream's context current."""

    enqueue: Callable[[int, int], None]
    scratch_bytes: int


class UnchosenCall(NamedTuple):
    """The place of a library call whose kernel has yet to be chosen. It is never issued."""

    instruction: Instruction


class Memcpy(NamedTuple):
    target: int
    source: int
    nbytes: int


class RecordEvent(NamedTuple):
    position: int


class WaitEvent(NamedTuple):
    position: int


class Finished(NamedTuple):
    """A marker for profiling: the stream's calls since its last `Finished` carry out these instructions."""

    positions: tuple[int, ...]


StreamCall = KernelLaunch | LibraryCall | UnchosenCall | Memcpy | RecordEvent | WaitEvent | Finished
Library = Callable[[Instruction], LibraryCall | UnchosenCall | None]


def plan_calls(
    program: Program, address: Address, library: Library, targets: Sequence[Target] = ()
) -> Iterator[tuple[StreamId, StreamCall]]:
    """The calls in the order to issue them, each with its stream. `targets` has the card of each replica.

    Every RecordEvent comes before the WaitEvents for it.
    """
    awaited = {position for instruction in program.instructions for position in instruction.waits}
    groups: dict[StreamId, _PointwiseGroup] = defaultdict(_PointwiseGroup)

    def finish_group(stream_id: StreamId) -> list[tuple[StreamId, StreamCall]]:
        return [(stream_id, call) for call in groups.pop(stream_id).calls()] if stream_id in groups else []

    for position, instruction in enumerate(program.instructions):
        stream_id = instruction.stream
        work = _work(instruction, address, library, targets[stream_id.replica] if targets else Target())
        spans = [] if isinstance(work, list) else program.extents(instruction)
        holds_up = instruction.waits and groups[stream_id].nbytes > _BYTES_A_LAUNCH  # a small group may as well wait
        if isinstance(work, list) or holds_up or groups[stream_id].conflicts_with(spans):
            yield from finish_group(stream_id)
        yield from ((stream_id, WaitEvent(other)) for other in instruction.waits)
        if isinstance(work, list):
            yield from ((stream_id, call) for call in (*work, Finished((position,))))
        else:
            groups[stream_id].add(position, work, spans)
        if position in awaited:
            yield from (*finish_group(stream_id), (stream_id, RecordEvent(position)))
    for stream_id in list(groups):
        yield from finish_group(stream_id)


def _work(
    instruction: Instruction, address: Address, library: Library, target: Target
) -> list[StreamCall] | generated.Task:
    """The instruction's own calls, or a pointwise task, which may share a launch."""
    if instruction.op == "copy":
        (source,), (result,) = instruction.inputs, instruction.outputs
        copy = Memcpy(address(result), address(source), source.nbytes)
        return [(HOST in (source.slot, result.slot) and handwritten.small_copy(*copy)) or copy]
    if instruction.op != "fused":
        call = library(instruction)
        if not call and instruction.op in targeted.LAUNCHERS:
            return list(targeted.LAUNCHERS[instruction.op](instruction, address, target))
        return [call] if call else list(handwritten.LAUNCHERS[instruction.op](instruction, address))
    work = transposing.transposition(instruction, address) or generated.generate(instruction, address)
    return work if isinstance(work, generated.Task) else [work] if isinstance(work, KernelLaunch) else list(work)


_Spans = dict[tuple[int, Slot], list[tuple[int, int]]]


@dataclass
class _PointwiseGroup:
    """Consecutive pointwise instructions that do not depend on each other, such as every weight's update."""

    positions: list[int] = field(default_factory=list)
    tasks: dict[Signature, list[generated.Task]] = field(default_factory=lambda: defaultdict(list))
    read: _Spans = field(default_factory=lambda: defaultdict(list))
    written: _Spans = field(default_factory=lambda: defaultdict(list))
    nbytes: int = 0

    def conflicts_with(self, spans: list[Extent]) -> bool:
        return any(
            start < other_stop and other_start < stop
            for home, start, stop, writes in spans
            for others in ((self.written, self.read) if writes else (self.written,))
            for other_start, other_stop in others.get(home, ())
        )

    def add(self, position: int, task: generated.Task, spans: list[Extent]) -> None:
        self.positions.append(position)
        self.tasks[task.signature].append(task)
        for home, start, stop, writes in spans:
            (self.written if writes else self.read)[home].append((start, stop))
            self.nbytes += stop - start

    def calls(self) -> list[StreamCall]:
        launches = [launch for tasks in self.tasks.values() for launch in generated.pointwise(tasks)]
        return [*launches, Finished(tuple(self.positions))] if launches else []
