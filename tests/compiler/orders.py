import random

import numpy as np

from mirrored.backends.numpy.backend import bind
from mirrored.compiler.program import SELECTOR


def run_in_random_order(step, seed):
    """Any order that the basic blocks, the streams and the waits allow."""
    program, choose, selector = step.program, random.Random(seed).choice, np.zeros(1, "int32")
    blocks = step.blocks | {(0, SELECTOR.slot): selector}
    if not program.basic_blocks:
        run_straight(program, blocks, choose)
    successors = [0] if program.basic_blocks else []
    while successors:
        block = program.basic_blocks[successors[selector[0] if len(successors) > 1 else 0]]
        run_straight(program.part(block), blocks, choose)
        successors = block.successors


def run_straight(program, blocks, choose, bind=bind):
    streams, done = {}, set()
    for position, instruction in enumerate(program.instructions):
        streams.setdefault(instruction.stream, []).append(position)
    while len(done) < len(program.instructions):
        ready = [
            stream_id
            for stream_id in streams.values()
            if stream_id and done.issuperset(program.instructions[stream_id[0]].waits)
        ]
        stream_id = choose(ready)
        while stream_id and done.issuperset(program.instructions[stream_id[0]].waits):  # as far ahead as it can get
            with np.errstate(all="ignore"):
                bind(program.instructions[stream_id[0]], program, blocks)()
            done.add(stream_id.pop(0))
