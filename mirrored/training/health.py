"""What is added to a traced step so that NaN and infinity are noticed on the device, at next to no cost."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.custom import STOP_GRADIENT
from mirrored.graph.elementwise import ADD, CAST, DIVIDE, MULTIPLY, NEGATIVE, SUBTRACT, WHERE, cast, where
from mirrored.graph.indexing import SCATTER_ADD
from mirrored.graph.operators import Operators
from mirrored.graph.primitive import Primitive
from mirrored.graph.reductions import ALL_FINITE, reduce, require
from mirrored.graph.shapes import RESHAPE, TRANSPOSE
from mirrored.graph.tensor import Node, Tensor, as_tensor
from mirrored.graph.trace import Cell, Trace
from mirrored.runtime.storage import Storage

NOT_FINITE = "The loss or its gradient is NaN or infinite."
# A NaN or an infinity in an operand of these leaves one in the result.
_CONTAGIOUS = {ADD, SUBTRACT, MULTIPLY, NEGATIVE, CAST, STOP_GRADIENT, RESHAPE, TRANSPOSE}


class Health:
    """Counts a function's steps on the device. A step that a fault voids is not counted."""

    def __init__(self) -> None:
        self._steps, self._first = Storage(np.array(0, np.int32)), Storage(np.array(-1, np.int32))
        self._is_noting = False

    def reset(self) -> None:
        self._steps.set(np.array(0, np.int32))
        self._first.set(np.array(-1, np.int32))

    def steps(self) -> int:
        return int(self._steps.get())

    def first_noted(self) -> int:
        """The first step whose loss was not finite though that was no fault, or -1."""
        return int(self._first.get()) if self._is_noting else -1

    def add_to(self, trace: Trace, logs: Any, inputs: list[Tensor], weights: Collection[Cell] | None) -> None:
        """`weights` are None unless the step trains. Under loss scaling the optimizer skips bad steps by itself."""
        steps = trace.read(self._steps)
        trace.write(self._steps, steps + 1, revocable=False)
        if weights is None or any(node.op is ALL_FINITE for node in trace.nodes):
            first, self._is_noting = trace.read(self._first), True
            trace.write(self._first, where((first < 0) & ~_finite(losses_in(logs)), steps, first), revocable=False)
        else:
            moved = (trace.versions[cell] for cell in _first_weights(trace, inputs, weights))
            gradients = dict.fromkeys(gradient for values in moved for gradient in _sources(values[-1]))
            require(_finite([*losses_in(logs), *gradients]), as_tensor(0.0), NOT_FINITE)


def losses_in(logs: Any) -> list[Any]:
    """The log "loss", or else all that have the word in their names."""
    names = [name for name in logs if "loss" in str(name)] if isinstance(logs, dict) else []
    return [logs[name] for name in (["loss"] if "loss" in names else names)]


def _finite(values: list[Any]) -> Tensor:
    finite = as_tensor(True)
    for x in (as_tensor(value) for value in values if isinstance(value, Operators)):
        finite &= abs(reduce("sum", cast(x, "float64" if x.dtype == "float64" else "float32"))) < np.inf
    return finite


def _first_weights(trace: Trace, inputs: list[Tensor], weights: Collection[Cell]) -> list[Cell]:
    """The weights that the data meet before any other.

    A NaN can hide from the loss, behind a ReLU or a `where`, but it still reaches their gradients.
    Reading only those spares a pass over all the rest.
    """
    moved = [cell for cell in weights if len(trace.versions.get(cell, ())) > 1]
    made_of = {trace.versions[cell][0]: {cell} for cell in moved}  # tensors that come from weights, and from no data
    raw, mixed, found = set(inputs), set[Tensor](), set[Cell]()
    for node in trace.nodes:
        cells = {cell for x in node.inputs for cell in made_of.get(x, ())}
        has_data = not raw.isdisjoint(node.inputs)
        if has_data:
            found |= cells
        if (has_data and cells) or not mixed.isdisjoint(node.inputs):
            mixed.update(node.outputs)
        elif has_data:
            raw.update(node.outputs)
        elif cells:
            made_of.update(dict.fromkeys(node.outputs, cells))
    return [cell for cell in moved if cell in found]


def _sources(updated: Tensor) -> list[Tensor]:
    """Tensors in which a NaN would spoil this new value of a weight, as far back as that is certain.

    That leads to the gradient, which is in memory anyway, whereas the update is fused and never is.
    """
    ends: list[tuple[Tensor, Primitive]] = []
    seen, left = {updated}, [updated]
    while left:
        if (node := (x := left.pop()).node) is None or not dtypes.is_float(x.dtype):
            continue
        operands = [y for y in _spoilers(node) if y.size == x.size]
        if not operands:  # the rows that an embedding looked up can be far fewer than its table's
            is_sparse = node.op is SCATTER_ADD and node.inputs[0].size < x.size
            ends.append((node.inputs[0] if is_sparse else x, node.op))
        left += [y for y in dict.fromkeys(operands) if y not in seen]
        seen.update(operands)
    return [x for x, op in ends if not op.is_elementwise] or [x for x, _ in ends]


def _spoilers(node: Node) -> Sequence[Tensor]:
    if node.op is WHERE and node.inputs[0].size == 1:  # an update that waits for its turn
        return node.inputs[1:]
    return node.inputs if node.op in _CONTAGIOUS else node.inputs[:1] if node.op is DIVIDE else ()
