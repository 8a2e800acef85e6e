"""Flattening loops and branches into plain instructions, which are all that a back end runs.

A scan's body is repeated for each step, with its cursors resolved, so a GPU replays the whole loop as one graph.
A `while` or a `switch` cuts the program into basic blocks, between which a graph's conditional nodes or the host
choose. So does a primitive that the host runs.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count

from mirrored.compiler import fused_kernels
from mirrored.compiler.program import SELECTOR, BasicBlock, Buffer, Instruction, Program, Slot


def linearize(program: Program, schedule: Callable[[Program], Program]) -> Program:
    """Unroll the scans, and cut the program into basic blocks. `schedule` adds the waits within each block."""
    if not any(i.primitive.is_control_flow or i.primitive.runs_on_host for i in program.instructions):
        return schedule(program)
    unroller = _Unroller(program)
    blocks = _Blocks(unroller.unrolled(program.instructions))
    program = replace(program, offsets=unroller.offsets)
    instructions, spans = list[Instruction](), []
    for own, successors in zip(blocks.contents, blocks.successors, strict=True):
        start = len(instructions)
        instructions += (i.shifted(start) for i in schedule(replace(program, instructions=own)).instructions)
        spans.append(BasicBlock(range(start, len(instructions)), tuple(successors)))
    return replace(program, instructions=instructions, basic_blocks=tuple(spans) if len(spans) > 1 else ())


class _Unroller:
    """Unrolls scans. Each step's temporaries get new slots at the old offsets, so no dead slot is used again."""

    def __init__(self, program: Program) -> None:
        self.offsets = dict(program.offsets)
        self.numbers = count(1 + max((slot.number for _, slot in self.offsets), default=0))

    def unrolled(self, instructions: Iterable[Instruction]) -> list[Instruction]:
        result: list[Instruction] = []
        for instruction in instructions:
            bodies = list(map(self.unrolled, instruction.bodies))
            if instruction.op == "scan":
                result += self._repeated(bodies[0], instruction)
            else:
                result.append(replace(instruction, attrs={"bodies": bodies}) if bodies else instruction)
        return result

    def _repeated(self, body: list[Instruction], scan: Instruction) -> Iterator[Instruction]:
        cursors, steps = scan.attrs["cursors"], scan.attrs["steps"]
        buffers = dict.fromkeys(_buffers(body))
        lasting = {buffer.slot for buffer in (*scan.inputs, *scan.outputs)}
        # Slots with negative numbers are shared by all of a program's collectives.
        own = {
            (b.replica, b.slot) for b in buffers if b.slot not in lasting and b.slot.number >= 0
        } & self.offsets.keys()
        for step in steps:
            renamed = self._new_slots(own)
            moved = {b: b._replace(slot=renamed[b.slot]) for b in buffers if b.slot in renamed}
            moved |= {b: _at_step(b, cursors[b.slot][b.replica], step) for b in buffers if b.slot in cursors}
            yield from (_with_buffers(instruction, moved) for instruction in body)

    def _new_slots(self, old: set[tuple[int, Slot]]) -> dict[Slot, Slot]:
        renamed = {slot: Slot(slot.kind, next(self.numbers)) for slot in sorted({slot for _, slot in old})}
        self.offsets.update({(replica, renamed[slot]): self.offsets[replica, slot] for replica, slot in old})
        return renamed


def _buffers(instructions: Iterable[Instruction]) -> Iterator[Buffer]:
    for instruction in instructions:
        yield from (*instruction.inputs, *instruction.outputs)
        for body in instruction.bodies:
            yield from _buffers(body)


def _at_step(buffer: Buffer, sequence: Buffer, step: int) -> Buffer:
    start = sequence.offset + step * (sequence.nbytes // sequence.shape[0])
    return buffer._replace(slot=sequence.slot, offset=start + buffer.offset)


def _with_buffers(instruction: Instruction, moved: dict[Buffer, Buffer]) -> Instruction:
    inputs, outputs = (tuple(moved.get(b, b) for b in group) for group in (instruction.inputs, instruction.outputs))
    bodies = [[_with_buffers(each, moved) for each in body] for body in instruction.bodies]
    attrs = {"bodies": bodies} if bodies else instruction.attrs
    work = instruction.op, instruction.stream, inputs, outputs, attrs
    return Instruction(*work, (), instruction.is_replicated, instruction.scope)


class _Blocks:
    """The instructions of each basic block, and the numbers of the blocks that can follow it."""

    def __init__(self, instructions: list[Instruction]) -> None:
        self.contents: list[list[Instruction]] = [[]]
        self.successors: list[list[int]] = [[]]
        self._add(instructions)

    def _add(self, instructions: list[Instruction]) -> None:
        for instruction in instructions:
            if instruction.op == "while":
                self._add_while(instruction)
            elif instruction.op == "switch":
                self._add_switch(instruction)
            elif instruction.primitive.runs_on_host:
                self._go_on_in_new_block()
                self.contents[-1].append(instruction)
                self._go_on_in_new_block()
            else:
                self.contents[-1].append(instruction)

    def _add_while(self, loop: Instruction) -> None:
        before, first = self._end_by_selecting(loop), self._new_block()
        self._add(loop.bodies[0])
        last, after = self._end_by_selecting(loop), self._new_block()
        self.successors[before] = self.successors[last] = [after, first]

    def _add_switch(self, switch: Instruction) -> None:
        before, ends = self._end_by_selecting(switch), []
        for body in switch.bodies:
            self.successors[before].append(self._new_block())
            self._add(body)
            ends.append(len(self.contents) - 1)
        after = self._new_block()
        for end in ends:
            self.successors[end] = [after]

    def _end_by_selecting(self, control: Instruction) -> int:
        """End the block by storing the first replica's condition or index in SELECTOR. Returns its number."""
        self.contents[-1].append(fused_kernels.assign(SELECTOR, control.inputs[0]))
        return len(self.contents) - 1

    def _go_on_in_new_block(self) -> None:
        self.successors[-1].append(len(self.contents))
        self._new_block()

    def _new_block(self) -> int:
        self.contents.append([])
        self.successors.append([])
        return len(self.contents) - 1
