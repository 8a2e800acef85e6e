"""Ordering the lanes.

Waits come from the bytes that instructions touch after memory is planned, not from what the instructions
mean. So no collective and no reuse of memory can forget one.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from mirrored.compiler.program import Instruction, Lane, Program, Slot

# For each lane, the position of its last instruction that is known to have finished.
_Clock = dict[Lane, int]


class _Access(NamedTuple):
    position: int
    start: int
    stop: int
    writes: bool


def add_waits(program: Program) -> Program:
    if len({instruction.lane for instruction in program.instructions}) < 2:
        return program
    history: dict[tuple[int, Slot], dict[Lane, list[_Access]]] = defaultdict(lambda: defaultdict(list))
    clocks: dict[Lane, _Clock] = defaultdict(dict)
    known_at: list[_Clock] = []
    instructions: list[Instruction] = []
    for position, instruction in enumerate(program.instructions):
        lane, clock = instruction.lane, clocks[instruction.lane]
        conflicts: set[int] = set()
        for buffer, writes in instruction.accesses():
            (home, offset), (start, stop) = program.locate(buffer), buffer.span()
            access = _Access(position, offset + start, offset + stop, writes)
            for other, earlier in history[buffer.replica, home].items():
                if other != lane:
                    conflicts.update(_last_conflict(earlier, access, clock.get(other, -1)))
            history[buffer.replica, home][lane].append(access)
        waits = []
        for conflict in sorted(conflicts, reverse=True):
            if conflict > clock.get(other := instructions[conflict].lane, -1):
                waits.append(conflict)
                learnt = {**known_at[conflict], other: conflict}
                clock = clock | {key: value for key, value in learnt.items() if value > clock.get(key, -1)}
        clocks[lane] = clock
        known_at.append(clock)
        instructions.append(replace(instruction, waits=tuple(waits)) if waits else instruction)
    return replace(program, instructions=instructions)


def _last_conflict(earlier: list[_Access], access: _Access, finished: int) -> list[int]:
    for other in reversed(earlier):
        if other.position <= finished:
            break
        if (access.writes or other.writes) and other.start < access.stop and access.start < other.stop:
            return [other.position]
    return []
