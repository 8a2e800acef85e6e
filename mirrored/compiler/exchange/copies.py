"""Collectives as copies and sums.

Every replica pulls what it needs, through pinned host memory where it has no link to the sender. A total is either
summed once and copied, or summed by everyone in the order of the replicas. So all of them end with the same bits,
and no kernel touches another card's memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from mirrored.compiler import fused_kernels
from mirrored.compiler.exchange import routes
from mirrored.compiler.exchange.channel import Channel, Parts, places_in
from mirrored.compiler.layouts import even_parts
from mirrored.compiler.program import (
    ALIGNMENT,
    EXCHANGE_STREAM,
    HOST,
    MAIN_STREAM,
    STAGING_STREAM,
    Buffer,
    Instruction,
    Places,
    Slot,
    StreamId,
    aligned,
)
from mirrored.devices.interconnect import Topology
from mirrored.devices.links import NO_ACCESS
from mirrored.graph import dtypes
from mirrored.graph.primitive import PRIMITIVES

# Buckets that travel beside the backward pass take turns on one stream, so they can share an inbox.
_BACKGROUND_INBOX = Slot("exchange", -1)
_PIECE_BYTES = 1 << 21
_HOST_RING_BYTES = 1 << 26

_Journey = tuple[Places, routes.Route]


class CopyChannel(Channel):
    """Collectives between replicas in one process. "host" is the direct algorithm on a topology with no links."""

    def __init__(self, topology: Topology, new_slot: Callable[[str], Slot], algorithm: str, saves_memory: bool) -> None:
        super().__init__(topology._ranks, new_slot)
        self.topology, self.algorithm, self.saves_memory = topology, algorithm, saves_memory
        self._host_offsets = [0 for _ in self.ranks]  # where each replica stages next

    def reduce(self, buckets: Places, op: str, stream: int, full_bytes: int) -> tuple[list[Instruction], Slot]:
        """The algorithm is chosen by the size in full precision, so that a narrower dtype always sends less."""
        algorithm, inbox = self._algorithm_for(full_bytes), self._inbox(stream)
        if algorithm == "direct" and full_bytes <= routes.ONE_ROUND_BYTES:
            slot = self.new_slot("exchange")
            sums = [(buckets, own._replace(slot=slot)) for own in buckets]
            return self._sum(sums, op, stream, inbox), slot
        chunks = _chunks(buckets[0], 1 if algorithm == "tree" else len(buckets))
        journeys = self._journeys(cut(buckets, chunks), algorithm)
        return [*self._collect(journeys, op, stream, inbox), *self._spread(journeys, stream)], buckets[0].slot

    def reduce_scatter(
        self, buckets: Places, parts: Parts, stream: int, sent_as: str | None
    ) -> tuple[list[Instruction], Slot]:
        """With "direct", 16-bit values are sent as they are: each goes straight to where it is summed."""
        own, wide, inbox = buckets[0].dtype, dtypes.widened(buckets[0].dtype), self._inbox(stream)
        algorithm = self._algorithm_for(buckets[0]._replace(dtype=wide).nbytes)
        instructions, sent = self.converted(buckets, sent_as or (own if algorithm == "direct" else wide), stream)
        pieces, slot = cut(sent, parts), self.new_slot("temporary")
        totals = [Buffer.dense(replica, slot, (len(part),), wide) for replica, part in enumerate(parts)]
        if algorithm == "direct":
            return instructions + self._sum(list(zip(pieces, totals, strict=True)), "sum", stream, inbox), slot
        journeys = self._journeys(pieces, algorithm)
        # Routes along one tree meet at its forks, where a replica would have two sums to make in a round.
        for turn in [[journey] for journey in journeys] if algorithm == "tree" else [journeys]:
            instructions += self._collect(turn, "sum", stream, inbox)
        if sent[0].dtype == wide and not self.saves_memory:
            return instructions, sent[0].slot
        return instructions + [fused_kernels.assign(y, pieces[y.replica][y.replica], stream) for y in totals], slot

    def gather(
        self, pieces: Places, results: Places, widths: Sequence[int], stream: int
    ) -> tuple[list[Instruction], Sequence[Places]]:
        inbox, landed = self.new_slot("temporary"), []
        for result in results:
            local = self._landed(pieces, result.replica, inbox)
            if result.shape[0] == 1:  # the others' pieces can land where they belong
                places = list(places_in(result, 1, pieces))
                local = [x if x.replica == result.replica else place for x, place in zip(pieces, places, strict=True)]
            landed.append(local)
        return list(self._share(list(zip(*landed, strict=True)), results[0].nbytes, stream)), landed

    def gather_in_place(self, places: Places, parts: Parts, stream: int) -> list[Instruction]:
        return list(self._share(cut(places, parts), places[0].nbytes, stream))

    def broadcast(self, places: Places, owner: int) -> list[Instruction]:
        route = routes.route(self._algorithm_for(places[0].nbytes), self.topology, owner)
        return list(self._spread([(places, route)], MAIN_STREAM))

    def _share(self, pieces: Sequence[Places], nbytes: int, stream: int) -> Iterator[Instruction]:
        """Send each replica's piece to all the others. The pieces make `nbytes` in all."""
        return self._spread(self._journeys(pieces, self._algorithm_for(nbytes)), stream)

    def _algorithm_for(self, nbytes: int) -> str:
        return routes.choose(self.topology, nbytes) if self.algorithm in ("auto", "host", "nccl") else self.algorithm

    def _journeys(self, pieces: Sequence[Places], algorithm: str) -> list[_Journey]:
        """Pair each piece with its route. Piece n starts from replica n."""
        return [(places, routes.route(algorithm, self.topology, owner)) for owner, places in enumerate(pieces)]

    def _inbox(self, stream: int) -> Slot:
        """The slot in which a replica receives the others' data."""
        return _BACKGROUND_INBOX if stream == EXCHANGE_STREAM else self.new_slot("exchange")

    def _collect(self, journeys: Sequence[_Journey], op: str, stream: int, inbox: Slot) -> Iterator[Instruction]:
        """Reduce by running each route backwards, so that its start ends up with the total."""
        for hops in reversed(list(_rounds(journeys))):
            operands: dict[Buffer, list[Buffer]] = defaultdict(list)
            for nearer, further in hops:
                operands[nearer].append(further)
            yield from self._sum([(sorted([own, *rest]), own) for own, rest in operands.items()], op, stream, inbox)

    def _spread(self, journeys: Sequence[_Journey], stream: int) -> Iterator[Instruction]:
        """Broadcast each piece along its route."""
        for hops in _rounds(journeys):
            staging, copies = self._copies(hops, stream)
            yield from staging
            yield from (copy for replica in self.ranks for copy in copies[replica])

    def _sum(self, sums: list[tuple[Places, Buffer]], op: str, stream: int, inbox: Slot) -> list[Instruction]:
        """One round of a reduction, in which each replica pulls the operands of at most one result and joins them."""
        landed = [self._landed(operands, result.replica, inbox) for operands, result in sums]
        hops = [hop for (far, _), near in zip(sums, landed, strict=True) for hop in zip(far, near, strict=True)]
        instructions, copies = self._copies([(far, near) for far, near in hops if far != near], stream)
        for (_, result), local in zip(sums, landed, strict=True):
            stream_id = StreamId(result.replica, stream)
            instructions += [
                *copies[result.replica],
                fused_kernels.fold(PRIMITIVES[op].joined_by, stream_id, local, result),
            ]
        return instructions

    def _landed(self, pieces: Places, replica: int, inbox: Slot) -> list[Buffer]:
        """Where each piece is once the replica has pulled it."""
        local, offset = list(pieces), 0
        for number, piece in sorted(enumerate(pieces), key=lambda each: self._turn(each[1].replica, replica)):
            if piece.replica != replica:
                local[number] = piece._replace(replica=replica, slot=inbox, offset=offset)
                offset += aligned(piece.nbytes)
        return local

    def _turn(self, sender: int, receiver: int) -> int:
        """The order in which to pull. Each replica starts with its neighbour, so not all read one card at once."""
        return (sender - receiver) % len(self.ranks)

    def _copies(
        self, hops: list[tuple[Buffer, Buffer]], stream: int
    ) -> tuple[list[Instruction], dict[int, list[Instruction]]]:
        """One round's copies to the host, each made once for all its readers, and then each receiver's copies."""
        staged: dict[Buffer, Buffer] = {}
        copies = defaultdict(list)
        if self.saves_memory:  # the readers of earlier rounds are listed already, so the staging area can be a ring
            self._host_offsets = [0 if offset > _HOST_RING_BYTES else offset for offset in self._host_offsets]
        for source, target in sorted(hops, key=lambda hop: self._turn(hop[0].replica, hop[1].replica)):
            if self.topology.links[source.replica][target.replica] != NO_ACCESS:
                copies[target.replica].append(_copy(source, target, stream))
                continue
            if source not in staged:
                staged[source] = self._staging_place(source)
            copies[target.replica] += _copies_in_pieces(staged[source], target, stream)
        outward = STAGING_STREAM if stream == EXCHANGE_STREAM else stream
        return [i for source, target in staged.items() for i in _copies_in_pieces(source, target, outward)], copies

    def _staging_place(self, source: Buffer) -> Buffer:
        replica, offset = source.replica, self._host_offsets[source.replica]
        self._host_offsets[replica] += aligned(source.nbytes)
        self.host_bytes[replica] = max(self.host_bytes[replica], self._host_offsets[replica])
        return source._replace(slot=HOST, offset=offset)


