"""Proving that a program is safe on a machine. It shares no logic with the passes that it judges."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from mirrored.compiler.program import ARENA, HOST, SELECTOR, Instruction, Program, Slot, StreamId
from mirrored.devices.interconnect import Topology
from mirrored.devices.links import NO_ACCESS


class UnsafeProgramError(Exception):
    pass


class _Use(NamedTuple):
    """One instruction's access to a range of bytes in a block of memory."""

    start: int
    stop: int
    position: int
    writes: bool
    slot: Slot


def check(program: Program, topology: Topology) -> None:
    """Raise unless the program is valid on this machine, and gives one result in every order that its waits allow."""
    for position, instruction in enumerate(program.instructions):
        _check_devices(position, instruction, topology)
    earlier = _ancestors(program)
    _check_paths(program)
    for (replica, home), uses in _uses(program).items():
        _check_order(uses, earlier)
        if home in (ARENA, HOST):
            size = (program.arena_bytes if home == ARENA else program.host_bytes)[replica]
            _check_contents(uses, size)
            _check_reuse([*uses, *_needed_next_iteration(program, uses)])


def _check_devices(position: int, instruction: Instruction, topology: Topology) -> None:
    if instruction.primitive.runs_on_host:  # which reaches every replica
        return
    own, buffers = instruction.stream.replica, [buffer for buffer, _ in instruction.accesses()]
    foreign = [buffer for buffer in buffers if buffer.replica != own or buffer.slot == HOST]
    if len(foreign) > (instruction.op == "copy"):
        raise UnsafeProgramError(f"Instruction {position} is on the wrong device: replica {own} lacks its buffers.")
    for buffer in foreign:
        if buffer.slot != HOST and topology.links[own][buffer.replica] == NO_ACCESS:
            pair = f"{topology.names[own]} and {topology.names[buffer.replica]}"
            raise UnsafeProgramError(f"Instruction {position} copies between {pair}, which have no link.")


def _ancestors(program: Program) -> list[int]:
    """For each instruction, a bit for each one that is sure to have finished before it starts."""
    earlier: list[int] = []
    last: dict[StreamId, int] = {}
    starts, start = {block.positions.start for block in program.basic_blocks}, 0
    for position, instruction in enumerate(program.instructions):
        if position in starts:  # a basic block starts once the one before it has ended
            start, last = position, {}
        bits = (1 << start) - 1
        for other in (*instruction.waits, *([last[instruction.stream]] if instruction.stream in last else [])):
            if not start <= other < position:  # which also rules out every cycle
                raise UnsafeProgramError(f"Instruction {position} waits for {other}, which is not issued before it.")
            bits |= earlier[other] | 1 << other
        earlier.append(bits)
        last[instruction.stream] = position
    return earlier


def _check_paths(program: Program) -> None:
    """Check that on every path a branch has its selector, and each temporary is written before it is read."""
    written: dict[int, set[tuple[int, Slot]]] = {0: set()}  # on every way into a block
    for number, block in enumerate(program.basic_blocks):
        known = written[number] - {(SELECTOR.replica, SELECTOR.slot)}
        for position in block.positions:
            for buffer, writes in program.instructions[position].accesses():
                if writes:
                    known.add((buffer.replica, buffer.slot))
                elif (buffer.replica, buffer.slot) not in known and program.locate(buffer)[0] == ARENA:
                    raise UnsafeProgramError(f"Instruction {position} reads what nothing has written on some path.")
        if len(block.successors) > 1 and (SELECTOR.replica, SELECTOR.slot) not in known:
            raise UnsafeProgramError(f"Block {number} has several successors, but selects none.")
        written.update({later: known & written.get(later, known) for later in block.successors if later > number})


def _needed_next_iteration(program: Program, uses: list[_Use]) -> Iterator[_Use]:
    """Extra reads at the end of each loop, of the temporaries from before it that the next iteration needs."""
    for number, block in enumerate(program.basic_blocks):
        for first in (program.basic_blocks[n] for n in block.successors if n <= number):
            loop = range(first.positions.start, block.positions.stop)
            older = {use.slot for use in uses if use.position < loop.start and use.slot.kind == "temporary"}
            reads = (use for use in uses if use.position in loop and use.slot in older and not use.writes)
            yield from (use._replace(position=loop[-1]) for use in reads)


def _uses(program: Program) -> dict[tuple[int, Slot], list[_Use]]:
    uses = defaultdict(list)
    for position, instruction in enumerate(program.instructions):
        for buffer, writes in instruction.accesses():
            (home, offset), (start, stop) = program.locate(buffer), buffer.span()
            uses[buffer.replica, home].append(_Use(offset + start, offset + stop, position, writes, buffer.slot))
    return uses


def _overlapping(uses: list[_Use]) -> Iterator[tuple[_Use, _Use]]:
    """Each pair that shares a byte, the earlier instruction first."""
    reaching: list[_Use] = []
    for use in sorted(uses):
        reaching = [other for other in reaching if other.stop > use.start]
        yield from ((other, use) if other.position < use.position else (use, other) for other in reaching)
        reaching.append(use)


def _check_order(uses: list[_Use], earlier: list[int]) -> None:
    """Check that of any two accesses that conflict, one is sure to finish before the other starts."""
    for first, second in _overlapping(uses):
        conflict = (first.writes or second.writes) and first.position != second.position
        if conflict and not earlier[second.position] >> first.position & 1:
            raise UnsafeProgramError(f"Instruction {second.position} does not wait for {first.position}: a race.")


def _check_contents(uses: list[_Use], size: int) -> None:
    """Check that accesses are in bounds, and that nothing is read before it is written in this step."""
    fed = {b for a, b in _overlapping(uses) if a.writes and a.slot == b.slot and a.position < b.position}
    for use in uses:
        if use.start < 0 or use.stop > size:
            raise UnsafeProgramError(f"Instruction {use.position} reaches outside its memory.")
        if not use.writes and use not in fed:
            raise UnsafeProgramError(f"Instruction {use.position} reads what nothing has written.")


def _check_reuse(uses: list[_Use]) -> None:
    """Check that no slot's bytes are overwritten by another slot while they are still needed."""
    around: dict[tuple[_Use, Slot], list[int]] = defaultdict(list)
    for pair in _overlapping(uses):
        for write, other in (pair, pair[::-1]):
            if write.writes and write.slot != other.slot:
                around[write, other.slot].append(other.position)
    for (write, _), positions in around.items():
        if min(positions) <= write.position <= (last := max(positions)):
            raise UnsafeProgramError(f"Instruction {write.position} reuses memory that is needed until {last}.")
