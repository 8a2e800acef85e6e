"""Collectives as copies and sums.

Every replica pulls what it needs, through pinned host memory where it has no link to the sender. A total is either
summed once and copied, or summed by everyone in the order of the replicas. So all of them end with the same bits,
and no kernel touches another card's memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from mirrored.compiler import formula, routes
from mirrored.compiler.graph import REDUCTIONS
from mirrored.compiler.layouts import even_parts
from mirrored.compiler.program import (
    ALIGNMENT,
    EXCHANGE_STREAM,
    HOST,
    MAIN_STREAM,
    Buffer,
    Instruction,
    Lane,
    Slot,
    aligned,
)
from mirrored.devices.links import NO_ACCESS, Topology

# Buckets that travel beside the backward pass take turns on one stream, so they can share an inbox.
_BACKGROUND_INBOX = Slot("mailbox", -1)

_Places = Sequence[Buffer]  # where one piece of data lies, or is to lie, on each replica
_Journey = tuple[_Places, routes.Route]


class Collectives:
    """Those of one program. "host" is the direct algorithm on a topology with no links."""

    def __init__(self, topology: Topology, algorithm: str, new_slot: Callable[[str], Slot]) -> None:
        self.topology, self.algorithm, self.new_slot = topology, algorithm, new_slot
        self.replicas = range(len(topology.names))
        self.host_bytes = [0 for _ in self.replicas]

    def all_reduce(
        self, buckets: _Places, op: str, background: bool = False, sent_as: str | None = None
    ) -> tuple[list[Instruction], Slot]:
        """Reduce one flat buffer a replica. Returns the instructions, and the slot that then holds the result."""
        stream = EXCHANGE_STREAM if background else MAIN_STREAM
        inbox = _BACKGROUND_INBOX if background else self.new_slot("mailbox")
        if not sent_as:
            return self._reduce(buckets, op, stream, inbox, buckets[0].nbytes)
        slot = self.new_slot("mailbox")
        narrow = [bucket._replace(slot=slot, dtype=sent_as) for bucket in buckets]
        instructions, slot = self._reduce(narrow, op, stream, inbox, buckets[0].nbytes)
        before = [formula.assign(n, b, stream) for n, b in zip(narrow, buckets, strict=True)]
        after = [formula.assign(b, n._replace(slot=slot), stream) for n, b in zip(narrow, buckets, strict=True)]
        return [*before, *instructions, *after], buckets[0].slot

    def all_gather(self, pieces: _Places, results: _Places) -> list[Instruction]:
        """Join the replicas' matrices side by side, on every replica."""
        inbox, algorithm = self.new_slot("temporary"), self._algorithm_for(results[0].nbytes)
        landed = [self._landed(pieces, replica, inbox) for replica in self.replicas]
        journeys = [
            ([local[owner] for local in landed], routes.route(algorithm, self.topology, owner))
            for owner in self.replicas
        ]
        joins = [i for local, result in zip(landed, results, strict=True) for i in concatenate(local, 1, result)]
        return [*self._spread(journeys, MAIN_STREAM), *joins]

    def broadcast(self, places: _Places, owner: int) -> list[Instruction]:
        route = routes.route(self._algorithm_for(places[0].nbytes), self.topology, owner)
        return list(self._spread([(places, route)], MAIN_STREAM))

    def _algorithm_for(self, nbytes: int) -> str:
        return routes.choose(self.topology, nbytes) if self.algorithm in ("auto", "host") else self.algorithm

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
        journeys = [
            ([bucket.along(0, chunk) for bucket in buckets], routes.route(algorithm, self.topology, owner))
            for owner, chunk in enumerate(chunks)
        ]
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
            instructions += [*copies[result.replica], formula.fold(REDUCTIONS[op], lane, local, result)]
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
        for source, target in sorted(hops, key=lambda hop: self._turn(hop[0].replica, hop[1].replica)):
            is_linked = self.topology.links[source.replica][target.replica] != NO_ACCESS
            if not is_linked and source not in staged:
                staged[source] = source._replace(slot=HOST, offset=self.host_bytes[source.replica])
                self.host_bytes[source.replica] += aligned(source.nbytes)
            copies[target.replica].append(_copy(source if is_linked else staged[source], target, stream))
        return [_copy(source, target, stream) for source, target in staged.items()], copies


def concatenate(parts: Sequence[Buffer], axis: int, result: Buffer) -> Iterator[Instruction]:
    start = 0
    for part in parts:
        yield formula.assign(result.along(axis, range(start, start + part.shape[axis])), part)
        start += part.shape[axis]


def _copy(source: Buffer, target: Buffer, stream: int) -> Instruction:
    return Instruction("copy", Lane(target.replica, stream), (source,), (target,))


def _rounds(journeys: Sequence[_Journey]) -> Iterator[list[tuple[Buffer, Buffer]]]:
    """The journeys side by side."""
    each = [[[(places[a], places[b]) for a, b in hops] for hops in route] for places, route in journeys]
    return ([hop for hops in together if hops for hop in hops] for together in zip_longest(*each))


def _chunks(bucket: Buffer, count: int) -> list[range]:
    unit = ALIGNMENT // bucket.itemsize
    parts = even_parts(aligned(bucket.nbytes) // ALIGNMENT, count)
    return [range(bucket.size)[part.start * unit : part.stop * unit] for part in parts]
