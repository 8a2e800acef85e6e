"""The pinned host memory that every transfer goes through."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mirrored.backends.cuda.driver import Card, Event, PinnedMemory
from mirrored.compiler.program import aligned
from mirrored.graph.tensor import Array

PIECE_BYTES = 16 << 20
_RING_BYTES = 3 * PIECE_BYTES
_MOST_PENDING = 256


class Piece(NamedTuple):
    address: int
    bytes: Array
    start: int  # counted without wrapping round


class _Pending(NamedTuple):
    start: int
    events: Sequence[Event]
    finish: Callable[[], object] | None


class Staging:
    """A ring. A piece comes round again only after the copies that use it."""

    def __init__(self, card: Card) -> None:
        self._memory = PinnedMemory(card, _RING_BYTES)
        self._pending: deque[_Pending] = deque()
        self._end = 0

    def take(self, nbytes: int) -> Piece:
        """At most PIECE_BYTES."""
        start = self._end
        if start % _RING_BYTES + nbytes > _RING_BYTES:
            start += -start % _RING_BYTES
        self._end = start + aligned(nbytes)
        while self._pending and (
            self._pending[0].start < self._end - _RING_BYTES or len(self._pending) > _MOST_PENDING
        ):
            self._retire()
        offset = start % _RING_BYTES
        return Piece(self._memory.address + offset, self._memory.bytes[offset : offset + nbytes], start)

    def hold(self, piece: Piece, events: Sequence[Event], finish: Callable[[], object] | None = None) -> None:
        """Keep the piece until the events have passed, and then call `finish`."""
        self._pending.append(_Pending(piece.start, events, finish))

    def drain(self) -> None:
        while self._pending:
            self._retire()

    def _retire(self) -> None:
        _, events, finish = self._pending[0]
        for event in events:
            event.synchronize()
        if finish:
            finish()
        self._pending.popleft()
