"""Collectives within one process as calls to NCCL. Each is one instruction for every replica, listed together.

All work in place, on their only output. "all_reduce" sums it, for every replica or only for its "root". "all_gather"
gives every replica the root's.
"""

from collections.abc import Callable, Iterator, Sequence

from mirrored.compiler import fused_kernels
from mirrored.compiler.exchange.channel import Parts
from mirrored.compiler.exchange.copies import CopyChannel, cut
from mirrored.compiler.exchange.workers import SUMMED
from mirrored.compiler.program import MAIN_STREAM, Buffer, Instruction, Places, Slot, StreamId
from mirrored.devices.interconnect import Topology
from mirrored.graph import dtypes
from mirrored.graph.primitive import PRIMITIVES


class NcclChannel(CopyChannel):
    """Collectives between replicas in one process, through NCCL."""

    def __init__(self, topology: Topology, new_slot: Callable[[str], Slot]) -> None:
        super().__init__(topology, new_slot, "direct", saves_memory=False)

    def reduce(self, buckets: Places, op: str, stream: int, full_bytes: int) -> tuple[list[Instruction], Slot]:
        if op == "sum" and buckets[0].dtype in SUMMED:  # NCCL's maximum may drop a NaN
            return _sums(buckets, None, stream), buckets[0].slot
        inbox, total = self.new_slot("exchange"), self.new_slot("exchange")
        landed = [self._landed(buckets, replica, inbox) for replica in self.ranks]
        folds = [
            fused_kernels.fold(PRIMITIVES[op].joined_by, StreamId(r, stream), own, buckets[r]._replace(slot=total))
            for r, own in enumerate(landed)
        ]
        return [*self._share(list(zip(*landed, strict=True)), 0, stream), *folds], total

    def reduce_scatter(
        self, buckets: Places, parts: Parts, stream: int, sent_as: str | None
    ) -> tuple[list[Instruction], Slot]:
        wide, slot = dtypes.widened(buckets[0].dtype), self.new_slot("temporary")
        instructions, sent = self.converted(buckets, sent_as or wide, stream)
        pieces = cut(sent, parts)
        instructions += [each for owner, places in enumerate(pieces) for each in _sums(places, owner, stream)]
        totals = [Buffer.dense(replica, slot, (len(part),), wide) for replica, part in enumerate(parts)]
        return instructions + [fused_kernels.assign(y, pieces[y.replica][y.replica], stream) for y in totals], slot

    def broadcast(self, places: Places, owner: int) -> list[Instruction]:
        return _broadcast(places, owner, MAIN_STREAM)

    def _share(self, pieces: Sequence[Places], nbytes: int, stream: int) -> Iterator[Instruction]:
        return (each for owner, places in enumerate(pieces) for each in _broadcast(places, owner, stream))


def _sums(places: Places, root: int | None, stream: int) -> list[Instruction]:
    sent = (2 if root is None else 1) * places[0].nbytes * (len(places) - 1) // len(places)  # as round a ring
    attrs = {"root": root, "bytes_sent": sent}
    return [Instruction("all_reduce", StreamId(x.replica, stream), (x,), (x,), attrs) for x in places]


def _broadcast(places: Places, root: int, stream: int) -> list[Instruction]:
    attrs = {"root": root, "bytes_sent": places[0].nbytes * (len(places) - 1) // len(places)}
    return [
        Instruction("all_gather", StreamId(x.replica, stream), (x,) * (x.replica == root), (x,), attrs) for x in places
    ]
