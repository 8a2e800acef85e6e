"""Collectives as copies and sums.

Every replica pulls what it needs, through pinned host memory where it has no link to the sender. A total is either
summed once and copied, or summed by everyone in the order of the replicas. So all of them end with the same bits,
and no kernel touches another card's memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, zip_longest

from mirrored.compiler import formula, routes
from mirrored.compiler.layouts import even_parts
from mirrored.compiler.program import (
    ALIGNMENT,
    EXCHANGE_STREAM,
    HOST,
    MAIN_STREAM,
    STAGING_STREAM,
    Buffer,
    Instruction,
    Lane,
    Slot,
    aligned,
)
from mirrored.devices.interconnect import Topology
from mirrored.devices.links import NO_ACCESS
from mirrored.graph import dtypes
from mirrored.graph.primitive import PRIMITIVES

# Buckets that travel beside the backward pass take turns on one stream, so they can share an inbox.
_BACKGROUND_INBOX = Slot("mailbox", -1)
_PIECE_BYTES = 1 << 21
_HOST_RING_BYTES = 1 << 26

_Places = Sequence[Buffer]  # where one piece of data lies, or is to lie, on each replica
_Parts = Sequence[range]  # of a flat buffer, one for each replica
_Journey = tuple[_Places, routes.Route]


class Collectives:
    """Those of one program. "host" is the direct algorithm on a topology with no links.

    With `saves_memory`, buffers are free again soon after an exchange, even if that may make a replica wait.
    """

    def __init__(
        self, topology: Topology, algorithm: str, new_slot: Callable[[str], Slot], saves_memory: bool = False
    ) -> None:
        self.topology, self.algorithm, self.new_slot = topology, algorithm, new_slot
        self.replicas = range(len(topology.names))
        self.saves_memory = saves_memory
        self.host_bytes = [0 for _ in self.replicas]
        self._host_offsets = [0 for _ in self.replicas]  # where each replica stages next

    def all_reduce(
        self, buckets: _Places, op: str, background: bool = False, sent_as: str | None = None
    ) -> tuple[list[Instruction], Slot]:
        """Reduce one flat buffer a replica. Returns the instructions, and the slot that then holds the result."""
        stream, inbox = self._stream_and_inbox(background)
        if not sent_as:
            return self._reduce(buckets, op, stream, inbox, buckets[0].nbytes)
        before, narrow = self._converted(buckets, sent_as, stream)
        instructions, slot = self._reduce(narrow, op, stream, inbox, buckets[0].nbytes)
        after = [formula.assign(b, n._replace(slot=slot), stream) for n, b in zip(narrow, buckets, strict=True)]
        return [*before, *instructions, *after], buckets[0].slot

    def reduce_scatter(
        self, buckets: _Places, parts: _Parts, background: bool, sent_as: str | None
    ) -> tuple[list[Instruction], Slot]:
        """Give each replica its own part of the sum, never in half precision: in its place, or alone in a temporary.

        Halves that go straight to where they are summed lose nothing by travelling as they are.
        """
        stream, inbox = self._stream_and_inbox(background)
        own, wide = buckets[0].dtype, dtypes.widened(buckets[0].dtype)
        algorithm = self._algorithm_for(buckets[0]._replace(dtype=wide).nbytes)
        instructions, sent = self._converted(buckets, sent_as or (own if algorithm == "direct" else wide), stream)
        pieces, slot = _cut(sent, parts), self.new_slot("temporary")
        totals = [Buffer.dense(replica, slot, (len(part),), wide) for replica, part in enumerate(parts)]
        if algorithm == "direct":
            return instructions + self._sum(list(zip(pieces, totals, strict=True)), "sum", stream, inbox), slot
        journeys = self._journeys(pieces, algorithm)
        # Journeys along one tree meet at its forks, where a replica would have two sums to make in a round.
        for turn in [[journey] for journey in journeys] if algorithm == "tree" else [journeys]:
            instructions += self._collect(turn, "sum", stream, inbox)
        if sent[0].dtype == wide and not self.saves_memory:
            return instructions, sent[0].slot
        return instructions + [formula.assign(y, pieces[y.replica][y.replica], stream) for y in totals], slot

    def all_gather(self, pieces: _Places, results: _Places, background: bool = False) -> list[Instruction]:
        """Join the replicas' matrices side by side, on every replica."""
        stream = EXCHANGE_STREAM if background else MAIN_STREAM
        inbox, landed, joins = self.new_slot("temporary"), [], list[Instruction]()
        for result in results:
            local = self._landed(pieces, result.replica, inbox)
            if result.shape[0] == 1:  # the others' pieces can land where they belong
                places = list(_places_in(result, 1, pieces))
                local = [x if x.replica == result.replica else place for x, place in zip(pieces, places, strict=True)]
            landed.append(local)
            joins += concatenate(local, 1, result, stream)
        journeys = self._journeys(list(zip(*landed, strict=True)), self._algorithm_for(results[0].nbytes))
        return [*self._spread(journeys, stream), *joins]

    def complete(self, places: _Places, parts: _Parts) -> list[Instruction]:
        """Each replica has its own part of a flat buffer, and gets the others beside it, in the background."""
        journeys = self._journeys(_cut(places, parts), self._algorithm_for(places[0].nbytes))
        return list(self._spread(journeys, EXCHANGE_STREAM))

    def broadcast(self, places: _Places, owner: int) -> list[Instruction]:
        route = routes.route(self._algorithm_for(places[0].nbytes), self.topology, owner)
        return list(self._spread([(places, route)], MAIN_STREAM))

    def _algorithm_for(self, nbytes: int) -> str:
        return routes.choose(self.topology, nbytes) if self.algorithm in ("auto", "host") else self.algorithm

    def _journeys(self, pieces: Sequence[_Places], algorithm: str) -> list[_Journey]:
        """The first piece starts from the first replica, and so on."""
        return [(places, routes.route(algorithm, self.topology, owner)) for owner, places in enumerate(pieces)]

    def _stream_and_inbox(self, background: bool) -> tuple[int, Slot]:
        return (EXCHANGE_STREAM, _BACKGROUND_INBOX) if background else (MAIN_STREAM, self.new_slot("mailbox"))

    def _converted(self, buckets: _Places, dtype: str, stream: int) -> tuple[list[Instruction], _Places]:
        if buckets[0].dtype == dtype:
            return [], buckets
        slot = self.new_slot("mailbox")
        copies = [bucket._replace(slot=slot, dtype=dtype) for bucket in buckets]
        return [formula.assign(*pair, stream) for pair in zip(copies, buckets, strict=True)], copies

    def _reduce(
        self, buckets: _Places, op: str, stream: int, inbox: Slot, full_bytes: int
    ) -> tuple[list[Instruction], Slot]:
        """The way is chosen for the size in full precision, so that a narrower dtype always sends less."""
        algorithm = self._algorithm_for(full_bytes)
        if algorithm == "direct" and full_bytes <= routes.ONE_ROUND_BYTES:
            slot = self.new_slot("mailbox")
            sums = [(buckets, own._replace(slot=slot)) for own in buckets]
            return self._sum(sums, op, stream, inbox), slot
        chunks = _chunks(buckets[0], 1 if algorithm == "tree" else len(buckets))
        journeys = self._journeys(_cut(buckets, chunks), algorithm)
        return [*self._collect(journeys, op, stream, inbox), *self._spread(journeys, stream)], buckets[0].slot

    def _collect(self, journeys: Sequence[_Journey], op: str, stream: int, inbox: Slot) -> Iterator[Instruction]:
        """Each route backwards, so that its start ends up with the total."""
        for hops in reversed(list(_rounds(journeys))):
            operands: dict[Buffer, list[Buffer]] = defaultdict(list)
            for nearer, further in hops:
                operands[nearer].append(further)
            yield from self._sum([(sorted([own, *rest]), own) for own, rest in operands.items()], op, stream, inbox)

    def _spread(self, journeys: Sequence[_Journey], stream: int) -> Iterator[Instruction]:
        for hops in _rounds(journeys):
            staging, copies = self._copies(hops, stream)
            yield from staging
            yield from (copy for replica in self.replicas for copy in copies[replica])

    def _sum(self, sums: list[tuple[_Places, Buffer]], op: str, stream: int, inbox: Slot) -> list[Instruction]:
        """One round, in which a replica makes at most one result, from operands that lie anywhere."""
        landed = [self._landed(operands, result.replica, inbox) for operands, result in sums]
        hops = [hop for (far, _), near in zip(sums, landed, strict=True) for hop in zip(far, near, strict=True)]
        instructions, copies = self._copies([(far, near) for far, near in hops if far != near], stream)
        for (_, result), local in zip(sums, landed, strict=True):
            lane = Lane(result.replica, stream)
            instructions += [*copies[result.replica], formula.fold(PRIMITIVES[op].joined_by, lane, local, result)]
        return instructions

    def _landed(self, pieces: _Places, replica: int, inbox: Slot) -> list[Buffer]:
        """Where each piece is once the replica has pulled it."""
        local, offset = list(pieces), 0
        for number, piece in sorted(enumerate(pieces), key=lambda each: self._turn(each[1].replica, replica)):
            if piece.replica != replica:
                local[number] = piece._replace(replica=replica, slot=inbox, offset=offset)
                offset += aligned(piece.nbytes)
        return local

    def _turn(self, sender: int, receiver: int) -> int:
        """Each replica starts with its own neighbour, so that they do not all read one card at once."""
        return (sender - receiver) % len(self.replicas)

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


