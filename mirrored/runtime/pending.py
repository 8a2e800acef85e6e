"""Lazy evaluation of ops outside a step: they are recorded, and compiled for a GPU when a value is read.

A pending graph holds only values, never variables, so it gives the same result whenever it runs.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

from mirrored import config
from mirrored.backends.base import Workspace
from mirrored.devices.device import Device, Placement
from mirrored.devices.memory import caches
from mirrored.graph.primitive import Primitive, Spec
from mirrored.graph.tensor import Array, Tensor
from mirrored.graph.trace import Trace, active_trace, emit, is_unconfined, tracing
from mirrored.runtime import offloading
from mirrored.runtime.device_tensor import OffHostTensor, ResultPool, gpus_of, write_input
from mirrored.runtime.function import Function

_LARGE = 1 << 16  # elements: a smaller tensor is quicker to download than to start a program for
_MOST_ELEMENTS = 1 << 31  # that every kernel takes
_MOST_GRAPHS = 128
# A graph that exceeds these is computed at once, so that a running total does not keep all its terms.
_MOST_DEPTH, _MOST_HELD, _MOST_HELD_BYTES = 512, 1024, 1 << 30

_lock = threading.RLock()


@dataclass(eq=False)
class _LazyNode:
    """A node of a pending graph. Later nodes refer to it, so its tensor lives only while the user keeps it."""

    op: Primitive
    operands: Sequence[_LazyNode | Tensor]
    attrs: dict[str, Any]
    tensor: ref[PendingTensor]
    value: Tensor | None = None
    depth: int = 0
    held: dict[int, int] = field(default_factory=dict)  # the bytes of each value that it depends on, by its id


class _Application(NamedTuple):
    """A node of a `_Structure`, in a form that can be hashed."""

    op: Primitive
    operands: tuple[int, ...]  # numbers among the graph's inputs, followed by its applications
    attrs: tuple[tuple[str, Any], ...]
    spelling: str  # of the attributes, which tells 0.0 from -0.0 and 1 from True


class _Structure(NamedTuple):
    """A pending graph without its values: the key under which its program is cached."""

    inputs: tuple[tuple[tuple[int, ...], str], ...]
    applications: tuple[_Application, ...]
    outputs: tuple[int, ...]


class PendingTensor(OffHostTensor):
    """The result of an op that has yet to run."""

    _term: _LazyNode

    def __init__(
        self, spec: Tensor, placement: Placement, op: Primitive, inputs: Sequence[Tensor], attrs: dict[str, Any]
    ) -> None:
        super().__init__(spec)
        self._placement = placement
        operands = [x._term if isinstance(x, PendingTensor) else x for x in inputs]
        term = self._term = _LazyNode(op, operands, attrs, ref(self))
        for given, operand in zip(inputs, operands, strict=True):
            if isinstance(operand, _LazyNode) and operand.value is None:
                term.depth = max(term.depth, operand.depth + 1)
                term.held |= operand.held
            else:
                term.held[id(operand)] = given.nbytes
        offloading.return_before_fork([self])
        if term.depth >= _MOST_DEPTH or len(term.held) > _MOST_HELD or sum(term.held.values()) > _MOST_HELD_BYTES:
            self._computed()

    def _fetch(self) -> Array:
        return self._computed()._known()

    def _computed(self, on_gpu: bool = False) -> Tensor:
        if self._term.value is None:
            with _lock, tracing(None):
                _compute(self._term, self._placement, on_gpu)
        assert self._term.value is not None
        return self._term.value

    @property
    def _gpus(self) -> tuple[Device, ...] | None:
        return self._placement.devices if self._term.value is None else gpus_of(self._term.value)

    @property
    def _is_fetched(self) -> bool:
        value = self._term.value
        return value is not None and (not isinstance(value, OffHostTensor) or value._is_fetched)


def defer(op: Primitive, inputs: Sequence[Tensor], attrs: dict[str, Any], result: Spec) -> Tensor | None:
    """A pending result, or None if NumPy is to compute it now."""
    if not offloading.may_offload() or not is_unconfined():
        return None
    spec = Tensor(*result)
    is_heavy = offloading.multiply_adds(op, (*inputs, spec)) >= offloading.HEAVY
    if not (is_heavy or any(map(_stays_on_gpu, inputs))) or not _can_wait(op, (*inputs, spec), attrs):
        return None
    placement = offloading.chosen_placement(map(gpus_of, inputs)) or offloading.default_placement()
    return PendingTensor(spec, placement, op, inputs, attrs) if offloading.is_gpu(placement) else None


def _stays_on_gpu(x: Tensor) -> bool:
    if not isinstance(x, OffHostTensor) or x._is_fetched or not x._gpus:
        return False
    return x.size >= _LARGE or (isinstance(x, PendingTensor) and x._term.value is None)


def _can_wait(op: Primitive, tensors: Sequence[Tensor], attrs: dict[str, Any]) -> bool:
    """Whether the op can be part of a pending graph."""
    if op.runs_on_host or op.has_effects or op.is_control_flow:
        return False
    try:
        hash(tuple(attrs.values()))
    except TypeError:
        return False
    is_known = all(isinstance(x, OffHostTensor) or x.data is not None for x in tensors[:-1])
    return is_known and all(0 < x.size < _MOST_ELEMENTS for x in tensors)


def _compute(target: _LazyNode, placement: Placement, on_gpu: bool) -> None:
    """Compute `target`, and those nodes before it whose tensors the user could still read."""
    if target.value is not None:  # another thread was first
        return
    terms, inputs = _in_order(target)
    numbers: dict[object, int] = {each: number for number, each in enumerate([*inputs, *terms])}
    kept = [term for term in terms if term.tensor() is not None]
    structure = _Structure(
        tuple((x.shape, x.dtype) for x in inputs),
        tuple(
            _Application(t.op, tuple(numbers[_settled(x)] for x in t.operands), tuple(t.attrs.items()), repr(t.attrs))
            for t in terms
        ),
        tuple(numbers[term] for term in kept),
    )
    programs = caches().get(_Programs) or _Programs()
    values = programs.run(structure, inputs, placement, on_gpu) or _in_numpy(structure, inputs)
    caches()[_Programs] = programs  # last, since making room for it empties the caches
    for term, value in zip(kept, values, strict=True):
        term.value, term.operands, term.held = value, (), {}


def _settled(operand: _LazyNode | Tensor) -> _LazyNode | Tensor:
    return operand.value if isinstance(operand, _LazyNode) and operand.value is not None else operand


def _in_order(target: _LazyNode) -> tuple[list[_LazyNode], list[Tensor]]:
    """The nodes that have yet to run, in topological order, and the values that they start from."""
    terms: dict[_LazyNode, None] = {}
    inputs: dict[Tensor, None] = {}
    stack = [target]
    while stack:
        operands = list(map(_settled, stack[-1].operands))
        if waiting := [x for x in operands if isinstance(x, _LazyNode) and x not in terms]:
            stack += waiting
        else:
            terms[stack.pop()] = None
            inputs.update((x, None) for x in operands if isinstance(x, Tensor))
    return list(terms), list(inputs)


def _record(structure: _Structure, inputs: list[Tensor]) -> list[Tensor]:
    values = list(inputs)
    for op, operands, attrs, _ in structure.applications:
        values.append(active_trace().record(op, [values[number] for number in operands], **dict(attrs)).output)
    return [values[number] for number in structure.outputs]


def _in_numpy(structure: _Structure, inputs: list[Tensor]) -> list[Tensor]:
    values = dict(enumerate(inputs))
    last_uses = {number: at for at, each in enumerate(structure.applications) for number in each.operands}
    for at, (op, operands, attrs, _) in enumerate(structure.applications):
        values[len(inputs) + at] = emit(op, [values[number] for number in operands], **dict(attrs))
        for number in set(operands).difference(structure.outputs):
            if last_uses[number] == at:
                del values[number]
    return [values[number] for number in structure.outputs]


def _is_heavy(structure: _Structure) -> bool:
    with tracing(trace := Trace()):
        _record(structure, [trace.placeholder(*spec) for spec in structure.inputs])
    return offloading.total_multiply_adds(trace.nodes) >= offloading.HEAVY


class _Programs:
    """An LRU cache of pending graphs' programs. They run one at a time, so a placement needs one workspace."""

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, tuple[Function, ResultPool] | None] = OrderedDict()
        self._workspaces: WeakValueDictionary[Placement, Workspace] = WeakValueDictionary()

    def run(
        self, structure: _Structure, inputs: list[Tensor], placement: Placement, on_gpu: bool
    ) -> Sequence[Tensor] | None:
        """Run the graph, or return None to leave it to NumPy.

        A light graph is compiled only the second time that it is seen, since many never recur, such as `y[i]`.
        """
        key = structure, placement, config.current()
        is_new, program = key not in self._known, self._known.pop(key, None)
        self._known[key] = program
        if len(self._known) > _MOST_GRAPHS:
            self._known.popitem(last=False)
        if is_new and not on_gpu and not _is_heavy(structure):
            return None
        try:
            function, pool = self._known[key] = program or (self._function(structure, placement), ResultPool())
            step = function.step_for([Tensor(*spec) for spec in structure.inputs])
            reserved = pool.reserve(step)
        except (MemoryError, RuntimeError) as error:
            offloading.warn_of_fallback("An op", error)
            return None
        for number, x in enumerate(inputs):
            write_input(step, number, x, is_whole=True)
        step.run()
        return pool.keep(step, reserved, lambda: None)

    def _function(self, structure: _Structure, placement: Placement) -> Function:
        workspace, whole = self._workspaces.get(placement), frozenset(range(len(structure.inputs)))
        function = Function(partial(_record, structure), placement, workspace, whole)
        self._workspaces[placement] = function.workspace
        return function
