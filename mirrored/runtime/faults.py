"""Reporting bad data from a device that never waits for the host."""

import threading

import numpy as np

from mirrored.graph.elementwise import where
from mirrored.graph.reductions import raise_if_failed
from mirrored.graph.trace import Trace
from mirrored.runtime.storage import Storage


class Faults:
    """A sticky record, on the device, of the first failed `require`. While it is set, steps change no variable."""

    def __init__(self) -> None:
        self._messages: list[str] = []
        self._number = Storage(np.array(-1, np.int32))
        self._value = Storage(np.array(0, np.float64))

    def guard(self, trace: Trace) -> None:
        """Finish a trace so that it records its failed checks, and undoes its writes after any."""
        if not trace.checks:
            return
        written = {storage: trace.versions[storage][0] for storage in trace.assigned()}
        number, value = trace.read(self._number), trace.read(self._value)
        for worst, message in trace.checks:
            if message not in self._messages:
                self._messages.append(message)
            is_first = (number < 0) & (worst > -np.inf)
            number, value = (
                where(is_first, self._messages.index(message), number),
                where(is_first, worst, value),
            )
        trace.write(self._number, number)
        trace.write(self._value, value)
        sound = number < 0
        for storage, old in written.items():
            trace.undo_unless(sound, storage, old)

    def clear(self) -> None:
        self._number.set(np.array(-1, np.int32))

    def take(self) -> str | None:
        """The message of the recorded fault, which is then forgotten. This waits for the device."""
        try:
            self.raise_first()
        except ValueError as error:
            return str(error)
        return None

    def raise_first(self) -> None:
        """Raise the recorded fault as a ValueError, if there is one, and clear it. This waits for the device."""
        if self._messages and (number := int(self._number.get())) >= 0:
            self.clear()
            raise_if_failed(float(self._value.get()), self._messages[number])


class StepOutcome:
    """Whether one run of a step failed. Ask before the next run starts; asking waits for the device."""

    def __init__(self, faults: Faults | None = None) -> None:
        self._faults, self._lock = faults, threading.Lock()
        self._message: str | None = None
        self._is_reported = False

    def raise_if_failed(self) -> None:
        with self._lock:
            if self._faults:
                self._message, self._faults = self._faults.take(), None
        if self._message:
            self._is_reported = True
            raise ValueError(self._message)

    def raise_once(self) -> None:
        """As `raise_if_failed`, unless the failure has been raised already."""
        if not self._is_reported:
            self.raise_if_failed()
