"""Timing a model's training step on copies of its variables, so that the model itself never changes."""

import copy
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mirrored import config, seeds, tree
from mirrored.backends import backend_for
from mirrored.backends.base import Workspace
from mirrored.compiler.program import Program
from mirrored.devices.device import Device, Placement
from mirrored.devices.interconnect import Topology
from mirrored.graph.tensor import Array
from mirrored.layers.strings import STRING
from mirrored.optimizers.optimizer import Optimizer
from mirrored.optimizers.slots import Slots
from mirrored.runtime.step import Step
from mirrored.runtime.storage import Storage
from mirrored.training.compiled import ModelPrograms
from mirrored.training.data.arrays import Data, Field

_ROUNDS, _ROUND_SECONDS = 3, 0.05


class DryRun:
    """The training step on one `batch`, a nest of arrays, compiled for `topology` with the options of `placement`."""

    def __init__(self, model: Any, batch: Any, placement: Placement, topology: Topology) -> None:
        parts = batch if isinstance(batch, tuple) else (batch,)
        data = Data(tree.map_structure(lambda x: Field("x", x, STRING if x.dtype == object else x.dtype.name), parts))
        with _left_unchanged(model) as traced:
            programs = ModelPrograms(traced, placement)
            data = programs.preparer("train")(data)
            self._plan = programs.function("train").loadable_for(data.specs(len(data)), topology)
        self._arrays: list[Array] = tree.flatten(data.take(range(len(data))))
        self.program = self._plan.program

    @property
    def mix(self) -> list[tuple[Program, float]]:
        """Each program that training runs, with its fraction of the steps. Accumulate-only steps have their own."""
        if not (accumulate_only := self._plan.accumulate_only):
            return [(self.program, 1.0)]
        light = math.prod(1 - 1 / steps for _, steps in accumulate_only.cycles)
        return [(self.program, 1 - light), (accumulate_only.program, light)]

    def load(self, program: Program, devices: Sequence[Device]) -> Step:
        """The whole program or a part of it, ready to run on a device for each of its replicas."""
        state = [Storage(storage.get()) for storage in self._plan.state]
        step = Step(program, state, self._plan.returned, Workspace(backend_for(tuple(devices))), config.current())
        step.write_inputs([array[: program.shards[-1].stop] for array in self._arrays])
        return step


@contextmanager
def _left_unchanged(model: Any) -> Iterator[Any]:
    """Yield a model to trace, and undo the side effects of tracing: drawing seeds and building optimizers."""
    with model._lock.held("scaling"):
        drawn = seeds.get_state()
        unbuilt = {optimizer: vars(optimizer) for optimizer in model._attributes(Optimizer) if not optimizer.built}
        try:
            for optimizer, attributes in unbuilt.items():
                optimizer.__dict__ = {name: _own_copy(value) for name, value in attributes.items()}
            yield model if model.built else copy.deepcopy(model)
        finally:
            seeds.set_state(drawn)
            for optimizer, attributes in unbuilt.items():
                optimizer.__dict__ = attributes


def _own_copy(value: Any) -> Any:
    """Copy an optimizer's attribute if `build` might add to it."""
    if isinstance(value, Slots):
        return copy.deepcopy(value)
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def seconds_a_step(*steps: Step) -> float:
    """Time steps that are replayed back to back, as in a fit. Steps on different devices run concurrently."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            for step in steps:
                step.run()
        for step in steps:
            step.backend.synchronize()
        return (time.perf_counter() - start) / count

    timed(1)  # which uploads the variables
    count = max(2, int(_ROUND_SECONDS / timed(2)))
    return statistics.median(timed(count) for _ in range(_ROUNDS))
