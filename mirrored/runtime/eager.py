"""Running code at once, in NumPy, while recording it for gradients and for debugging."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mirrored.graph.primitive import Primitive
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import Trace, tracing
from mirrored.runtime.storage import exclusive


@dataclass
class EagerTrace(Trace):
    """Every tensor has its value, so Python may look at it. Assignments and checks wait for `store` and a guard."""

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
        assigned = self.assigned()
        with exclusive(assigned):
            for storage, value in assigned.items():
                storage.set(value.data)


@dataclass
class TapeTrace(EagerTrace):
    """That of a `GradientTape` outside any step. As there, assignments and checks take effect at once."""

    is_immediate = True
    _up_to_date: set[Any] = field(default_factory=set)

    def resume(self) -> None:
        """The variables may have changed since it was last in force."""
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
    """Afterwards its results are plain tensors, so that keeping one does not keep all that led to it."""
    try:
        with tracing(trace):
            yield
    finally:
        _unlink(trace.nodes)


@contextmanager
def linked(nodes: Sequence[Node]) -> Iterator[None]:
    """Inside, the results of these nodes know again what computed them, as some gradients need."""
    loose = [node for node in nodes if node.output.node is None]
    for node in loose:
        for output in node.outputs:
            output.node = node
    try:
        yield
    finally:
        _unlink(loose)


def _unlink(nodes: Sequence[Node]) -> None:
    for node in nodes:
        for output in node.outputs:
            output.node = None
