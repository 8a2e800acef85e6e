"""Giving every temporary an offset in its replica's arena, reusing memory as soon as it is dead."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from mirrored.compiler.policy import FASTEST
from mirrored.compiler.program import MAIN_STREAM, SIDE_STREAM, Instruction, Program, Slot, aligned
from mirrored.graph.tensor import Array

_Key = tuple[int, Slot]
_SMALL_BYTES = 1 << 14


def plan_memory(program: Program) -> Program:
    """Give the program its `offsets` and `arena_bytes`."""
    instructions = list(_in_line(program.instructions))
    sizes, lives = _lives(instructions, len(program.shards), bool(program.sharded_state))
    offsets = (_in_order_of_birth if program.policy == FASTEST else _largest_first)(sizes, lives)
    ends = [(replica, offset + sizes[replica, slot]) for (replica, slot), offset in offsets.items()]
    arenas = [max((end for owner, end in ends if owner == r), default=0) for r in range(len(program.shards))]
    return replace(program, offsets=offsets, arena_bytes=arenas)


def _largest_first(sizes: dict[_Key, int], lives: dict[_Key, tuple[int, int]]) -> dict[_Key, int]:
    """Place the largest first, each as low as those live with it allow. That plans slower, but leaves fewer gaps."""
    offsets: dict[_Key, int] = {}
    for replica in sorted({key[0] for key in sizes}):
        keys = sorted((key for key in sizes if key[0] == replica), key=lambda key: -sizes[key])
        births, deaths, nbytes = np.array([(*lives[key], sizes[key]) for key in keys], np.int64).T
        starts = np.zeros(len(keys), np.int64)
        for n in range(len(keys)):
            beside = np.flatnonzero((births[:n] <= deaths[n]) & (deaths[:n] >= births[n]))
            starts[n] = _lowest_gap(starts[beside], nbytes[beside], nbytes[n])
        offsets.update(zip(keys, starts.tolist(), strict=True))
    return offsets


def _lowest_gap(starts: Array, sizes: Array, wanted: int) -> int:
    order = np.argsort(starts)
    free_from = np.maximum.accumulate(np.append(0, starts[order] + sizes[order]))
    return free_from[np.argmax(np.append(starts[order] - free_from[:-1] >= wanted, True))]


def _in_order_of_birth(sizes: dict[_Key, int], lives: dict[_Key, tuple[int, int]]) -> dict[_Key, int]:
    """Place temporaries in program order, with a best-fit allocator."""
    born: dict[int, list[_Key]] = defaultdict(list)
    dying: dict[int, list[_Key]] = defaultdict(list)
    for key, (birth, death) in lives.items():
        born[birth].append(key)
        dying[death].append(key)
    arenas: dict[int, _Arena] = defaultdict(_Arena)
    offsets = {}
    for position in sorted(born.keys() | dying.keys()):
        for key in born[position]:
            offsets[key] = arenas[key[0]].take(sizes[key])
        for key in dying[position]:
            arenas[key[0]].give_back(offsets[key], sizes[key])
    return offsets


def _in_line(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """Flatten the instructions. A loop or a branch is listed before and after its bodies, to keep its buffers live."""
    for instruction in instructions:
        yield instruction
        if instruction.bodies:
            yield from _in_line(each for body in instruction.bodies for each in body)
            yield instruction


def _lives(
    instructions: list[Instruction], replicas: int, saves_memory: bool
) -> tuple[dict[_Key, int], dict[_Key, tuple[int, int]]]:
    """Each temporary's size, and its live range: the first and last positions at which it needs its memory."""
    sizes: dict[_Key, int] = {}
    lives: dict[_Key, tuple[int, int]] = {}
    never = len(instructions)
    products = [[0] for _ in range(replicas)]
    for position, instruction in enumerate(instructions):
        if instruction.stream.role == MAIN_STREAM and instruction.primitive.is_library_call:
            products[instruction.stream.replica].append(position)
    ends = {instruction: position for position, instruction in enumerate(instructions) if instruction.bodies}
    loop = (0, 0)  # where the last outermost one starts and ends
    for position, instruction in enumerate(instructions):
        birth = death = position
        if instruction.bodies and position >= loop[1]:
            loop = position, ends[instruction]
        travels = instruction.stream.role not in (MAIN_STREAM, SIDE_STREAM)
        if instruction.stream.role == SIDE_STREAM and position < loop[1]:  # not ordered with the main stream
            birth, death = loop
        elif instruction.stream.role != MAIN_STREAM:
            # It may run at any time between the products around it. Sharing memory with them would prevent that.
            own = products[instruction.stream.replica]
            at = bisect.bisect(own, position)
            birth, death = own[at - 1], own[at] if at < len(own) else never
        for buffer in instruction.inputs + instruction.outputs:
            if buffer.slot.kind in ("temporary", "exchange") and 0 not in buffer.shape:
                key = buffer.replica, buffer.slot
                size = sizes[key] = max(sizes.get(key, 0), aligned(buffer.span()[1]))
                is_small = size <= _SMALL_BYTES
                is_shared = (travels or buffer.slot.kind == "exchange") and (is_small or not saves_memory)
                lingers = is_shared or (death > position and is_small)
                first, last = lives.get(key, (birth, death))
                lives[key] = first, never if lingers else max(last, death)
    return sizes, lives


@dataclass
class _Arena:
    """A best-fit allocator of offsets."""

    size: int = 0
    gaps: list[tuple[int, int]] = field(default_factory=list)  # (start, stop), in order

    def take(self, nbytes: int) -> int:
        """Allocate from the smallest gap that is large enough, or else grow the arena."""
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
