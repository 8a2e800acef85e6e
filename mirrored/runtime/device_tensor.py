"""Tensors that live on the devices: a step's results, kept there until someone asks for their values."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import finalize, ref

import numpy as np

from mirrored.backends.base import Backend, Block, Transfer
from mirrored.compiler.program import Slot
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Tensor
from mirrored.runtime.step import Step

_MOST_SPARE = 2  # sets of blocks that are kept for each output


class _Memory(NamedTuple):
    backend: Backend
    blocks: list[Block]  # one for each replica
    shards: tuple[range, ...] | None  # each replica's rows, unless all have the whole tensor


class DeviceTensor(Tensor):
    """A known tensor whose values are on the replicas. Reading `data` waits for them, and copies them to the host.

    `check()` raises if the step that made it has failed.
    """

    def __init__(self, spec: Tensor, memory: _Memory, check: Callable[[], None]) -> None:
        super().__init__(spec.shape, spec.dtype)
        del self.data
        self._memory, self._check = memory, check

    @cached_property
    def data(self) -> Array:  # type: ignore[override]
        self._check()
        backend, blocks, shards = self._memory
        out = np.empty(self.shape, dtypes.to_numpy(self.dtype))
        for replica, part in enumerate([out[rows.start : rows.stop] for rows in shards] if shards else [out]):
            backend.download(replica, blocks[replica], part)
        backend.synchronize()
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.shape, self.dtype, self.data), {"mask": self.mask}


def write_input(step: Step, number: int, value: Tensor, is_whole: bool) -> None:
    """Give each replica its rows of a known tensor, or all of it. What is on the replicas already stays there."""
    shards = None if is_whole else step.program.shards
    if isinstance(value, DeviceTensor) and is_resident(value, step.backend) and value._memory.shards in (None, shards):
        value._check()
        _copy_input(step, number, value, shards)
        return
    assert value.data is not None
    for replica in range(len(step.backend.devices)):
        own = value.data[shards[replica].start : shards[replica].stop] if shards else value.data
        step.backend.write(replica, step.input_block(replica, number), own)


def is_resident(value: Tensor, backend: Backend) -> bool:
    return isinstance(value, DeviceTensor) and value._memory.backend is backend


def _copy_input(step: Step, number: int, value: DeviceTensor, shards: tuple[range, ...] | None) -> None:
    backend, blocks, own_shards = value._memory
    for replica, block in enumerate(blocks):
        target = step.input_block(replica, number)
        if shards == own_shards:
            backend.copy(replica, [(block, target)])
        elif shards and shards[replica]:
            backend.gather(replica, [Transfer(block, target, value.nbytes // len(value))], shards[replica], None)


class ResultPool:
    """Memory for the results of one step. It is reused, since allocating and freeing stop a GPU."""

    def __init__(self) -> None:
        self._spare: dict[int, deque[list[Block]]] = defaultdict(partial(deque, maxlen=_MOST_SPARE))

    def reserve(self, step: Step) -> list[list[Block]]:
        """Blocks for each output. Call this before the step runs, so that a lack of memory changes nothing."""
        return [self._take(step, number) for number in range(len(step.outputs))]

    def _take(self, step: Step, number: int) -> list[Block]:
        if spare := self._spare[number]:
            return spare.pop()
        sizes = (buffer.nbytes for buffer in step.program.bound[Slot("output", number)])
        return [step.backend.allocate_for_program(replica, nbytes) for replica, nbytes in enumerate(sizes)]

    def keep(self, step: Step, reserved: list[list[Block]], check: Callable[[], None]) -> list[DeviceTensor]:
        """Copy the results of the step's latest run out of the way of the next."""
        slots = [Slot("output", number) for number in range(len(reserved))]
        for replica in range(len(step.backend.devices)):
            pairs = [(step.blocks[replica, slot], own[replica]) for slot, own in zip(slots, reserved, strict=True)]
            step.backend.copy(replica, pairs)
        tensors = []
        for slot, spec, blocks in zip(slots, step.outputs, reserved, strict=True):
            shards = step.program.shards if slot in step.program.split_outputs else None
            tensors.append(DeviceTensor(spec, _Memory(step.backend, blocks, shards), check))
            finalize(tensors[-1], _give_back, ref(self._spare[slot.number]), blocks).atexit = False
        return tensors


def _give_back(spare: "ref[deque[list[Block]]]", blocks: list[Block]) -> None:
    if (pool := spare()) is not None:
        pool.append(blocks)