def cut(places: Places, parts: Parts) -> list[Places]:
    """Cut each replica's flat buffer into these parts. Returns the places of each part."""
    return [[place.along(0, part) for place in places] for part in parts]


def _copy(source: Buffer, target: Buffer, stream: int) -> Instruction:
    return Instruction("copy", StreamId(target.replica, stream), (source,), (target,))


def _copies_in_pieces(source: Buffer, target: Buffer, stream: int) -> Iterator[Instruction]:
    """A copy in pieces. PCIe is full duplex, so one piece can leave the host while the next arrives there."""
    source, target = (x._replace(shape=(x.size,), strides=(1,)) for x in (source, target))
    for piece in _chunks(source, -(-source.nbytes // _PIECE_BYTES) or 1):
        yield _copy(source.along(0, piece), target.along(0, piece), stream)


def _rounds(journeys: Sequence[_Journey]) -> Iterator[list[tuple[Buffer, Buffer]]]:
    """The hops of all the routes, round by round."""
    each = [[[(places[a], places[b]) for a, b in hops] for hops in route] for places, route in journeys]
    return ([hop for hops in together if hops for hop in hops] for together in zip_longest(*each))


def _chunks(bucket: Buffer, count: int) -> list[range]:
    unit = ALIGNMENT // bucket.itemsize
    parts = even_parts(aligned(bucket.nbytes) // ALIGNMENT, count)
    return [range(bucket.size)[part.start * unit : part.stop * unit] for part in parts]
