"""Running the layers that read strings on the host, so that a step's inputs are all numbers.

A first trace of the step finds which layers read which elements of which input. Those layers' outputs are then uploaded
beside that input, and in the real trace each layer returns its uploaded output. The text becomes zeros.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mirrored import tree
from mirrored.graph.elementwise import CAST
from mirrored.graph.tensor import Array, Shape, Tensor
from mirrored.graph.trace import Trace, active_trace, tracing
from mirrored.layers.strings import STRING, Text
from mirrored.layers.text.host import HostLayer
from mirrored.training.data.arrays import Data, Field, pack_x_y_sample_weight
from mirrored.training.data.stored import in_memory

_MOST_KNOWN = 64


@dataclass(frozen=True)
class _Read:
    """A layer's call on some `cells` of each row of an input, which it sees in this `shape`."""

    layer: HostLayer
    cells: tuple[int, ...]
    shape: Shape

    def numbers(self, field: Field) -> Field:
        values = in_memory(field.values)
        picked = values.reshape(len(values), -1)[:, self.cells].reshape(len(values), *self.shape)
        try:
            numbers = self.layer._number(picked)
        except ValueError as error:
            raise ValueError(f"In `{field.name}`: {error}") from error
        if numbers.shape[:1] != picked.shape[:1]:
            raise ValueError(f"Layer {self.layer.name!r} needs a row for each sample: give `{field.name}` two axes.")
        return Field(field.name, numbers, numbers.dtype.name)


@dataclass(frozen=True)
class _Reads:
    """Marks an input in a nest, as `{_Reads(...): [input, *outputs]}` with a host layer's output for each read."""

    is_text: bool
    reads: tuple[_Read, ...] = ()


def has_text(data: Data) -> bool:
    return any(field.dtype == STRING for field in data.fields)


def hashes_numbers(model: Any) -> bool:
    """Whether even data with no text may have to pass through a layer on the host."""
    return any(isinstance(layer, HostLayer) and layer._takes_numbers for layer in model._flatten_layers())


class HostStage:
    """Prepares the data for one step of a model. `step(data)` is that step, for a nest of traced inputs."""

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step = step
        self._known: dict[Hashable, list[tuple[_Read, ...]]] = {}

    def prepare(self, data: Data, batch_size: int | None = None) -> Data:
        """Run the host layers on `data`, and add their outputs to it. With no `batch_size`, it is one batch."""
        made: dict[tuple[int, _Read], Field] = {}

        def numbers(index: int, read: _Read) -> Field:
            if (index, read) not in made:
                made[index, read] = read.numbers(data.fields[index])
            return made[index, read]

        key = tree.form(data.nest), tuple((field.values.shape[1:], field.dtype) for field in data.fields)
        if key not in self._known:
            if len(self._known) == _MOST_KNOWN:
                self._known.clear()
            self._known[key] = self._find_reads(data, min(batch_size or len(data), len(data)), numbers)
        pairs = enumerate(zip(data.fields, self._known[key], strict=True))
        parts = (_beside(field, {read: numbers(index, read) for read in reads}) for index, (field, reads) in pairs)
        return replace(data, nest=tree.pack_like(data.nest, parts))

    def _find_reads(self, data: Data, rows: int, numbers: Callable[[int, _Read], Field]) -> list[tuple[_Read, ...]]:
        trace = Trace()
        inputs = [trace.placeholder((rows, *x.values.shape[1:]), _zeros_for_text(x).dtype) for x in data.fields]
        found: dict[Tensor, dict[_Read, None]] = {x: {} for x in inputs}
        indices = {x: index for index, x in enumerate(inputs)}

        def supply(layer: HostLayer, x: Tensor) -> Tensor:
            source, read = _traced_back(layer, x, found)
            found[source][read], field = None, numbers(indices[source], read)
            return trace.placeholder((rows, *field.values.shape[1:]), field.dtype)

        trace.notes[HostLayer] = supply
        pairs = zip(inputs, data.fields, strict=True)
        leaves = (Text(x, what=f"`{field.name}`") if field.dtype == STRING else x for x, field in pairs)
        with tracing(trace):
            self._step(pack_x_y_sample_weight(*tree.pack_like(data.nest, leaves)))
        return [tuple(reads) for reads in found.values()]


def _zeros_for_text(field: Field) -> Field:
    return Field(field.name, np.zeros(field.values.shape, "uint8"), "uint8") if field.dtype == STRING else field


def _beside(field: Field, numbers: dict[_Read, Field]) -> Any:
    if field.dtype != STRING and not numbers:
        return field
    return {_Reads(field.dtype == STRING, tuple(numbers)): [_zeros_for_text(field), *numbers.values()]}


def unpack(nest: Any) -> Any:
    """Inside a trace, restore the user's structure from a nest that `HostStage.prepare` made."""
    supplies: dict[Tensor, dict[_Read, Tensor]] = {}

    def unpacked(part: Any) -> Any:
        if isinstance(part, dict) and isinstance(key := next(iter(part), None), _Reads):
            x, *numbers = part[key]
            supplies[x] = dict(zip(key.reads, numbers, strict=True))
            return Text(x) if key.is_text else x
        if isinstance(part, dict):
            return {name: unpacked(item) for name, item in part.items()}
        return tree.rebuild(part, map(unpacked, part)) if isinstance(part, list | tuple) else part

    data = unpacked(nest)
    active_trace().notes[HostLayer] = partial(_supplied, supplies)
    return data


def _supplied(supplies: dict[Tensor, dict[_Read, Tensor]], layer: HostLayer, x: Tensor) -> Tensor:
    source, read = _traced_back(layer, x, supplies)
    if read not in supplies[source]:
        raise ValueError("it must read the same cells of its input in every batch.")
    return supplies[source][read]


def _traced_back(layer: HostLayer, x: Tensor, inputs: dict[Tensor, Any]) -> tuple[Tensor, _Read]:
    """Find the input that `x` is a view of, and which of its elements, by replaying the views on their indices."""
    nodes, source = [], x
    while source not in inputs and source.node and (source.node.op.is_view or source.node.op is CAST):
        nodes.append(source.node)
        source = source.node.inputs[0]
    if source not in inputs:
        raise ValueError("it runs on the host, so it must take columns of an input, not what other layers compute.")
    places: Array = np.arange(source.size).reshape(source.shape)
    for node in reversed(nodes):
        places = places if node.op is CAST else node.op.run([places], ["int64"], node.attrs)[0]
    row_size = source.size // len(source)
    if places.shape[:1] != source.shape[:1] or (places.T // row_size != np.arange(len(source))).any():
        raise ValueError("its input must have one row for each sample of the batch, in their order.")
    return source, _Read(layer, tuple(places[0].ravel().tolist()), x.shape[1:])
