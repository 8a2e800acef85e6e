"""Tracing the end of a training step once for all the shapes of its data.

Most of a step's nodes are the optimizer's update and the checks after it, and none of those depends on the size of the
batch. They are the step's *tail*. The rest, its *head*, changes no variable. It hands over to the tail its gradients,
the values that it would assign and the results of its checks.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from mirrored.graph.custom import STOP_GRADIENT
from mirrored.graph.elementwise import CAST
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import Trace, VariableStorage, current_trace, tracing

Action = Callable[..., None]


def start_tail(key: Hashable, operands: Sequence[Tensor], action: Action) -> None:
    """Trace `action(*operands)` as part of the tail. With an equal `key` and like operands, it must trace the same."""
    if isinstance(trace := current_trace(), HeadTrace):
        trace.hand_over(key, operands, action)
    else:
        action(*operands)


def in_tail(key: Hashable, operands: Sequence[Tensor], action: Action) -> None:
    """As `start_tail`, for an action that belongs in the tail only if there is one already."""
    if isinstance(trace := current_trace(), HeadTrace) and trace.tail:
        trace.hand_over(key, operands, action)
    else:
        action(*operands)


@contextmanager
def revising_effects() -> Iterator[None]:
    """A block whose assignments and checks the caller will change. If any are in a tail, the step is not split."""
    trace = current_trace()
    stages = trace._stages if isinstance(trace, HeadTrace) else 0
    yield
    if isinstance(trace, HeadTrace) and trace._stages > stages:
        trace._is_separable = False


class Stage(NamedTuple):
    """One action of a tail."""

    signature: Hashable  # of all that it is handed
    written: frozenset[VariableStorage]  # by the action itself


@dataclass(eq=False)
class Tail:
    """The traced end of a step, which heads for several shapes can share."""

    trace: Trace = field(default_factory=Trace)
    inputs: list[Tensor] = field(default_factory=list)  # placeholders for what the head passes, in order
    stages: list[Stage] = field(default_factory=list)
    is_complete: bool = False


@dataclass
class HeadTrace(Trace):
    """The trace of a step's head. If its tail is among the `known` ones, the tail's actions are not traced again."""

    known: dict[Hashable, Tail] = field(default_factory=dict)
    tail: Tail | None = None
    handed: dict[Tensor, int] = field(default_factory=dict)  # each with the number of the tail's input
    origins: list[Tensor] = field(default_factory=list)  # the passed tensors behind the actions' operands
    _stages: int = 0
    _is_separable: bool = True
    _off_limits: set[VariableStorage] = field(default_factory=set)  # assigned in the tail, so stale in the head
    _writes: dict[VariableStorage, tuple[Tensor, bool]] = field(default_factory=dict)  # since the last stage

    @property
    def fits_tail(self) -> bool:
        """Whether the finished head matches its tail. If not, the step must be traced again, in one piece."""
        return self._is_separable and self.tail is not None and self._stages == len(self.tail.stages)

    def read(self, storage: VariableStorage) -> Tensor:
        self._is_separable &= storage not in self._off_limits
        return super().read(storage)

    def write(self, storage: VariableStorage, value: Tensor, revocable: bool = True) -> None:
        super().write(storage, value, revocable)
        self._writes[storage] = value, revocable

    def commit(self, condition: Tensor | None = None) -> None:
        self._is_separable = False
        super().commit(condition)

    def hand_over(self, key: Hashable, operands: Sequence[Tensor], action: Action) -> None:
        """Pass the operands, assignments and checks so far to the next stage of the tail, tracing that if it is new."""
        signature = self._signature(key, operands)
        self.tail = tail = self.tail or self.known.get(signature) or Tail()
        if not tail.is_complete:
            tail.stages.append(Stage(signature, self._trace_stage(tail, operands, action)))
        if self._stages < len(tail.stages) and tail.stages[self._stages].signature == signature:
            self._off_limits |= tail.stages[self._stages].written
        else:
            self._is_separable = False
        self._stages, self._writes, self.checks = self._stages + 1, {}, []

    def _signature(self, key: Hashable, operands: Sequence[Tensor]) -> tuple[object, ...]:
        writes = tuple((storage, self._input(x), revocable) for storage, (x, revocable) in self._writes.items())
        checks = tuple((self._input(x), message) for x, message in self.checks)
        return key, tuple(map(self._form, operands)), writes, checks, frozenset(self.differentiated)

    def _input(self, x: Tensor) -> Hashable:
        return self.handed.setdefault(x, len(self.handed)), x.shape, x.dtype

    def _form(self, x: Tensor) -> Hashable:
        if x.node is None or not _is_free(x):
            self.origins.append(x)
            return self._input(x)
        return x.node.op, tuple(x.node.attrs.items()), self._form(x.node.inputs[0])

    def _trace_stage(self, tail: Tail, operands: Sequence[Tensor], action: Action) -> frozenset[VariableStorage]:
        """Trace the action into the tail, and return the variables that it assigns."""
        trace = tail.trace
        tail.inputs += [trace.placeholder(x.shape, x.dtype) for x in list(self.handed)[len(tail.inputs) :]]
        for storage, (x, revocable) in self._writes.items():
            trace.write(storage, tail.inputs[self.handed[x]], revocable)
        trace.checks += [(tail.inputs[self.handed[x]], message) for x, message in self.checks]
        trace.differentiated |= self.differentiated
        before = {storage: len(values) for storage, values in trace.versions.items()}
        try:
            with tracing(trace):
                action(*(self._in_tail(tail, x) for x in operands))
        except Exception:  # perhaps it uses other tensors of the head. If not, tracing in one piece raises it again.
            self._is_separable = False
        return frozenset(storage for storage, values in trace.versions.items() if len(values) > before.get(storage, 1))

    def _in_tail(self, tail: Tail, x: Tensor) -> Tensor:
        if x.node is None or not _is_free(x):
            return tail.inputs[self.handed[x]]
        return tail.trace.record(x.node.op, [self._in_tail(tail, x.node.inputs[0])], **x.node.attrs).output


def _is_free(x: Tensor) -> bool:
    """Whether `x` is a view or a cast, which the tail redoes so that its kernels read as in a step of one piece."""
    return x.node is not None and x.data is None and (x.node.op.is_view or x.node.op in (CAST, STOP_GRADIENT))
