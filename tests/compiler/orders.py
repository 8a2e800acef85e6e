import random

import numpy as np

from mirrored.backends.numpy.backend import bind


def run_in_random_order(step, seed):
    """Any order that the lanes and the waits allow."""
    program, choose = step.program, random.Random(seed).choice
    lanes, done = {}, set()
    for position, instruction in enumerate(program.instructions):
        lanes.setdefault(instruction.lane, []).append(position)
    while len(done) < len(program.instructions):
        ready = [lane for lane in lanes.values() if lane and done.issuperset(program.instructions[lane[0]].waits)]
        lane = choose(ready)
        while lane and done.issuperset(program.instructions[lane[0]].waits):  # as far ahead as it can get
            with np.errstate(all="ignore"):
                bind(program.instructions[lane[0]], program, step.blocks)()
            done.add(lane.pop(0))
