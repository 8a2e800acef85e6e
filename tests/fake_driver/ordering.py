"""Happens-before, by vector clocks. Two pieces of work race if they share a byte that one writes, in no sure order.

CUDA orders the work of one stream, work that was queued after the host saw other work finish, and whatever follows a
wait for an event. All the host's threads count as one, since their own locks are not seen here.
"""

from collections import defaultdict
from typing import NamedTuple


class Access(NamedTuple):
    """Bytes of one allocation, by their addresses."""

    allocation: int  # its serial number, since addresses come round again
    start: int
    stop: int
    writes: bool


class _Use(NamedTuple):
    access: Access
    stream: int
    tick: int
    what: str


def _advance(clock, other):
    clock.update({stream: tick for stream, tick in other.items() if tick > clock.get(stream, 0)})


class Order:
    """Of the work that really runs, or of that inside one graph. It adds what is wrong to `races`.

    A clock says, for each stream, how much of its work is sure to have finished.
    """

    def __init__(self, races):
        self.races = races
        self.host = {}
        self.clocks = defaultdict(dict)  # by stream or event
        self._uses = defaultdict(list)  # by allocation

    def record(self, event, stream):
        self.clocks[event] = dict(self.clocks[stream])

    def wait(self, stream, event):
        _advance(self.clocks[stream], self.clocks[event])

    def synchronize(self, handle):
        """The host has seen a stream or an event finish."""
        _advance(self.host, self.clocks[handle])

    def run(self, stream, what, accesses):
        clock = self.clocks[stream]
        _advance(clock, self.host)
        clock[stream] = clock.get(stream, 0) + 1
        for access in accesses:
            self._check(access, what, clock)
        for access in accesses:
            uses = self._uses[access.allocation]
            uses[:] = [use for use in uses if not self._is_redundant(use, access, clock)]
            uses.append(_Use(access, stream, clock[stream], what))

    def on_host(self, what, access, after=()):
        """The host touches memory, once the streams `after` have finished."""
        clock = dict(self.host)
        for stream in after:
            _advance(clock, self.clocks[stream])
        self._check(access, what, clock)

    def forget(self, allocation):
        self._uses.pop(allocation, None)

    def unjoined(self, origin):
        """The streams that have work which `origin` does not wait for."""
        known = self.clocks[origin]
        return [stream for stream, clock in list(self.clocks.items()) if clock.get(stream, 0) > known.get(stream, 0)]

    def _check(self, access, what, clock):
        for other, stream, tick, other_what in self._uses[access.allocation]:
            overlaps = other.start < access.stop and access.start < other.stop
            if overlaps and (access.writes or other.writes) and tick > clock.get(stream, 0):
                self.races.append(f"{what} does not wait for {other_what} on stream {stream}")

    def _is_redundant(self, use, later, clock):
        """Whether nothing could race with `use` from now on without racing with the `later` access too."""
        covered = later.start <= use.access.start and use.access.stop <= later.stop
        is_hidden = covered and later.writes >= use.access.writes and use.tick <= clock.get(use.stream, 0)
        return is_hidden or use.tick <= self.host.get(use.stream, 0)


def merged(accesses):
    """The same bytes in as few accesses as will cover them."""
    result = []
    for access in sorted(set(accesses), key=lambda a: (a.allocation, a.writes, a.start)):
        last = result[-1] if result else None
        if last and (last.allocation, last.writes) == (access.allocation, access.writes) and access.start <= last.stop:
            result[-1] = last._replace(stop=max(last.stop, access.stop))
        else:
            result.append(access)
    return result
