"""The chief accesses a file before the other workers, and never waits for them."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mirrored.cluster.messages import digest
from mirrored.cluster.transport import Note, Transport, nap

_ARRIVED = 0  # in a note, in place of a file's digest


class ChiefFirst:
    """Orders file accesses by notes from the chief, one for each access. A note is valid until the next barrier."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._is_chief = transport, transport.rank == 0
        self._barriers = 0  # how many have been passed
        self._announced = -1  # the last barrier at which the chief has said that it is waiting
        self._notes: Counter[Note] = Counter()

    @contextmanager
    def take(self, action: str, path: Path) -> Iterator[None]:
        """A block in which to access the file. Other workers enter it only after the chief has left its own."""
        note = self._barriers, digest(action, os.fspath(path))
        if not self._is_chief:
            self._transport.wait(lambda: self._has_come(note), f"to {action} {path}", idle=nap)
        try:
            yield
        except FileNotFoundError as error:
            if not self._is_chief:
                error.add_note("Only the chief writes files, so use a folder that every worker sees.")
            raise
        finally:
            if self._is_chief:
                self._transport.post(note)

    def idle(self) -> None:
        """Poll during a long wait at a barrier. The chief then releases workers that wait for a file it has skipped."""
        if self._is_chief and self._announced < self._barriers:
            self._announced = self._barriers
            self._transport.post((self._barriers, _ARRIVED))
        nap()

    def after_barrier(self) -> None:
        self._barriers += 1
        if not self._is_chief:
            self._read_notes()

    def _has_come(self, note: Note) -> bool:
        self._read_notes()
        if self._notes[note]:
            self._notes[note] -= 1
            return True
        return bool(self._notes[self._barriers, _ARRIVED])

    def _read_notes(self) -> None:
        self._notes.update(self._transport.notes())
        for note in [note for note in self._notes if note[0] < self._barriers]:
            del self._notes[note]
