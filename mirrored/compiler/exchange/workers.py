"""Collectives between processes, each of which has one replica and a program of its own. NCCL or MPI does them.

"all_reduce" sums its first output in place. "all_gather" fills the rows of its first output, of which each worker
brings the one of its rank. "reduce_scatter" gives each worker the sum of that row of its input.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mirrored.compiler import fused_kernels
from mirrored.compiler.exchange.channel import Channel, Parts
from mirrored.compiler.graph import Graph
from mirrored.compiler.program import MAIN_STREAM, Buffer, Instruction, Places, Slot, StreamId, aligned
from mirrored.devices.interconnect import Topology
from mirrored.graph import dtypes
from mirrored.graph.primitive import PRIMITIVES, Kind, Primitive, like_first
from mirrored.graph.tensor import Node

SUMMED = ("int32", "int64", "float32", "float64", *dtypes.HALF_PRECISION)
_MOST_OPERANDS = 16
REDUCE_SCATTER = Primitive("reduce_scatter", Kind.COLLECTIVE, like_first)  # only workers' programs have it

# Every collective counts as writing this byte, so the scheduler puts them in one order, whatever their streams.
# Two at once could each hold the processors that the other needs, on different workers.
_TURN = Buffer.dense(0, Slot("exchange", -2), (1,), "uint8")


def give_way(graph: Graph) -> Graph:
    """Delay a background collective until just after an urgent one, such as batch statistics, that follows soon.

    Collectives run one at a time, so it would otherwise hold up the urgent one, and the matmuls that wait for that.
    """
    nodes = list(graph.nodes)
    for position in reversed(range(len(nodes))):
        if nodes[position].op.is_collective and nodes[position].attrs["background"]:
            place = _next_urgent(graph, nodes, position)
            nodes.insert(place, nodes.pop(position))
    return replace(graph, nodes=nodes)


def _next_urgent(graph: Graph, nodes: list[Node], position: int) -> int:
    """The position of the next urgent collective, if within one matmul and before this one's use, or `position`."""
    results, products = set(nodes[position].outputs), 0
    for later in range(position + 1, len(nodes)):
        node = nodes[later]
        products += node.op.is_library_call and node not in graph.aside
        if products > 1 or not results.isdisjoint(map(graph.base, node.inputs)):
            break
        if node.op.is_collective and not node.attrs["background"]:
            return later
    return position


class WorkerChannel(Channel):
    """The collectives of one worker's program."""

    def __init__(self, topology: Topology, new_slot: Callable[[str], Slot]) -> None:
        super().__init__(topology._ranks, new_slot)
        self.workers, (self.rank,) = len(topology.names), self.ranks

    def reduce(self, buckets: Places, op: str, stream: int, full_bytes: int) -> tuple[list[Instruction], Slot]:
        (bucket,) = buckets
        if op == "sum" and bucket.dtype in SUMMED:  # the libraries' maximum, for one, may drop a NaN
            return [self._sum(bucket, stream)], bucket.slot
        instructions, parts = self._gather(bucket, [bucket.shape] * self.workers, stream)
        return [*instructions, *_folds(PRIMITIVES[op].joined_by, parts, bucket, stream)], bucket.slot

    def gather(
        self, pieces: Places, results: Places, widths: Sequence[int], stream: int
    ) -> tuple[list[Instruction], Sequence[Places]]:
        (piece,), (result,) = pieces, results
        instructions, parts = self._gather(piece, [(result.shape[0], width) for width in widths], stream)
        return instructions, [parts]

    def reduce_scatter(
        self, buckets: Places, parts: Parts, stream: int, sent_as: str | None
    ) -> tuple[list[Instruction], Slot]:
        """The parts are sent as rows of one length. The end of a shorter one is uninitialized, and unused."""
        (bucket,), longest, wide = buckets, max(map(len, parts)), dtypes.widened(buckets[0].dtype)
        dtype = sent_as or wide
        if all(len(part) == longest for part in parts):
            instructions, (sent,) = self.converted(buckets, dtype, stream)
        else:
            sent = Buffer.dense(0, self.new_slot("temporary"), (self.workers * longest,), dtype)
            rows = (sent.along(0, range(n * longest, n * longest + len(part))) for n, part in enumerate(parts))
            instructions = [
                fused_kernels.assign(row, bucket.along(0, p), stream) for row, p in zip(rows, parts, strict=True)
            ]
        own = Buffer.dense(0, self.new_slot("temporary"), (longest,), dtype)
        attrs = {"bytes_sent": own.nbytes * (self.workers - 1)}
        instructions.append(Instruction(REDUCE_SCATTER.name, StreamId(0, stream), (sent,), (own, _TURN), attrs))
        widening, (total,) = self.converted([own], wide, stream, "temporary")
        return [*instructions, *widening], total.slot

    def broadcast(self, places: Places, owner: int) -> list[Instruction]:
        """A broadcast as an all-reduce, to which the other workers add zeros."""
        (own,) = places
        return [*([] if self.rank == owner else [fused_kernels.fill(own, 0)]), self._sum(own, MAIN_STREAM)]

    def _sum(self, bucket: Buffer, stream: int) -> Instruction:
        sent = 2 * bucket.nbytes * (self.workers - 1) // self.workers  # as round a ring
        return Instruction("all_reduce", StreamId(0, stream), (bucket,), (bucket, _TURN), {"bytes_sent": sent})

    def _gather(
        self, own: Buffer, shapes: Sequence[tuple[int, ...]], stream: int
    ) -> tuple[list[Instruction], list[Buffer]]:
        """An all-gather, and where each worker's piece then is. All are sent at the size of the largest."""
        slot = self.new_slot("temporary")
        row = aligned(max(Buffer.dense(0, slot, shape, own.dtype).nbytes for shape in shapes))
        parts = [Buffer.dense(0, slot, shape, own.dtype, rank * row) for rank, shape in enumerate(shapes)]
        rows, attrs = Buffer.dense(0, slot, (len(parts), row), "uint8"), {"bytes_sent": row * (len(parts) - 1)}
        gather = Instruction("all_gather", StreamId(0, stream), (parts[self.rank],), (rows, _TURN), attrs)
        return [fused_kernels.assign(parts[self.rank], own, stream), gather], parts


def _folds(op: str, parts: list[Buffer], result: Buffer, stream: int) -> list[Instruction]:
    groups = [parts[start : start + _MOST_OPERANDS] for start in range(0, len(parts), _MOST_OPERANDS)]
    return [
        fused_kernels.fold(op, StreamId(0, stream), [result] * bool(n) + group, result)
        for n, group in enumerate(groups)
    ]
