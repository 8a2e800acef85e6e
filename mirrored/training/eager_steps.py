"""`run_eagerly=True`: a step's Python code runs for every batch, with values to look at."""

from collections.abc import Callable, Sequence
from typing import Any

from mirrored import tree
from mirrored.backends.base import Block
from mirrored.graph.operators import Operators
from mirrored.graph.tensor import Array, Tensor, as_tensor
from mirrored.runtime.eager import EagerTrace, running
from mirrored.runtime.function import Function
from mirrored.runtime.step import Step
from mirrored.runtime.storage import Storage


class EagerStep(Step):
    """Runs the step's Python in NumPy, on one CPU replica. It has the interface of a compiled step."""

    def __init__(self, function: Function, body: Callable[[Any], Any], specs: Any) -> None:
        self.backend, self._faults, self._body, self._specs = function.backend, function.faults, body, specs
        self._inputs = [self.backend.allocate(0, spec.nbytes) for spec in tree.flatten(specs)]
        self._assigned: set[Storage] = set()

    def input_block(self, replica: int, number: int) -> Block:
        return self._inputs[number]

    def write_inputs(self, arrays: Sequence[Array]) -> None:
        for block, array in zip(self._inputs, arrays, strict=True):
            self.backend.write(0, block, array)

    def run(self) -> None:
        pairs = zip(self._inputs, tree.flatten(self._specs), strict=True)
        inputs = [Tensor(x.shape, x.dtype, self.backend.read(0, block, x.shape, x.dtype)) for block, x in pairs]
        self._trace(inputs).store()

    def dry_run(self, batch: Any) -> None:
        """Build what a first step builds, and change no variable."""
        self._trace([Tensor(array.shape, array.dtype.name, array) for array in tree.flatten(batch)])

    def _trace(self, inputs: list[Tensor]) -> EagerTrace:
        with running(trace := EagerTrace()):
            returned = self._body(tree.pack_like(self._specs, inputs))
            self.returned = tree.map_structure(lambda x: as_tensor(x) if isinstance(x, Operators) else x, returned)
            self._faults.guard(trace)
        self.outputs = [leaf for leaf in tree.flatten(self.returned) if isinstance(leaf, Tensor)]
        self._assigned = set(trace.assigned())
        return trace

    def writes(self, storage: Storage) -> bool:
        return storage in self._assigned

    def download(self, outs: Sequence[Array]) -> None:
        for out, output in zip(outs, self.outputs, strict=True):
            out[...] = output.data
