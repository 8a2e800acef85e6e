"""A function's compiled steps, one for each shape of its data."""

import warnings
from collections import OrderedDict
from collections.abc import Hashable, Iterable

from mirrored.backends.base import Workspace
from mirrored.compiler.program import ARENA
from mirrored.runtime.step import Step

_MOST_BYTES = 1 << 30
_LEAST_STEPS = 32  # this many are kept, whatever memory they take
_BYTES_AN_INSTRUCTION = 2048  # roughly, on the host and in a captured graph


class StepCache:
    """An LRU cache of steps, bounded by the memory that they take besides their shared arena."""

    def __init__(self) -> None:
        self._steps: OrderedDict[Hashable, Step] = OrderedDict()
        self._bytes: dict[Hashable, int] = {}
        self._dropped: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self._steps)

    def values(self) -> Iterable[Step]:
        return self._steps.values()

    def get(self, key: Hashable, workspace: Workspace) -> Step | None:
        if (step := self._steps.get(key)) is not None:
            self._steps.move_to_end(key)
            if not step.is_loaded:
                step.load(workspace)
        return step

    def add(self, key: Hashable, step: Step) -> Step:
        if key in self._dropped:
            warnings.warn(
                f"The batches have more shapes than the {len(self)} whose compiled steps can be kept, so steps are "
                "compiled again and again. Pad the batches to fewer lengths.",
                stacklevel=2,
            )
        self._steps[key] = step
        self._bytes[key] = step.own_bytes + _BYTES_AN_INSTRUCTION * len(step.program.instructions)
        while len(self) > _LEAST_STEPS and sum(self._bytes.values()) > _MOST_BYTES:
            oldest = self._steps.popitem(last=False)[0]
            self._dropped.add(oldest)
            del self._bytes[oldest]
        self._unload_outgrown(step)
        return step

    def clear(self) -> None:
        for step in self.values():
            step.unload()
        self._steps.clear()
        self._bytes.clear()

    def _unload_outgrown(self, newest: Step) -> None:
        """Unload the steps that hold older, smaller arenas, once those add up to more than the present one."""
        arena, loaded = newest.blocks[0, ARENA], (step for step in self.values() if step.is_loaded)
        outgrown = {step: block for step in loaded if (block := step.blocks[0, ARENA]) is not arena}
        if sum({id(block): block.nbytes for block in outgrown.values()}.values()) > arena.nbytes:
            newest.backend.synchronize()
            for step in outgrown:
                step.unload()
