"""One worker's instructions on the CPU, with MPI for its collectives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mirrored.backends.base import Blocks
from mirrored.cluster.transport import Transport
from mirrored.compiler.program import Buffer, Instruction, Program, StreamId
from mirrored.graph import dtypes

_Call = Callable[[], Any]


def worker_calls(
    program: Program, blocks: Blocks, transport: Transport, bind: Callable[[Instruction, Program, Blocks], _Call]
) -> list[_Call]:
    """A call for each instruction. A collective overlaps the calls after it, until one of them needs its result."""
    under_way: dict[StreamId, Callable[[], bool]] = {}

    def advance(needed: set[StreamId]) -> None:
        for stream_id, is_done in list(under_way.items()):
            if is_done() or stream_id in needed:  # MPI makes progress only while it is polled
                transport.wait(under_way.pop(stream_id), "in a step", in_step=True)

    def call_for(instruction: Instruction) -> _Call:
        needed = {instruction.stream, *(program.instructions[other].stream for other in instruction.waits)}
        is_collective, is_last = instruction.primitive.is_collective, instruction is program.instructions[-1]
        work = (
            _starter(instruction, program, blocks, transport) if is_collective else bind(instruction, program, blocks)
        )

        def call() -> None:
            advance(needed)
            started = work()
            if is_collective:
                under_way[instruction.stream] = started
            if is_last:
                advance(set(under_way))

        return call

    return list(map(call_for, program.instructions))


def _starter(instruction: Instruction, program: Program, blocks: Blocks, transport: Transport) -> _Call:
    def view(buffer: Buffer) -> Any:
        home, offset = program.locate(buffer)
        return np.ndarray(buffer.shape, dtypes.to_numpy(buffer.dtype), blocks[0, home], offset + buffer.offset)

    target = view(instruction.outputs[0])
    if instruction.op == "reduce_scatter":
        return partial(transport.start_scattered_sum, view(instruction.inputs[0]), target)
    return partial(transport.start_sum if instruction.op == "all_reduce" else transport.start_gather, target)
