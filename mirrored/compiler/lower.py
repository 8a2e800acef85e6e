"""From one graph of the whole batch to instructions on each replica's own buffers."""

from collections.abc import Iterator, Mapping, Sequence

from mirrored.compiler import fused_kernels, placement
from mirrored.compiler.addressing import Addressing, sliced
from mirrored.compiler.control.lowering import lower_control, lower_host_call
from mirrored.compiler.costs import Costs
from mirrored.compiler.exchange.channel import concatenate
from mirrored.compiler.exchange.collectives import Collectives
from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Layout, Partial, Sharded, Split, local_shape
from mirrored.compiler.primitives import ALL_GATHER, ALL_REDUCE, FUSED, PER_REPLICA
from mirrored.compiler.program import (
    MAIN_STREAM,
    SIDE_STREAM,
    Buffer,
    Instruction,
    Program,
    Slot,
    StreamId,
)
from mirrored.compiler.sharding import hidden_by_updates
from mirrored.devices.interconnect import Topology
from mirrored.graph import dtypes
from mirrored.graph.indexing import SCATTER_ADD
from mirrored.graph.reductions import ALL_FINITE
from mirrored.graph.shapes import CONCATENATE, PAD
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.updating import UPDATE_SLICE


def lower(graph: Graph, shards: tuple[range, ...], topology: Topology, algorithm: str) -> Program:
    """The program for a fused graph, in which each replica has its `shards` of the batch. It has no memory plan yet."""
    return _Lowering(graph, shards, topology, algorithm).run()


class _Lowering(Addressing):
    def __init__(self, graph: Graph, shards: tuple[range, ...], topology: Topology, algorithm: str) -> None:
        super().__init__(shards, topology)
        self.topology, self.all_shards = topology, shards
        self.collectives = Collectives(topology, algorithm, self.new_slot, bool(graph.sharded_state))
        self.needless = placement.needless_stores(graph)
        self.start_on(graph, graph.sources | dict(self.needless.values()) | placement.direct_stores(graph))

    def run(self) -> Program:
        stores = {x: slot for node in self.graph.nodes for x, slot in node.attrs.get("slots", {}).items()}
        late = [x for x in stores if x not in self.homes]
        instructions = [instruction for node in self.graph.nodes for instruction in self.instructions(node)]
        for x in late:
            instructions += map(fused_kernels.assign, self.buffers(x, stores[x]), self.buffers(x))
        contents = {slot: x for x, slot in (self.graph.sources | stores).items()}
        bound = {slot: (self.wholes if slot.kind == "state" else self.buffers)(x, slot) for slot, x in contents.items()}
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
        """The all-gathers of the variables that are updated in shards but read whole.

        Returns those that go before the step, those that go after the updates, and the slots of the latter, which are
        whole between steps.
        """
        if not spread:
            return [], [], frozenset()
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
        """How many of the matrix's columns each replica has, including those of other workers."""
        layout = self.graph.layouts[matrix]
        return [local_shape(matrix.shape, layout, rank, len(rows))[1] for rank, rows in enumerate(self.all_shards)]

    def would_drift(self, node: Node) -> bool:
        """Whether every replica would make the same library call, and unlike cards would round it differently."""
        is_repeated = node.op.is_library_call and not any(map(self.graph.layouts.get, node.outputs))
        return is_repeated and not self.topology._speeds.alike and not self.has_nothing_to_read(node, 0)

    def computed_once(self, node: Node) -> Iterator[Instruction]:
        """Run the node on the first replica alone, and broadcast its results."""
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
        """One replica's instructions for a node that needs no communication."""
        inputs = tuple([self.buffer(x, replica) for x in node.inputs])
        outputs = tuple([self.buffer(y, replica) for y in node.outputs])
        if node.op is CONCATENATE:
            yield from concatenate(inputs, node.attrs["axis"], outputs[0])
        elif node.op is PAD:
            ranges = [place and place[0] for place in node.attrs["places"]]
            yield from (fused_kernels.fill(margin, node.attrs["value"]) for margin in _margins(outputs[0], ranges))
            if not inputs[0].is_at(inside := sliced(outputs[0], ranges)):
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
            if node in self.needless:
                return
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
