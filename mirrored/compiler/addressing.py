"""Where each tensor of a graph is in each replica's memory: its slot, offset and strides."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import count, islice
from typing import Self

from mirrored.compiler import placement
from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Sharded, Split, local_shape
from mirrored.compiler.primitives import ALL_REDUCE, SHARD
from mirrored.compiler.program import (
    ALIGNMENT,
    Buffer,
    Places,
    Slot,
    dense_strides,
)
from mirrored.devices.interconnect import Topology
from mirrored.graph.shapes import SLICE, TRANSPOSE, splits_of
from mirrored.graph.tensor import Array, Node, Shape, Tensor


class Addressing:
    """Gives tensors their buffers as lowering asks for them. Call `start_on` first."""

    def __init__(self, shards: tuple[range, ...], topology: Topology) -> None:
        # A worker's program has one replica, which is number `first` of them all.
        self.first, self.shards = topology._ranks.start, tuple(shards[rank] for rank in topology._ranks)
        self.replicas = range(len(self.shards))
        self.constants: dict[Slot, Array] = {}
        self.new_slot = partial(_new_slot, count())  # a method would put its holders in a reference cycle

    def start_on(self, graph: Graph, slots: Mapping[Tensor, Slot], keep_whole: Iterable[Tensor] = ()) -> None:
        """Set up the state that belongs to one graph. The rest is shared with the bodies of its loops and branches."""
        self.graph = graph
        self.homes: dict[Tensor, tuple[Slot, int]] = {x: (slot, 0) for x, slot in slots.items()}
        self.known: list[dict[Tensor, Buffer]] = [{} for _ in self.replicas]
        for node in graph.nodes:
            if node.op is ALL_REDUCE:
                slot, offsets = self.new_slot("exchange"), placement.bucket_offsets(node)
                self.homes.update({graph.base(x): (slot, at) for x, at in zip(node.inputs, offsets, strict=False)})
        self.parts = placement.concatenated_parts(graph, {*self.homes, *keep_whole})
        self.pads = placement.padded_parts(graph, {*self.homes, *keep_whole, *self.parts})

    def nested(
        self, body: Graph, arguments: Sequence[Places], homes: dict[Tensor, Places], keep_whole: set[Tensor]
    ) -> Self:
        """A copy for a body, whose inputs are at `arguments`, and which computes some tensors directly in `homes`."""
        inner = copy(self)
        inner.start_on(body, {}, keep_whole)
        for replica, known in enumerate(inner.known):
            for x, places in (*zip(body.inputs, arguments, strict=True), *homes.items()):
                at = places[replica]
                known[x] = Buffer.dense(replica, at.slot, inner.shape(x, replica), x.dtype, at.offset)
        return inner

    def wholes(self, x: Tensor, slot: Slot) -> tuple[Buffer, ...]:
        """A flat buffer on each replica, over all the memory that it has for this variable."""
        parts = self.graph.sharded_state[slot.number].parts[self.first :] if self.is_compact(slot) else None
        return tuple([Buffer.dense(r, slot, (len(parts[r]) if parts else x.size,), x.dtype) for r in self.replicas])

    def is_compact(self, slot: Slot) -> bool:
        """Whether the slot has memory only for the replica's own shard."""
        return slot.kind == "state" and slot.number in self.graph.sharded_state

    def shape(self, x: Tensor, replica: int) -> Shape:
        layout = self.graph.layouts.get(x)
        return local_shape(x.shape, layout, self.first + replica, len(self.shards[replica])) if layout else x.shape

    def buffers(self, x: Tensor, slot: Slot | None = None) -> tuple[Buffer, ...]:
        """Where `x` is on each replica, or where it would be in `slot`."""
        if slot is None:
            return tuple(self.buffer(x, replica) for replica in self.replicas)
        return tuple(self.in_slot(x, replica, slot) for replica in self.replicas)

    def in_slot(self, x: Tensor, replica: int, slot: Slot, offset: int = 0) -> Buffer:
        """The buffer for `x` in a slot. In a bucket or a whole variable, a shard lies at its offset in the whole."""
        if (layout := self.graph.layouts.get(x)) is None:
            return Buffer.dense(replica, slot, x.shape, x.dtype, offset)
        if isinstance(layout, Sharded) and slot.kind != "temporary" and not self.is_compact(slot):
            return Buffer.dense(replica, slot, x.shape, x.dtype, offset).along(0, layout.parts[self.first + replica])
        return Buffer.dense(replica, slot, self.shape(x, replica), x.dtype, offset)

    def buffer(self, x: Tensor, replica: int) -> Buffer:
        if (found := self.known[replica].get(x)) is None:
            found = self.known[replica][x] = self.place(x, replica)
        return found

    def place(self, x: Tensor, replica: int) -> Buffer:
        """Choose the buffer for `x`: inside the concatenation or padding that it feeds, a view, or a new slot."""
        if x in self.parts and (place := self.in_concatenation(x, replica)):
            return place
        if x in self.graph.views:
            return self.view(self.graph.views[x], replica)
        if pad := self.pads.get(x):
            return sliced(self.buffer(pad.output, replica), [place and place[0] for place in pad.attrs["places"]])
        if x not in self.homes:
            self.homes[x] = self.new_slot("temporary" if x.data is None else "constant"), 0
            if x.data is not None:
                self.constants[self.homes[x][0]] = x.data
        return self.in_slot(x, replica, *self.homes[x])

    def in_concatenation(self, x: Tensor, replica: int) -> Buffer | None:
        whole, axis, span, shape, may_be_strided = self.parts[x]
        buffer = self.buffer(whole, replica)
        start, stop = (end * buffer.shape[axis] // whole.shape[axis] for end in (span.start, span.stop))
        place = buffer.along(axis, range(start, stop))
        if place.offset % ALIGNMENT == 0 and place.is_at(
            Buffer.dense(replica, place.slot, place.shape, x.dtype, place.offset)
        ):
            return Buffer.dense(replica, place.slot, self.shape(x, replica), x.dtype, place.offset)
        local = self.shape(x, replica)
        return (
            place._replace(shape=local, strides=_split_strides(place, shape, x.shape, local))
            if may_be_strided
            else None
        )

    def view(self, node: Node, replica: int) -> Buffer:
        x, y = node.inputs[0], node.output
        base, shape = self.buffer(x, replica), self.shape(y, replica)
        if node.op is SLICE:
            return sliced(base, node.attrs["ranges"])
        if node.op is SHARD:
            split, rows = self.graph.layouts[y], self.shards[replica]
            if isinstance(split, Sharded):
                return base.along(split.axis, split.parts[self.first + replica])
            assert isinstance(split, Split)
            return base.along(split.axis, range(rows.start * split.inner, rows.stop * split.inner))
        if node.op is TRANSPOSE:
            strides = tuple(base.strides[axis] for axis in node.attrs["order"])
        elif base.strides == dense_strides(base.shape):
            strides = dense_strides(shape)
        else:
            strides = _split_strides(base, x.shape, y.shape, shape)
        return Buffer(replica, base.slot, base.offset, shape, strides, base.dtype)


def _new_slot(numbers: Iterator[int], kind: str) -> Slot:
    return Slot(kind, next(numbers))


def _split_strides(base: Buffer, old: Shape, new: Shape, local: Shape) -> Shape:
    """The strides after a reshape that merges no axes. `old` and `new` are global shapes; `local` is per replica."""
    sizes = (size for size, whole in zip(local, new, strict=True) if whole != 1)
    strides = (
        stride * step
        for stride, split in zip(base.strides, splits_of(old, new) or (), strict=True)
        for step in dense_strides(tuple(islice(sizes, len(split))))
    )
    return tuple(0 if size == 1 else next(strides) for size in new)


def sliced(buffer: Buffer, ranges: Iterable[range | None]) -> Buffer:
    """The view of a buffer at these indices of each axis. None leaves an axis whole."""
    for axis, picked in enumerate(ranges):
        buffer = buffer if picked is None else buffer.along(axis, picked)
    return buffer
