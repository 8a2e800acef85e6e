"""What each launch reads, writes and computes, which the driver cannot tell from its arguments.

The kernels that only move bytes are decoded. For the others, this watches a program's calls being planned, and takes
the buffers of the instructions that each one carries out.
"""

import ctypes
import struct
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from mirrored.backends.cuda import handwritten
from mirrored.backends.cuda.launches import COUNTER_BYTES, KernelLaunch
from mirrored.backends.cuda.planning import Finished
from mirrored.backends.numpy.backend import bind
from mirrored.graph.tensor import constant
from mirrored.graph.trace import tracing


class Work(NamedTuple):
    """A kernel or a copy."""

    what: str
    spans: list[tuple[int, int, bool]]  # an address, a number of bytes, and whether they are written
    compute: Callable[[], object] | None = None


def spans_of(instruction, address):
    for buffer, writes in instruction.accesses():
        start, stop = buffer.span()
        yield address(buffer) + start - buffer.offset, stop - start, writes


def _words(pointer, count):
    return struct.unpack(f"<{count}q", ctypes.string_at(pointer, 8 * count))


class Kernels:
    def __init__(self, machine):
        self.machine = machine
        self.is_wrong = False  # of the library's kernel that ran last
        self._planned = {}  # by the address of a launch's arguments: the launch, which keeps them there, and its work

    def watching(self, plan_calls):
        def watched(program, address, *rest):
            calls, launches = list(plan_calls(program, address, *rest)), defaultdict(list)
            for stream, call in calls:
                if isinstance(call, KernelLaunch):
                    launches[stream].append(call)
                elif isinstance(call, Finished) and stream in launches:
                    self._note(launches.pop(stream), [program.instructions[n] for n in call.positions], address)
            return calls

        return watched

    def _note(self, launches, instructions, address):
        """A launch touches the buffers whose addresses it is given. The last one computes for them all."""
        addresses = {buffer: address(buffer) for each in instructions for buffer in (*each.inputs, *each.outputs)}
        touched = [
            (addresses[buffer], span)
            for each in instructions
            for (buffer, _), span in zip(each.accesses(), spans_of(each, addresses.get), strict=True)
        ]
        for launch in launches:
            given = set(struct.unpack(f"<{len(launch.args) // 8}q", launch.args))
            compute = self.computation(instructions, addresses) if launch is launches[-1] else None
            work = Work(launch.name, [span for at, span in touched if at in given], compute)
            self._planned[ctypes.cast(launch.args, ctypes.c_void_p).value] = launch, work

    def work(self, name, grid, args, scratch):
        """That of a launch, given the address of its arguments."""
        if args in self._planned:
            launch, work = self._planned[args]
            used = [(scratch, COUNTER_BYTES + launch.scratch_bytes, True)] if launch.scratch_bytes else []
            return work._replace(spans=work.spans + used)
        if name == "gather_batch":
            return self._gather(_words(args, 3 + 4 * grid[1]))
        if name == "fill_randomly":
            return self._fill(*_words(args, 3))
        if name in ("check_contraction", "check_attention", "check_attention_grad"):
            self.machine.bytes_at(*_words(args, 1))[0] |= self.is_wrong
            return Work(name, [])
        assert name == handwritten.pause(0).name, f"the fake driver does not know which bytes {name} touches"
        return Work(name, [])

    def _fill(self, address, kind, size):
        nbytes = size * (2, 2, 4, 8)[kind]
        return Work("fill_randomly", [(address, nbytes, True)], lambda: self.machine.bytes_at(address)[:nbytes].fill(1))

    def _gather(self, words):
        """With an index, any row of a source may be read."""
        (index, start, count), memory = words[:3], self.machine.bytes_at
        transfers = list(zip(words[3::4], words[4::4], words[5::4], strict=True))
        spans = [(index + 8 * start, 8 * count, False)] if index else []
        for source, target, width in transfers:
            read = (source, len(memory(source))) if index else (source + start * width, count * width)
            spans += [(*read, False), (target, count * width, True)]

        def compute():
            rows = memory(index)[8 * start : 8 * (start + count)].view(np.int64) if index else start + np.arange(count)
            for source, target, width in transfers:
                memory(target)[: count * width] = memory(source)[rows[:, None] * width + np.arange(width)].ravel()

        return Work("gather_batch", spans, compute)

    def computation(self, instructions, addresses):
        """A function that does what the NumPy back end would, on the fake cards' memory."""

        @cache
        def bound():
            homes = {buffer: self.machine.allocation(at) for buffer, at in addresses.items() if buffer.size}
            blocks = {(buffer.replica, buffer): home.data for buffer, home in homes.items()}
            layout = SimpleNamespace(locate=lambda b: (b, addresses[b] - homes[b].address - b.offset))
            return [bind(with_numpy_rule(instruction), layout, blocks) for instruction in instructions]

        return lambda: [call() for call in bound()]


def with_numpy_rule(instruction):
    """A fused primitive may have only its decomposition, which runs in NumPy when nothing is being traced."""
    if instruction.op in ("fused", "copy") or instruction.primitive.evaluate or not instruction.primitive.decomposition:
        return instruction

    def run(arrays, dtypes, attrs):
        tensors = [constant(array, array.dtype.name) for array in arrays]
        with tracing(None):
            return [np.asarray(y) for y in instruction.primitive.decomposition(*tensors, **attrs)]

    return SimpleNamespace(**vars(instruction), primitive=SimpleNamespace(run=run))
