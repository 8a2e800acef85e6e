"""Recording a step. With no active trace, primitives run at once, unless they are deferred for a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from mirrored.graph.primitive import PRIMITIVES, Primitive, Spec
from mirrored.graph.tensor import Node, Shape, Tensor


class VariableStorage(Protocol):
    """State that outlives a step: the storage of a variable."""

    shape: Shape
    dtype: str


class Cycle(NamedTuple):
    """A cycle of gradient accumulation.

    A step adds at most one to `counter`, and `due` holds only if that would make it a multiple of `steps`.
    """

    counter: VariableStorage
    steps: int
    due: Tensor


@dataclass
class Trace:
    """The nodes of a step in order, and what the step does to state."""

    nodes: list[Node] = field(default_factory=list)
    # Each variable's values in turn. The first is what it held before the step.
    versions: dict[VariableStorage, list[Tensor]] = field(default_factory=dict)
    # For each variable that a skipped update would put back, the value to put back.
    uncommitted: dict[VariableStorage, Tensor] = field(default_factory=dict)
    # From `require`: the worst offending value (-inf if there is none) and the message for it.
    checks: list[tuple[Tensor, str]] = field(default_factory=list)
    # The variables whose gradients have been taken.
    differentiated: set[VariableStorage] = field(default_factory=set)
    # The variables that sum gradients over several steps, and the counts that say when such a sum is used.
    accumulators: set[VariableStorage] = field(default_factory=set)
    cycles: list[Cycle] = field(default_factory=list)
    # Whether batch normalization uses each replica's own rows.
    keeps_apart: bool = False
    # Facts that higher layers remember for the length of one trace.
    notes: dict[Any, Any] = field(default_factory=dict)
    token: object = field(default_factory=object)
    # For the body of a loop or a branch: the trace that it is in.
    outer: "Trace | None" = None
    # For each constant whose gradient is wanted, a traced tensor that takes its place.
    watched: dict[Tensor, Tensor] = field(default_factory=dict)

    is_eager: ClassVar[bool] = False  # whether its tensors have values, so that loops and branches run in Python
    is_immediate: ClassVar[bool] = False  # whether assignments and checks take effect at once, as outside a step
    recognizes: ClassVar[bool] = False  # whether it rewrites patterns such as attention into fused primitives

    def nested(self) -> "Trace":
        """A trace for the body of a loop or a branch, which may use this trace's tensors."""
        inner = Trace(differentiated=self.differentiated, keeps_apart=self.keeps_apart, notes=self.notes, outer=self)
        inner.watched = dict(self.watched)
        return inner

    def to_differentiate(
        self, nodes: Sequence[Node], targets: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> Sequence[Node]:
        """These nodes, or others that give the targets the same gradients for the sources, at less cost."""
        return nodes

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether the tensor can take part in constant folding."""
        return tensor.data is not None and tensor not in self.watched

    def watch(self, tensor: Tensor) -> None:
        """Give a constant a traced stand-in, so that a gradient can be taken for it."""
        if self.is_constant(tensor):
            self.watched[tensor] = self.record(PRIMITIVES["stop_gradient"], [tensor]).output

    def can_use(self, tensor: Tensor) -> bool:
        is_own = tensor.data is not None or tensor.origin is self.token
        return is_own or (self.outer is not None and self.outer.can_use(tensor))

    def variable_values(self) -> set[Tensor]:
        """The tensors that stand for the values of variables."""
        own = {value for values in self.versions.values() for value in values}
        return own | self.outer.variable_values() if self.outer else own

    def assigned(self) -> dict[Any, Tensor]:
        """The last value of each variable that has been assigned, by its storage."""
        return {storage: values[-1] for storage, values in self.versions.items() if len(values) > 1}

    def placeholder(self, shape: Shape, dtype: str) -> Tensor:
        return Tensor(tuple(shape), dtype, None, self.token)

    def read(self, storage: VariableStorage) -> Tensor:
        """The variable's latest value in this trace."""
        if storage not in self.versions:
            self.versions[storage] = [self.placeholder(storage.shape, storage.dtype)]
        return self.versions[storage][-1]

    def write(self, storage: VariableStorage, value: Tensor, revocable: bool = True) -> None:
        """Assign to a variable. A `revocable` write is undone if the next `commit` skips the update."""
        old = self.read(storage)
        if revocable:
            self.uncommitted.setdefault(storage, old)
        self.versions[storage].append(self.record(PRIMITIVES["stop_gradient"], [value]).output)

    def commit(self, condition: Tensor | None = None) -> None:
        """End an update. Unless `condition` holds, undo the revocable writes since the last commit."""
        uncommitted, self.uncommitted = self.uncommitted, {}
        if condition is not None:
            for storage, old in uncommitted.items():
                self.undo_unless(condition, storage, old)

    def undo_unless(self, condition: Tensor, storage: VariableStorage, old: Tensor) -> None:
        chosen = self.record(PRIMITIVES["where"], [condition, self.read(storage), old])
        self.write(storage, chosen.output, revocable=False)

    def discard(self, error: Exception) -> None:
        """Raise the error or, if the step can be traced again, only mark this trace as discarded.

        Tracing then goes on to the end, since the user's Python may reset a counter or a cache there.
        """
        if IS_DISCARDED not in self.notes:
            raise error
        self.notes[IS_DISCARDED] = True

    def record(self, op: Primitive, inputs: Sequence[Tensor], **attrs: Any) -> Node:
        """Append a node, with new placeholders for its results."""
        inputs = [self.watched.get(x, x) for x in inputs] if self.watched else inputs
        for tensor in inputs:
            if tensor.origin is not self.token and not self.can_use(tensor):
                self.discard(_escaped(tensor))
        outputs = [Tensor(tuple(shape), dtype, None, self.token) for shape, dtype in op.result_specs(inputs, attrs)]
        node = Node(op, tuple(inputs), tuple(outputs), attrs)
        for output in outputs:
            output.node, output.scope = node, current_scope.get()
        self.nodes.append(node)
        return node


class ScratchTrace(Trace):
    """A trace that accepts the tensors of any other. The caller moves its nodes to where they belong."""

    def can_use(self, tensor: Tensor) -> bool:
        return True

    def read(self, storage: VariableStorage) -> Tensor:
        return self.outer.read(storage) if self.outer else super().read(storage)


GENERAL = "stands for other sizes too"  # a key of `Trace.notes`
IS_DISCARDED = "is discarded"  # a key that is present only if the step can be traced again

_current: ContextVar[Trace | None] = ContextVar("trace", default=None)
current_scope: ContextVar[str] = ContextVar("scope", default="")  # see `Tensor.scope`
_on_host: ContextVar[bool] = ContextVar("on_host", default=False)  # inside `tracing(None)`

# Given a primitive's operands, attributes and result, it may return a tensor that a GPU is to compute later.
_defer: Callable[[Primitive, Sequence[Tensor], dict[str, Any], Spec], Tensor | None] | None = None


def defer_with(defer: Callable[[Primitive, Sequence[Tensor], dict[str, Any], Spec], Tensor | None]) -> None:
    """Register the function that defers ops to a GPU. The runtime does this, as this package cannot import it."""
    global _defer
    _defer = defer


def is_unconfined() -> bool:
    """Whether no `tracing` block is open, so that work may go to whichever device suits it."""
    return _current.get() is None and not _on_host.get()


def current_trace() -> Trace | None:
    return _current.get()


def is_general() -> bool:
    """Whether the active trace stands for other sizes too, as when a model is exported.

    It then keeps the nodes that do nothing at its own sizes, and each folded constant knows the node that made it.
    """
    trace = _current.get()
    return trace is not None and GENERAL in trace.notes


def compiling() -> bool:
    """Whether a trace is active whose tensors have no values."""
    trace = _current.get()
    return trace is not None and not trace.is_eager


def active_trace() -> Trace:
    """The active trace, for code that only ever runs inside one."""
    trace = _current.get()
    assert trace is not None
    return trace


@contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    """Record into `trace`. With None, run at once and in NumPy even inside a trace, as initializers must."""
    previous, was_on_host = _current.set(trace), _on_host.set(trace is None)
    try:
        yield
    finally:
        _current.reset(previous)
        _on_host.reset(was_on_host)


@contextmanager
def scoped(name: str) -> Iterator[None]:
    """Label the tensors that are recorded in the block with a layer's name, for profiles."""
    previous = current_scope.set(name)
    try:
        yield
    finally:
        current_scope.reset(previous)


def emit_many(op: Primitive, inputs: Sequence[Tensor], **attrs: Any) -> tuple[Tensor, ...]:
    """Apply a primitive: record it in the active trace, or else compute it at once."""
    trace = _current.get()
    if trace is not None and not _worth_folding(trace, op, inputs, attrs):
        return trace.record(op, inputs, **attrs).outputs
    if op.evaluate is None and op.decomposition:
        return tuple(op.decomposition(*inputs, **attrs))
    arrays, results = [], op.result_specs(inputs, attrs)
    for tensor in inputs:
        if op.cost or type(tensor) is not Tensor:  # it is heavy, or an operand may be on a GPU already
            if _defer and len(results) == 1 and (pending := _defer(op, inputs, attrs, results[0])) is not None:
                return (pending,)
            break
    for tensor in inputs:
        if tensor.data is None:
            raise _escaped(tensor)
        arrays.append(tensor.data)
    values = op.run(arrays, [dtype for _, dtype in results], attrs)
    outputs = tuple(Tensor(*spec, value) for spec, value in zip(results, values, strict=True))
    if trace is not None and GENERAL in trace.notes:
        node = Node(op, tuple(inputs), outputs, attrs)
        for output in outputs:
            output.node = node
    return outputs


def emit(op: Primitive, inputs: Sequence[Tensor], **attrs: Any) -> Tensor:
    """As `emit_many`, for the first result alone."""
    return emit_many(op, inputs, **attrs)[0]


def _worth_folding(trace: Trace, op: Primitive, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> bool:
    """Constants are computed while tracing, unless that would make a larger one."""
    if op.evaluate is None:
        return trace.is_eager  # which records its decomposition
    for tensor in inputs:
        if not trace.is_constant(tensor):
            return False
    return Tensor(*op.result_specs(inputs, attrs)[0]).size <= sum(tensor.size for tensor in inputs)


def _escaped(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"{tensor!r} was kept from another traced call, or from the body of a loop, where alone it has a meaning. "
        "To carry a value from one step to the next, `assign` it to a weight. From a loop, return it."
    )
