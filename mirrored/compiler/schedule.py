"""Adding the waits that order instructions on different streams.

Waits come from the bytes that instructions touch after memory is planned, not from what the instructions
mean. So no collective and no reuse of memory can forget one.
"""

from bisect import bisect_left
from collections import Counter
from dataclasses import replace

from mirrored.compiler.costs import instruction_seconds
from mirrored.compiler.program import Extent, Instruction, Program, Slot
from mirrored.compiler.simulation import network_of, timetable
from mirrored.devices.interconnect import Topology


def add_waits(program: Program) -> Program:
    """Make each instruction wait for the earlier ones that it conflicts with. Vector clocks prune implied waits."""
    streams = {
        stream_id: number for number, stream_id in enumerate(dict.fromkeys(i.stream for i in program.instructions))
    }
    if len(streams) < 2:
        return program
    stream_of = [streams[instruction.stream] for instruction in program.instructions]
    extents = list(map(program.extents, program.instructions))
    shared = {block: _History() for block in _used_by_several(extents, stream_of)}
    # A clock has, for each stream, the position of its last instruction that is known to have finished.
    clocks = [[-1] * len(streams) for _ in streams]
    known_at: list[list[int]] = []
    instructions: list[Instruction] = []
    for position, (instruction, stream_id) in enumerate(zip(program.instructions, stream_of, strict=True)):
        conflicts: set[int] = set()
        for block, start, stop, writes in extents[position]:
            if block in shared:
                shared[block].touch(start, stop, position, writes, conflicts)
        clock, waits = clocks[stream_id], []
        for conflict in sorted(conflicts, reverse=True):
            if (other := stream_of[conflict]) != stream_id and conflict > clock[other]:
                waits.append(conflict)
                clock = [a if a > b else b for a, b in zip(clock, known_at[conflict], strict=True)]
                clock[other] = conflict
        clocks[stream_id] = clock
        known_at.append(clock)
        instructions.append(instruction.after(waits) if waits else instruction)
    return replace(program, instructions=instructions)


def _used_by_several(extents: list[list[Extent]], stream_of: list[int]) -> list[tuple[int, Slot]]:
    """The blocks of memory that more than one stream touches. No other, such as an optimizer's state, causes a wait."""
    uses = {(extent[0], stream) for own, stream in zip(extents, stream_of, strict=True) for extent in own}
    return [block for block, streams in Counter(block for block, _ in uses).items() if streams > 1]


def in_order_of_time(program: Program, topology: Topology) -> Program:
    """The same streams and waits, listed as they are expected to start.

    Streams share a card's queues and copy engines, where work is taken in the order in which it was issued. So one
    replica's long run of copies would hold up the first of another's, or the products that it should hide behind.
    """
    instructions, processor = program.instructions, topology._speeds.processor
    seconds = [instruction_seconds(instruction, processor) for instruction in instructions]
    moved = {old: new for new, old in enumerate(timetable(program, seconds, network_of(topology)))}
    listed = (instructions[old] for old in moved)
    return replace(program, instructions=[i.after(map(moved.__getitem__, i.waits)) if i.waits else i for i in listed])


class _History:
    """The accesses to a block of memory. Each run of bytes has the positions of its last writer and later readers."""

    def __init__(self) -> None:
        self._starts = [0]
        self._users: list[tuple[int, ...]] = [(-1,)]

    def touch(self, start: int, stop: int, position: int, writes: bool, conflicts: set[int]) -> None:
        """Note an access, and add those that must come before it to `conflicts`."""
        first, end = self._cut(start), self._cut(stop)
        if writes:
            conflicts.update(*self._users[first:end])
            self._starts[first:end], self._users[first:end] = [start], [(position,)]
            return
        for run in range(first, end):
            conflicts.add(self._users[run][0])
            self._users[run] += (position,)

    def _cut(self, at: int) -> int:
        """Split the runs at this byte, and return the index of the run that starts there."""
        run = bisect_left(self._starts, at)
        if run == len(self._starts) or self._starts[run] != at:
            self._starts.insert(run, at)
            self._users.insert(run, self._users[run - 1])
        return run
