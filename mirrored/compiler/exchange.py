"""Collectives as copies and sums.

Every replica pulls what it needs, and sums always run in the order of the replicas. So all of them end with
the same bits, and no kernel touches another card's memory.
"""

from collections.abc import Callable, Iterator, Sequence

from mirrored.compiler import formula
from mirrored.compiler.graph import REDUCTIONS
from mirrored.compiler.layouts import even_parts
from mirrored.compiler.program import ALIGNMENT, EXCHANGE_STREAM, MAIN_STREAM, Buffer, Instruction, Lane, Slot, aligned

# Up to this size, one round of copies is quicker than two rounds that move fewer bytes.
_ONE_ROUND_BYTES = 1 << 19
# Buckets that travel beside the backward pass take turns on one stream, so they can share an inbox.
_BACKGROUND_INBOX = Slot("mailbox", -1)

NewSlot = Callable[[str], Slot]


def all_reduce(
    buckets: Sequence[Buffer], op: str, background: bool, new_slot: NewSlot
) -> tuple[list[Instruction], Slot]:
    """Reduce one flat buffer a replica. Returns the instructions, and the slot that then holds the result."""
    stream = EXCHANGE_STREAM if background else MAIN_STREAM
    inbox = _BACKGROUND_INBOX if background else new_slot("mailbox")
    instructions: list[Instruction] = []
    if buckets[0].nbytes <= _ONE_ROUND_BYTES:
        slot = new_slot("mailbox")
        for own in buckets:
            instructions += _reduce(buckets, op, Lane(own.replica, stream), inbox, own._replace(slot=slot))
        return instructions, slot
    chunks = _chunks(buckets[0], len(buckets))
    for own, chunk in zip(buckets, chunks, strict=True):
        pieces = [bucket.along(0, chunk) for bucket in buckets]
        instructions += _reduce(pieces, op, Lane(own.replica, stream), inbox, own.along(0, chunk))
    for own in buckets:
        for peer in _peers(own.replica, len(buckets)):
            source, target = buckets[peer].along(0, chunks[peer]), own.along(0, chunks[peer])
            instructions.append(Instruction("copy", Lane(own.replica, stream), (source,), (target,)))
    return instructions, buckets[0].slot


def all_gather(pieces: Sequence[Buffer], results: Sequence[Buffer], new_slot: NewSlot) -> Iterator[Instruction]:
    """Join the replicas' matrices side by side, on every replica."""
    inbox = new_slot("temporary")
    for result in results:
        copies, local = _pull(pieces, Lane(result.replica), inbox)
        yield from copies
        yield from concatenate(local, 1, result)


def concatenate(parts: Sequence[Buffer], axis: int, result: Buffer) -> Iterator[Instruction]:
    start = 0
    for part in parts:
        yield formula.assign(result.along(axis, range(start, start + part.shape[axis])), part)
        start += part.shape[axis]


def _peers(replica: int, count: int) -> list[int]:
    """Each replica starts with its own neighbour, so that they do not all read one card at once."""
    return [(replica + step) % count for step in range(1, count)]


def _chunks(bucket: Buffer, count: int) -> list[range]:
    unit = ALIGNMENT // bucket.itemsize
    return [range(part.start * unit, part.stop * unit) for part in even_parts(bucket.size // unit, count)]


def _pull(pieces: Sequence[Buffer], lane: Lane, inbox: Slot) -> tuple[list[Instruction], list[Buffer]]:
    """Copies that bring the peers' pieces to the lane's replica, and where each piece then is."""
    copies, local, offset = [], list(pieces), 0
    for peer in _peers(lane.replica, len(pieces)):
        local[peer] = pieces[peer]._replace(replica=lane.replica, slot=inbox, offset=offset)
        copies.append(Instruction("copy", lane, (pieces[peer],), (local[peer],)))
        offset += aligned(pieces[peer].nbytes)
    return copies, local


def _reduce(pieces: Sequence[Buffer], op: str, lane: Lane, inbox: Slot, result: Buffer) -> list[Instruction]:
    copies, local = _pull(pieces, lane, inbox)
    return [*copies, formula.fold(REDUCTIONS[op], lane, local, result)]