def concatenate(parts: _Places, axis: int, result: Buffer, stream: int = MAIN_STREAM) -> Iterator[Instruction]:
    """Copies of the parts that are not in their places yet."""
    pairs = zip(parts, _places_in(result, axis, parts), strict=True)
    return (formula.assign(place, part, stream) for part, place in pairs if not part.is_at(place))


def _places_in(result: Buffer, axis: int, parts: _Places) -> Iterator[Buffer]:
    for part, stop in zip(parts, accumulate(part.shape[axis] for part in parts), strict=True):
        yield result.along(axis, range(stop - part.shape[axis], stop))


def _cut(places: _Places, parts: _Parts) -> list[_Places]:
    return [[place.along(0, part) for place in places] for part in parts]


def _copy(source: Buffer, target: Buffer, stream: int) -> Instruction:
    return Instruction("copy", Lane(target.replica, stream), (source,), (target,))


def _copies_in_pieces(source: Buffer, target: Buffer, stream: int) -> Iterator[Instruction]:
    """The bus carries data both ways at once, so one piece can come in while the next goes out."""
    source, target = (x._replace(shape=(x.size,), strides=(1,)) for x in (source, target))
    for piece in _chunks(source, -(-source.nbytes // _PIECE_BYTES) or 1):
        yield _copy(source.along(0, piece), target.along(0, piece), stream)


def _rounds(journeys: Sequence[_Journey]) -> Iterator[list[tuple[Buffer, Buffer]]]:
    """The journeys side by side."""
    each = [[[(places[a], places[b]) for a, b in hops] for hops in route] for places, route in journeys]
    return ([hop for hops in together if hops for hop in hops] for together in zip_longest(*each))


def _chunks(bucket: Buffer, count: int) -> list[range]:
    unit = ALIGNMENT // bucket.itemsize
    parts = even_parts(aligned(bucket.nbytes) // ALIGNMENT, count)
    return [range(bucket.size)[part.start * unit : part.stop * unit] for part in parts]
