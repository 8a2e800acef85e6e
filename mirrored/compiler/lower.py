"""From one graph of the whole batch to instructions on each replica's own buffers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import count, islice

from mirrored.compiler import fused_kernels, placement
from mirrored.compiler.control.lowering import Places, lower_control, lower_host_call
from mirrored.compiler.costs import Costs
from mirrored.compiler.exchange.channel import concatenate
from mirrored.compiler.exchange.collectives import Collectives
from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Layout, Partial, Sharded, Split, local_shape
from mirrored.compiler.primitives import ALL_GATHER, ALL_REDUCE, FUSED, PER_REPLICA, SHARD
from mirrored.compiler.program import (
    ALIGNMENT,
    MAIN_STREAM,
    SIDE_STREAM,
    Buffer,
    Instruction,
    Program,
    Slot,
    StreamId,
    dense_strides,
)
from mirrored.compiler.sharding import hidden_by_updates
from mirrored.devices.interconnect import Topology
from mirrored.graph import dtypes
from mirrored.graph.indexing import SCATTER_ADD
from mirrored.graph.reductions import ALL_FINITE
from mirrored.graph.shapes import CONCATENATE, PAD, SLICE, TRANSPOSE, splits_of
from mirrored.graph.tensor import Array, Node, Shape, Tensor
from mirrored.graph.updating import UPDATE_SLICE


def lower(graph: Graph, shards: tuple[range, ...], topology: Topology, algorithm: str) -> Program:
    return _Lowering(graph, shards, topology, algorithm).run()


class _Lowering:
    def __init__(self, graph: Graph, shards: tuple[range, ...], topology: Topology, algorithm: str) -> None:
        # A worker's program has one replica, which is number `first` of them all.
        self.first, self.shards = topology._ranks.start, tuple(shards[rank] for rank in topology._ranks)
        self.topology, self.all_shards = topology, shards
        self.replicas = range(len(self.shards))
        self.constants: dict[Slot, Array] = {}
        self.numbers = count()
        self.collectives = Collectives(topology, algorithm, self.new_slot, bool(graph.sharded_state))
        self.start_on(graph, graph.sources | placement.direct_stores(graph))

    def start_on(self, graph: Graph, slots: Mapping[Tensor, Slot], keep_whole: Iterable[Tensor] = ()) -> None:
        """Set up what belongs to one graph. The rest is shared with the bodies of its loops and branches."""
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
    ) -> "_Lowering":
        """The lowering of a body, whose inputs are at `arguments`, and which computes some tensors in `homes`."""
        inner = copy(self)
        inner.start_on(body, {}, keep_whole)
        for replica, known in enumerate(inner.known):
            for x, places in (*zip(body.inputs, arguments, strict=True), *homes.items()):
                at = places[replica]
                known[x] = Buffer.dense(replica, at.slot, inner.shape(x, replica), x.dtype, at.offset)
        return inner

    def run(self) -> Program:
        stores = {x: slot for node in self.graph.nodes for x, slot in node.attrs.get("slots", {}).items()}
        late = [x for x in stores if x not in self.homes]
        instructions = [instruction for node in self.graph.nodes for instruction in self.instructions(node)]
        for x in late:
            instructions += map(fused_kernels.assign, self.buffers(x, stores[x]), self.buffers(x))
        bound = {
            slot: self.wholes(x, slot) if slot.kind == "state" else self.buffers(x, slot)
            for x, slot in (self.graph.sources | stores).items()
        }
        spread = {
            slot.number: layout
            for x, slot in stores.items()
            if slot.kind == "state" and isinstance(layout := self.graph.layouts.get(x), Sharded | Partial)
        }
        split = {slot for x, slot in stores.items() if self.is_split(x)}
        in_place = {number: layout for number, layout in spread.items() if number not in self.graph.sharded_state}
        before, after, completed = self.completions(in_place, instructions)
        useful = [i for i in (*before, *instructions, *after) if i.has_effect]
        host_bytes = self.collectives.host_bytes
        return Program(
            useful, self.shards, self.constants, bound, split, host_bytes, in_place, completed, self.graph.sharded_state
        )

    def completions(
        self, spread: Mapping[int, Layout], instructions: Sequence[Instruction]
    ) -> tuple[list[Instruction], list[Instruction], frozenset[Slot]]:
        """Copies that gather the state that is updated in shards but read whole: before the step, and after its update.

        Also returns the slots of the second kind, which are whole between steps.
        """
        copies, sizes = {}, {}
        for x in dict.fromkeys(self.graph.base(x) for node in self.graph.nodes for x in node.inputs):
            slot = self.graph.sources.get(x)
            layout = spread.get(slot.number) if slot and slot.kind == "state" else None
            if slot and isinstance(layout, Sharded) and self.graph.layouts.get(x) != layout:
                copies[slot], sizes[slot] = (
                    self.collectives.all_gather_in_place(self.wholes(x, slot), layout.parts),
                    x.nbytes,
                )
        hidden = hidden_by_updates(instructions, sizes, Costs(self.topology)) if sizes else []
        after = [each for slot in hidden for each in copies.pop(slot)]
        return [each for own in copies.values() for each in own], after, frozenset(hidden)

    def wholes(self, x: Tensor, slot: Slot) -> tuple[Buffer, ...]:
        """All that each replica has of a variable."""
        parts = self.graph.sharded_state[slot.number].parts[self.first :] if self.is_compact(slot) else None
        return tuple(Buffer.dense(r, slot, (len(parts[r]) if parts else x.size,), x.dtype) for r in self.replicas)

    def is_compact(self, slot: Slot) -> bool:
        return slot.kind == "state" and slot.number in self.graph.sharded_state

    def new_slot(self, kind: str) -> Slot:
        return Slot(kind, next(self.numbers))

    def instructions(self, node: Node) -> Iterator[Instruction]:
        if node.op is ALL_REDUCE:
            yield from self.all_reduce(node)
        elif node.op.is_control_flow:
            yield from lower_control(node, self)
        elif node.op.runs_on_host:
            yield from lower_host_call(node, self)
        elif node.op is ALL_GATHER:
            pieces, results = self.buffers(node.inputs[0]), self.buffers(node.output)
            beside = node.attrs["background"] or node.attrs.get("prefetch", False)
            yield from self.collectives.all_gather(pieces, results, self.widths(node.inputs[0]), beside)
        elif self.would_drift(node):
            yield from self.computed_once(node)
        else:
            for replica in self.replicas:
                for instruction in self.local(node, replica):
                    instruction.stream = StreamId(replica, SIDE_STREAM if node in self.graph.aside else MAIN_STREAM)
                    instruction.scope = node.output.scope
                    yield instruction

    def widths(self, matrix: Tensor) -> list[int]:
        """How many of its columns each replica has, those of other processes included."""
        layout = self.graph.layouts[matrix]
        return [local_shape(matrix.shape, layout, rank, len(rows))[1] for rank, rows in enumerate(self.all_shards)]

    def would_drift(self, node: Node) -> bool:
        """Whether every replica would make the same library call, and unlike cards would round it differently."""
        is_repeated = node.op.is_library_call and not any(map(self.graph.layouts.get, node.outputs))
        return is_repeated and not self.topology._speeds.alike and not self.has_nothing_to_read(node, 0)

    def computed_once(self, node: Node) -> Iterator[Instruction]:
        """By the first replica, which sends the others its results."""
        results = [self.buffers(y, self.new_slot("temporary")) for y in node.outputs]
        if self.first == 0:
            inputs = tuple(self.buffer(x, 0) for x in node.inputs)
            yield Instruction(node.op.name, StreamId(0), inputs, tuple(places[0] for places in results), node.attrs)
        for y, places in zip(node.outputs, results, strict=True):
            yield from self.collectives.broadcast(places, 0)
            yield from map(fused_kernels.assign, self.buffers(y), places)

    def all_reduce(self, node: Node) -> list[Instruction]:
        offsets, dtype = placement.bucket_offsets(node), node.inputs[0].dtype
        slot, shape = self.homes[self.graph.base(node.inputs[0])][0], (offsets[-1] // dtypes.ITEMSIZE[dtype],)
        buckets = [Buffer.dense(replica, slot, shape, dtype) for replica in self.replicas]
        how = node.attrs["background"], node.attrs["sent_as"]
        if isinstance(layout := self.graph.layouts.get(node.output), Sharded):
            instructions, result = self.collectives.reduce_scatter(buckets, layout.parts, *how)
        else:
            instructions, result = self.collectives.all_reduce(buckets, node.attrs["reduction"], *how)
        self.homes.update({y: (result, offset) for y, offset in zip(node.outputs, offsets, strict=False)})
        return instructions

    def local(self, node: Node, replica: int) -> Iterator[Instruction]:
        inputs, outputs = (tuple(self.buffer(x, replica) for x in xs) for xs in (node.inputs, node.outputs))
        if node.op is CONCATENATE:
            yield from concatenate(inputs, node.attrs["axis"], outputs[0])
        elif node.op is PAD:
            ranges = [place and place[0] for place in node.attrs["places"]]
            yield from (fused_kernels.fill(margin, node.attrs["value"]) for margin in _margins(outputs[0], ranges))
            if not inputs[0].is_at(inside := _sliced(outputs[0], ranges)):
                yield fused_kernels.assign(inside, inputs[0])
        elif node.op is UPDATE_SLICE:
            if not inputs[0].is_at(outputs[0]):
                yield fused_kernels.assign(outputs[0], inputs[0])
            yield Instruction(node.op.name, StreamId(replica), (*outputs, *inputs[1:]), outputs, node.attrs)
        elif node.op is PER_REPLICA:
            yield fused_kernels.fill(outputs[0], node.attrs["values"][self.first + replica])
        elif node.op is ALL_FINITE:
            present = tuple(x for x in inputs if x.size)
            yield (
                Instruction(node.op.name, StreamId(replica), present, outputs)
                if present
                else fused_kernels.fill(outputs[0], True)
            )
        elif self.has_nothing_to_read(node, replica):
            for y, output in zip(node.outputs, outputs, strict=True):
                layout = self.graph.layouts.get(y)
                op = layout.op if isinstance(layout, Partial) else "sum"
                yield fused_kernels.fill(output, dtypes.reduction_identity(op, y.dtype))
        elif node.op is FUSED:
            attrs = {key: node.attrs[key] for key in ("kernel", "literals")}
            attrs["shape"] = self.shape(node.attrs["domain"], replica)
            yield Instruction("fused", StreamId(replica), inputs, outputs, attrs)
        else:
            is_replicated = not any(map(self.graph.layouts.get, node.outputs))
            attrs = {"size": outputs[0].shape[1]} if node.op is SCATTER_ADD else node.attrs  # the table may be a shard
            yield Instruction(node.op.name, StreamId(replica), inputs, outputs, attrs, is_replicated=is_replicated)

    def has_nothing_to_read(self, node: Node, replica: int) -> bool:
        return any(0 in self.shape(x, replica) for x in ([node.attrs["domain"]] if node.op is FUSED else node.inputs))

    def is_split(self, x: Tensor) -> bool:
        return isinstance(self.graph.layouts.get(x), Split)

    def shape(self, x: Tensor, replica: int) -> Shape:
        return local_shape(x.shape, self.graph.layouts.get(x), self.first + replica, len(self.shards[replica]))

    def buffers(self, x: Tensor, slot: Slot | None = None) -> tuple[Buffer, ...]:
        """Where `x` is on each replica, or where it would be in `slot`."""
        if slot is None:
            return tuple(self.buffer(x, replica) for replica in self.replicas)
        return tuple(self.in_slot(x, replica, slot) for replica in self.replicas)

    def in_slot(self, x: Tensor, replica: int, slot: Slot, offset: int = 0) -> Buffer:
        """A bucket, or a variable that is not kept in shards, has room for all the shards, each in its own place."""
        layout = self.graph.layouts.get(x)
        if isinstance(layout, Sharded) and slot.kind != "temporary" and not self.is_compact(slot):
            return Buffer.dense(replica, slot, x.shape, x.dtype, offset).along(0, layout.parts[self.first + replica])
        return Buffer.dense(replica, slot, self.shape(x, replica), x.dtype, offset)

    def buffer(self, x: Tensor, replica: int) -> Buffer:
        if (found := self.known[replica].get(x)) is None:
            found = self.known[replica][x] = self.place(x, replica)
        return found

    def place(self, x: Tensor, replica: int) -> Buffer:
        if x in self.parts and (place := self.in_concatenation(x, replica)):
            return place
        if x in self.graph.views:
            return self.view(self.graph.views[x], replica)
        if pad := self.pads.get(x):
            return _sliced(self.buffer(pad.output, replica), [place and place[0] for place in pad.attrs["places"]])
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
            return _sliced(base, node.attrs["ranges"])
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
        return base._replace(shape=shape, strides=strides)


def _split_strides(base: Buffer, old: Shape, new: Shape, local: Shape) -> Shape:
    """After a reshape that merges no axes. `old` and `new` are the whole batch's shapes, and `local` the replica's."""
    sizes = (size for size, whole in zip(local, new, strict=True) if whole != 1)
    strides = (
        stride * step
        for stride, split in zip(base.strides, splits_of(old, new) or (), strict=True)
        for step in dense_strides(tuple(islice(sizes, len(split))))
    )
    return tuple(0 if size == 1 else next(strides) for size in new)


def _sliced(buffer: Buffer, ranges: Iterable[range | None]) -> Buffer:
    for axis, picked in enumerate(ranges):
        buffer = buffer if picked is None else buffer.along(axis, picked)
    return buffer


def _margins(buffer: Buffer, ranges: Sequence[range | None]) -> Iterator[Buffer]:
    """Views that cover all that lies outside the ranges."""
    for axis, picked in enumerate(ranges):
        if picked is not None and picked.step != 1:
            yield buffer
            return
        if picked is not None:
            yield from (
                buffer.along(axis, end) for end in (range(picked.start), range(picked.stop, buffer.shape[axis]))
            )
            buffer = buffer.along(axis, picked)
