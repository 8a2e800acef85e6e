"""Projecting a step's time onto another machine: kernels are timed here, and transfers are simulated."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mirrored.backends import spans
from mirrored.compiler import fused_kernels
from mirrored.compiler.costs import instruction_seconds
from mirrored.compiler.program import HOST_CALL_SLOT, SELECTOR, Instruction, Program, Slot
from mirrored.compiler.schedule import add_waits
from mirrored.compiler.simulation import Network, simulate
from mirrored.devices.device import Device
from mirrored.devices.speeds import speeds_of
from mirrored.graph.tensor import Array
from mirrored.runtime.step import Step
from mirrored.speedup.dry_run import DryRun, seconds_a_step

_TIMED_RUNS = 3
_MOST_TIMING_SECONDS = 1e-5


class Timing(NamedTuple):
    step: float
    own_work: float  # what the step would take if transfers took no time


def project(dry_run: DryRun, program: Program, devices: Sequence[Device], network: Network) -> Timing:
    """Time the first replicas' kernels, one replica on each of `devices`, and simulate the program with those times."""
    devices = devices[: len(program.shards)]  # a worker's program has one
    program = without_choices(program)
    step = dry_run.load(own_work(program, len(devices)), devices)
    whole = seconds_a_step(step)
    known = _seconds_by_role(step, whole)
    processor = speeds_of(devices).processor

    def seconds_for(instruction: Instruction, role: Hashable) -> float:
        """Work that no timed replica does, as may happen in a tree, is estimated."""
        return known[role] if role in known else instruction_seconds(instruction, processor)

    return Timing(simulate(program, [seconds_for(*each) for each in _roles(program)], network), whole)


def without_choices(program: Program) -> Program:
    """Remove control flow and host calls: each branch and loop body runs once, so dummy values cannot hang it."""
    if not program.basic_blocks:
        return program
    hosts = (SELECTOR.slot.kind, HOST_CALL_SLOT)
    kept = [i for i in program.instructions if not any(b.slot.kind in hosts for b in (*i.inputs, *i.outputs))]
    return with_only(replace(program, basic_blocks=()), kept)


def own_work(program: Program, replicas: int) -> Program:
    """The first replicas' kernels, without the transfers. The results are meaningless, but the timing is right."""
    kept = [i for i in program.instructions if i.op not in ("copy", "all_reduce") and i.stream.replica < replicas]
    kept = [
        replace(fused_kernels.fill(i.outputs[0], 0), stream=i.stream) if i.primitive.is_collective else i for i in kept
    ]
    received = _receive_buffers(program, kept)
    smaller = replace(
        program,
        shards=program.shards[:replicas],
        constants=program.constants | received,
        bound={slot: buffers[:replicas] for slot, buffers in program.bound.items()},
        host_bytes=[0] * replicas,
        arena_bytes=program.arena_bytes[:replicas],
        offsets={key: offset for key, offset in program.offsets.items() if key[1] not in received},
    )
    return with_only(smaller, kept)


def with_only(program: Program, instructions: Iterable[Instruction]) -> Program:
    """Some of a program's instructions, with the waits that they still need."""
    return add_waits(replace(program, instructions=[replace(i, waits=()) for i in instructions]))


def _receive_buffers(program: Program, kept: Sequence[Instruction]) -> dict[Slot, Array]:
    """Zeros for the slots that only transfers fill. Garbage there could spread NaN, which changes the timing."""
    written = {buffer.slot for instruction in kept for buffer in instruction.outputs}
    sizes: Counter[Slot] = Counter()
    for buffer in (buffer for instruction in kept for buffer in instruction.inputs if buffer.size):
        if (buffer.replica, buffer.slot) in program.offsets and buffer.slot not in written:
            sizes[buffer.slot] = max(sizes[buffer.slot], buffer.span()[1])
    return {slot: np.zeros(size, np.uint8) for slot, size in sizes.items()}


def _launch_seconds(step: Step) -> tuple[Array, Array]:
    """For each instruction, the median time of its launch, and the number of instructions in that launch."""
    runs: list[spans.Run] = []
    with spans.recording(runs):
        for _ in range(_TIMED_RUNS):
            step.run()
    seconds, sharing = np.zeros((len(runs), len(step.program.instructions))), np.ones(len(step.program.instructions))
    for row, run in zip(seconds, runs, strict=True):
        for span in run.spans:
            row[list(span.positions)], sharing[list(span.positions)] = span.end - span.start, len(span.positions)
    return np.median(seconds, axis=0), sharing


def _seconds_by_role(step: Step, whole: float) -> dict[Hashable, float]:
    """The time of each role, scaled so that the simulated step takes the measured time, `whole`.

    Timing adds a fixed overhead to each launch, which is subtracted. Replicas that never wait for each other drift
    apart, which in a real step they would not, so their times are averaged.
    """
    launches, sharing = _launch_seconds(step)
    cost = min(np.quantile(launches, 0.1), _MOST_TIMING_SECONDS)
    roles, times = [role for _, role in _roles(step.program)], defaultdict(list)
    for role, seconds in zip(roles, np.maximum(launches - cost, launches / 4) / sharing, strict=True):
        times[role].append(seconds)
    means = {role: fmean(each) for role, each in times.items()}
    stretch = whole / simulate(step.program, [means[role] for role in roles])
    return {role: stretch * seconds for role, seconds in means.items()}


def _roles(program: Program) -> Iterator[tuple[Instruction, Hashable]]:
    """Pair each instruction with its role: a key that it shares with its counterparts on the other replicas."""
    seen: Counter[Hashable] = Counter()
    for instruction in program.instructions:
        slots = tuple(buffer.slot for buffer in instruction.outputs)
        kind = instruction.stream.role, instruction.op, instruction.attrs.get("kernel"), slots
        seen[instruction.stream.replica, kind] += 1
        yield instruction, (kind, seen[instruction.stream.replica, kind])
