"""From one graph of the whole batch to instructions on each replica's own buffers."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, count

from mirrored.compiler import exchange, formula
from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Partial, Split, local_shape
from mirrored.compiler.program import (
    ALIGNMENT,
    MAIN_STREAM,
    SIDE_STREAM,
    Buffer,
    Instruction,
    Lane,
    Program,
    Slot,
    aligned,
    dense_strides,
)
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Node, Shape, Tensor


def lower(graph: Graph, shards: tuple[range, ...]) -> Program:
    return _Lowering(graph, shards).run()


class _Lowering:
    def __init__(self, graph: Graph, shards: tuple[range, ...]) -> None:
        self.graph, self.shards, self.replicas = graph, shards, range(len(shards))
        self.homes: dict[Tensor, tuple[Slot, int]] = {x: (slot, 0) for x, slot in graph.sources.items()}
        self.constants: dict[Slot, Array] = {}
        self.numbers = count()
        self.placed: dict[tuple[Tensor, int], Buffer] = {}  # by replica: what lies inside a concatenation

    def run(self) -> Program:
        stores = {x: slot for node in self.graph.nodes for x, slot in node.attrs.get("slots", {}).items()}
        late = self.place_stores()
        self.place_buckets()
        self.place_parts()
        instructions = [instruction for node in self.graph.nodes for instruction in self.instructions(node)]
        bound = {slot: self.buffers(x, slot) for x, slot in (self.graph.sources | stores).items()}
        for x in late:
            instructions += map(formula.assign, bound[stores[x]], self.buffers(x))
        split = {slot for x, slot in stores.items() if self.is_split(x)}
        useful = [i for i in instructions if any(output.size for output in i.outputs)]
        return Program(useful, self.shards, self.constants, bound, split)

    def new_slot(self, kind: str) -> Slot:
        return Slot(kind, next(self.numbers))

    def place_stores(self) -> list[Tensor]:
        """Have kernels write straight into their slots. Returns those that must wait for a reader of the old value."""
        late = []
        read_later: set[Slot | None] = set()
        for node in reversed(self.graph.nodes):
            # An elementwise kernel reads each element before it overwrites it, unless it reads through a view.
            elementwise = node.op == "fused" and not node.attrs["formula"].axes
            read_later.update(self.source_slots(x for x in node.inputs if x in self.graph.views or not elementwise))
            for x, slot in node.attrs.get("slots", {}).items():
                if slot in read_later:
                    late.append(x)
                else:
                    self.homes[x] = slot, 0
            read_later.update(self.source_slots(node.inputs))
        return late

    def source_slots(self, tensors: Iterable[Tensor]) -> list[Slot | None]:
        return [self.graph.sources.get(self.graph.base(x)) for x in tensors]

    def place_buckets(self) -> None:
        """Have kernels write each all-reduce's operands side by side, so that it needs no packing."""
        for node in self.graph.nodes:
            if node.op == "all_reduce":
                slot = self.new_slot("mailbox")
                for x, offset in zip(node.inputs, _offsets(node), strict=False):
                    self.homes[self.graph.base(x)] = slot, offset

    def place_parts(self) -> None:
        """Have kernels write the parts of a concatenation straight into it, so that it needs no copies."""
        makers = self.graph.producers()
        dense_only = {y for node in self.graph.nodes if not _takes_strides(node) for y in node.outputs}
        for node in self.graph.nodes:
            dense_only.update(
                self.graph.base(x) for x in node.inputs if x in self.graph.views or not _takes_strides(node)
            )
        taken = set(self.homes)
        for node in [n for n in reversed(self.graph.nodes) if n.op == "concatenate" and n.output not in self.homes]:
            axis, starts = node.attrs["axis"], [0] * len(self.shards)
            for part in node.inputs:
                x = part
                while x in self.graph.views and self.graph.views[x].op == "reshape":
                    x = self.graph.views[x].inputs[0]
                free = x in makers and x not in taken and makers[x].op not in ("all_reduce", "all_gather")
                taken.add(x)
                for replica in self.replicas:
                    start, starts[replica] = starts[replica], starts[replica] + self.shape(part, replica)[axis]
                    place, shape = (
                        self.buffer(node.output, replica).along(axis, range(start, starts[replica])),
                        self.shape(x, replica),
                    )
                    if free and _is_dense(place) and place.offset % ALIGNMENT == 0:
                        self.placed[x, replica] = place._replace(shape=shape, strides=dense_strides(shape))
                    elif free and x not in dense_only:
                        self.placed[x, replica] = place

    def instructions(self, node: Node) -> Iterator[Instruction]:
        if node.op == "all_reduce":
            yield from self.all_reduce(node)
        elif node.op == "all_gather":
            yield from exchange.all_gather(self.buffers(node.inputs[0]), self.buffers(node.output), self.new_slot)
        else:
            for replica in self.replicas:
                for instruction in self.local(node, replica):
                    instruction.lane = Lane(replica, SIDE_STREAM if node in self.graph.aside else MAIN_STREAM)
                    yield instruction

    def all_reduce(self, node: Node) -> list[Instruction]:
        offsets, dtype = _offsets(node), node.output.dtype
        slot, shape = self.homes[self.graph.base(node.inputs[0])][0], (offsets[-1] // dtypes.ITEMSIZE[dtype],)
        buckets = [Buffer.dense(replica, slot, shape, dtype) for replica in self.replicas]
        op, background = node.attrs["reduction"], node.attrs["background"]
        instructions, result = exchange.all_reduce(buckets, op, background, self.new_slot)
        self.homes.update({y: (result, offset) for y, offset in zip(node.outputs, offsets, strict=False)})
        return instructions

    def local(self, node: Node, replica: int) -> Iterator[Instruction]:
        inputs, outputs = (tuple(self.buffer(x, replica) for x in xs) for xs in (node.inputs, node.outputs))
        if node.op == "concatenate":
            copies = exchange.concatenate(inputs, node.attrs["axis"], outputs[0])
            yield from (i for i in copies if not _same_memory(*i.inputs, *i.outputs))
        elif node.op == "pad":
            yield formula.fill(outputs[0], node.attrs["value"])
            yield formula.assign(_sliced(outputs[0], [p and p[0] for p in node.attrs["places"]]), inputs[0])
        elif self.has_nothing_to_read(node, replica):
            for y, output in zip(node.outputs, outputs, strict=True):
                layout = self.graph.layouts.get(y)
                op = layout.op if isinstance(layout, Partial) else "sum"
                yield formula.fill(output, dtypes.reduction_identity(op, y.dtype))
        elif node.op == "fused":
            attrs = {key: node.attrs[key] for key in ("formula", "literals")}
            attrs["shape"] = self.shape(node.attrs["domain"], replica)
            yield Instruction("fused", Lane(replica), inputs, outputs, attrs)
        else:
            yield Instruction(node.op, Lane(replica), inputs, outputs, node.attrs)

    def has_nothing_to_read(self, node: Node, replica: int) -> bool:
        return any(0 in self.shape(x, replica) for x in ([node.attrs["domain"]] if node.op == "fused" else node.inputs))

    def is_split(self, x: Tensor) -> bool:
        return isinstance(self.graph.layouts.get(x), Split)

    def shape(self, x: Tensor, replica: int) -> Shape:
        return local_shape(x.shape, self.graph.layouts.get(x), len(self.shards[replica]))

    def buffers(self, x: Tensor, slot: Slot | None = None) -> tuple[Buffer, ...]:
        """Where `x` is on each replica, or where it would be in `slot`."""
        if slot is None:
            return tuple(self.buffer(x, replica) for replica in self.replicas)
        return tuple(Buffer.dense(replica, slot, self.shape(x, replica), x.dtype) for replica in self.replicas)

    def buffer(self, x: Tensor, replica: int) -> Buffer:
        if x in self.graph.views:
            return self.view(self.graph.views[x], replica)
        if (x, replica) in self.placed:
            return self.placed[x, replica]
        if x not in self.homes:
            self.homes[x] = self.new_slot("temporary" if x.data is None else "constant"), 0
            if x.data is not None:
                self.constants[self.homes[x][0]] = x.data
        slot, offset = self.homes[x]
        return Buffer.dense(replica, slot, self.shape(x, replica), x.dtype, offset)

    def view(self, node: Node, replica: int) -> Buffer:
        x, y = node.inputs[0], node.output
        base, shape = self.buffer(x, replica), self.shape(y, replica)
        if node.op == "slice":
            return _sliced(base, node.attrs["ranges"])
        if node.op == "shard":
            split, rows = self.graph.layouts[y], self.shards[replica]
            assert isinstance(split, Split)
            return base.along(split.axis, range(rows.start * split.inner, rows.stop * split.inner))
        if node.op == "transpose":
            strides = tuple(base.strides[axis] for axis in node.attrs["order"])
        elif base.strides == dense_strides(base.shape):
            strides = dense_strides(shape)
        else:  # only axes of size 1 come or go
            kept = iter(stride for stride, size in zip(base.strides, x.shape, strict=True) if size != 1)
            strides = tuple(0 if size == 1 else next(kept) for size in y.shape)
        return base._replace(shape=shape, strides=strides)


def _takes_strides(node: Node) -> bool:
    return node.op == "concatenate" or (node.op == "fused" and not node.attrs["formula"].axes)


def _is_dense(buffer: Buffer) -> bool:
    return _same_memory(buffer, buffer._replace(strides=dense_strides(buffer.shape)))


def _same_memory(a: Buffer, b: Buffer) -> bool:
    steps = zip(a.shape, a.strides, b.strides, strict=True)
    return (a.slot, a.offset) == (b.slot, b.offset) and all(size == 1 or m == n for size, m, n in steps)


def _offsets(bucket: Node) -> list[int]:
    """Where each operand starts in the bucket, and then its size."""
    return [0, *accumulate(aligned(x.nbytes) for x in bucket.inputs)]


def _sliced(buffer: Buffer, ranges: Iterable[range | None]) -> Buffer:
    for axis, picked in enumerate(ranges):
        buffer = buffer if picked is None else buffer.along(axis, picked)
    return buffer
