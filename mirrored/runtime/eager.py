"""Running code at once, in NumPy, while recording it for gradients and for debugging."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mirrored.graph.primitive import Primitive
from mirrored.graph.tensor import Node, Tensor, unlink
from mirrored.graph.trace import Trace, tracing
from mirrored.runtime.storage import exclusive


@dataclass
class EagerTrace(Trace):
    """A trace that computes each node as it records it, so Python may read any value.

    Assignments take effect only at `store`, and checks are collected as in a compiled step.
    """

    is_eager = True

    def is_constant(self, tensor: Tensor) -> bool:
        return False  # whatever was folded would have no gradient

    def read(self, storage: Any) -> Tensor:
        if storage not in self.versions:
            self.versions[storage] = [Tensor(storage.shape, storage.dtype, storage.get())]
        return self.versions[storage][-1]

    def record(self, op: Primitive, inputs: Sequence[Tensor], **attrs: Any) -> Node:
        node = super().record(op, inputs, **attrs)
        values = op.run([x._known() for x in inputs], [y.dtype for y in node.outputs], attrs)
        for output, value in zip(node.outputs, values, strict=True):
            output.data = value
        return node

    def store(self) -> None:
        """Write the values that were assigned to their variables."""
        assigned = self.assigned()
        with exclusive(assigned):
            for storage, value in assigned.items():
                storage.set(value.data)


@dataclass
class TapeTrace(EagerTrace):
    """The trace of a `GradientTape` outside any step. Assignments and checks take effect at once."""

    is_immediate = True
    _up_to_date: set[Any] = field(default_factory=set)

    def resume(self) -> None:
        """Forget the variables' values, which may have changed while the trace was not active."""
        self._up_to_date.clear()

    def read(self, storage: Any) -> Tensor:
        if storage not in self._up_to_date:
            self._up_to_date.add(storage)
            self.versions.setdefault(storage, []).append(Tensor(storage.shape, storage.dtype, storage.get()))
        return self.versions[storage][-1]

    def write(self, storage: Any, value: Tensor, revocable: bool = True) -> None:
        super().write(storage, value, revocable)
        storage.set(value.data)


@contextmanager
def running(trace: EagerTrace) -> Iterator[None]:
    """Activate the trace. Afterwards its results drop their nodes, so that none keeps the whole graph alive."""
    try:
        with tracing(trace):
            yield
    finally:
        unlink(trace.nodes)


@contextmanager
def linked(nodes: Sequence[Node]) -> Iterator[None]:
    """Inside the block, these nodes' results point to their nodes again, as some gradient rules need."""
    loose = [node for node in nodes if node.output.node is None]
    for node in loose:
        for output in node.outputs:
            output.node = node
    try:
        yield
    finally:
        unlink(loose)
