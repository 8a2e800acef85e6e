"""A program whose replicas, all in this process, exchange through NCCL.

NCCL can deadlock if one thread captures its calls for several cards. So the program is cut at its collectives: what
lies between them are graphs, and they are plain calls. They take turns on streams of their own, beside the graphs
that do not need their results.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from mirrored.backends import spans
from mirrored.backends.base import Blocks, Workspace
from mirrored.backends.cuda import driver, nccl
from mirrored.backends.cuda.driver import Stream
from mirrored.backends.cuda.executable import Executable
from mirrored.compiler.program import Buffer, Instruction, Program
from mirrored.config import Settings


class _Segment(NamedTuple):
    """Consecutive instructions that are all collectives, or that form one graph."""

    positions: range
    run: Callable[[], None]


class NcclExecutable:
    """Runs a program as graphs with NCCL's calls between them."""

    def __init__(
        self, program: Program, blocks: Blocks, workspace: Workspace, settings: Settings, queues: Sequence[Stream]
    ) -> None:
        self._program, self._blocks, self._queues = program, blocks, queues
        self._cards = nccl.local_communicator(tuple(queue.context for queue in queues))
        self._segments: list[_Segment] = []
        under_way: list[int] = []
        for is_collective, positions in _segments(program.instructions):
            if is_collective:
                run: Callable[[], None] = partial(self._cards.start, self._calls(positions), queues)
                under_way += positions
            else:
                run = Executable(_part(program, positions), blocks, workspace, settings, queues).run
                if _needs(program.instructions, positions, under_way):
                    run, under_way = partial(_after, self._cards, queues, run), []
            self._segments.append(_Segment(positions, run))

    def run(self) -> None:
        if (runs := spans.recorder.get()) is not None:
            runs.append(spans.Run(self._program, tuple(q.context.device for q in self._queues), [*self._run_timed()]))
            return
        try:
            for segment in self._segments:
                segment.run()
        finally:
            self._cards.join(self._queues)

    def _run_timed(self) -> Iterator[spans.Span]:
        """Run and time one segment at a time, so nothing overlaps a collective."""
        now = 0.0
        for positions, run in self._segments:
            own, start = list[spans.Run](), time.perf_counter()
            with spans.recording(own):
                run()
            self._cards.join(self._queues)
            for queue in self._queues:
                queue.synchronize()
            seconds = time.perf_counter() - start
            timed = own[0].spans if own else [spans.Span((n,), 0, seconds) for n in range(len(positions))]
            for span in timed:
                yield spans.Span(tuple(positions[at] for at in span.positions), now + span.start, now + span.end)
            now += max((span.end for span in timed), default=0.0)

    def _calls(self, positions: range) -> list[nccl.Collective]:
        calls = []
        for start in positions[:: len(self._queues)]:
            together = self._program.instructions[start : start + len(self._queues)]
            first, addresses = together[0], [self._address(each.outputs[0]) for each in together]
            calls.append(self._cards.collective(first.op, first.attrs["root"], first.outputs[0], addresses))
        return calls

    def _address(self, buffer: Buffer) -> int:
        (home, offset), context = self._program.locate(buffer), self._queues[buffer.replica].context
        return driver.address_on(context, self._blocks[buffer.replica, home]) + offset + buffer.offset


def _segments(instructions: Sequence[Instruction]) -> Iterator[tuple[bool, range]]:
    for is_collective, run in groupby(range(len(instructions)), lambda at: instructions[at].primitive.is_collective):
        positions = list(run)
        yield is_collective, range(positions[0], positions[-1] + 1)


def _part(program: Program, positions: range) -> Program:
    """These instructions as a program. It starts after the graphs before it end, so only its inner waits remain."""
    own, start = program.instructions[positions.start : positions.stop], positions.start
    return replace(program, instructions=[each.after(at - start for at in each.waits if at >= start) for each in own])


def _needs(instructions: Sequence[Instruction], positions: range, collectives: list[int]) -> bool:
    """Whether any of these instructions must wait for one of the `collectives` that are under way."""
    streams, awaited = {instructions[at].stream for at in collectives}, set(collectives)
    return any(instructions[at].stream in streams or awaited.intersection(instructions[at].waits) for at in positions)


def _after(cards: nccl.LocalCommunicator, queues: Sequence[Stream], run: Callable[[], None]) -> None:
    cards.join(queues)
    run()
