"""Giving every temporary an offset in its replica's arena, reusing memory as soon as it is dead."""

import bisect
from collections import defaultdict
from dataclasses import dataclass, field, replace

from mirrored.compiler.program import Program, Slot, aligned

_Key = tuple[int, Slot]


def plan_memory(program: Program) -> Program:
    sizes: dict[_Key, int] = {}
    born: dict[int, list[_Key]] = defaultdict(list)
    last_use: dict[_Key, int] = {}
    for position, instruction in enumerate(program.instructions):
        for buffer, _ in instruction.accesses():
            key = buffer.replica, buffer.slot
            if buffer.slot.kind in ("temporary", "mailbox"):
                if key not in sizes:
                    born[position].append(key)
                sizes[key] = max(sizes.get(key, 0), aligned(buffer.span()[1]))
            if buffer.slot.kind == "temporary":
                last_use[key] = position
    dying: dict[int, list[_Key]] = defaultdict(list)
    for key, position in last_use.items():
        dying[position].append(key)

    arenas = [_Arena() for _ in program.shards]
    offsets = {}
    for position in range(len(program.instructions)):
        for key in born[position]:
            offsets[key] = arenas[key[0]].take(sizes[key])
        for key in dying[position]:
            arenas[key[0]].give_back(offsets[key], sizes[key])
    return replace(program, offsets=offsets, arena_bytes=[arena.size for arena in arenas])


@dataclass
class _Arena:
    size: int = 0
    gaps: list[tuple[int, int]] = field(default_factory=list)  # (start, stop), in order

    def take(self, nbytes: int) -> int:
        """From the smallest gap that will do, or else from the end."""
        fitting = [gap for gap in self.gaps if gap[1] - gap[0] >= nbytes]
        if not fitting:
            start = self.gaps.pop()[0] if self.gaps and self.gaps[-1][1] == self.size else self.size
            self.size = start + nbytes
            return start
        start, stop = gap = min(fitting, key=lambda gap: gap[1] - gap[0])
        at = self.gaps.index(gap)
        self.gaps[at : at + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        stop = start + nbytes
        at = bisect.bisect(self.gaps, (start, stop))
        if at < len(self.gaps) and self.gaps[at][0] == stop:
            stop = self.gaps.pop(at)[1]
        if at and self.gaps[at - 1][1] == start:
            at -= 1
            start = self.gaps.pop(at)[0]
        self.gaps.insert(at, (start, stop))
