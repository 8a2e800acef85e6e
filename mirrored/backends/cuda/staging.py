"""The pinned host memory that every transfer goes through."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from mirrored.backends.cuda.driver import Context, Event, PinnedMemory
from mirrored.compiler.program import aligned
from mirrored.graph.tensor import Array

PINNED_CHUNK_BYTES = 16 << 20
_RING_BYTES = 3 * PINNED_CHUNK_BYTES
_MOST_GROWTH = 5
_MOST_PENDING = 256


class PinnedChunk(NamedTuple):
    address: int
    bytes: Array
    start: int  # counted without wrapping round


class _Pending(NamedTuple):
    start: int
    events: Sequence[Event]
    finish: Callable[[], object] | None


class _Unsent(NamedTuple):
    start: int
    send: Callable[[], Sequence[Event]]
    events: list[Event]


class StagingRing:
    """A ring buffer of pinned memory. A chunk is reused only after the copies that use it have finished."""

    def __init__(self, context: Context) -> None:
        self._context, self._memory = context, PinnedMemory(context, _RING_BYTES)
        self._pending: deque[_Pending] = deque()
        self._unsent: deque[_Unsent] = deque()
        self._end = 0

    def reserve(self, nbytes: int) -> None:
        """Grow, within a limit, until this many bytes can be in flight without waiting for each other."""
        size = min(aligned(nbytes) + _RING_BYTES // 3, _MOST_GROWTH * _RING_BYTES)  # wrapping round wastes a chunk
        if min(nbytes, size) > self._memory.nbytes:
            self.drain()
            with suppress(MemoryError):  # the ring that there is only takes longer
                self._memory = PinnedMemory(self._context, size)

    def take(self, nbytes: int) -> PinnedChunk:
        """The next chunk, of at most PINNED_CHUNK_BYTES. This waits if its memory is still in use."""
        start, size = self._end, self._memory.nbytes
        if start % size + nbytes > size:
            start += -start % size
        self._end = start + aligned(nbytes)
        while self._pending and (self._pending[0].start < self._end - size or len(self._pending) > _MOST_PENDING):
            self._retire()
        offset = start % size
        return PinnedChunk(self._memory.address + offset, self._memory.bytes[offset : offset + nbytes], start)

    def hold(self, chunk: PinnedChunk, events: Sequence[Event], finish: Callable[[], object] | None = None) -> None:
        """Keep the chunk until the events have passed, and then call `finish`."""
        self._pending.append(_Pending(chunk.start, events, finish))

    def send_later(self, chunk: PinnedChunk, send: Callable[[], Sequence[Event]]) -> Callable[[], Sequence[Event]]:
        """Keep a chunk that is still being filled. Returns a function that sends it, and gives its copies' events.

        Chunks are sent once each and in order, and sooner if their memory is needed.
        """
        events: list[Event] = []
        self.hold(chunk, events)
        self._unsent.append(_Unsent(chunk.start, send, events))

        def sent() -> Sequence[Event]:
            self._send_up_to(chunk.start)
            return events

        return sent

    def _send_up_to(self, start: int) -> None:
        while self._unsent and (first := self._unsent[0]).start <= start:
            first.events.extend(first.send())
            self._unsent.popleft()

    def drain(self) -> None:
        """Send every chunk that is waiting, and wait for all the copies."""
        while self._pending:
            self._retire()

    def _retire(self) -> None:
        start, events, finish = self._pending[0]
        self._send_up_to(start)
        for event in events:
            event.synchronize()
        if finish:
            finish()
        self._pending.popleft()
