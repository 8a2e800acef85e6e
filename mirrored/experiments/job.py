"""One submitted call."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from mirrored.devices.device import Device


class JobError(RuntimeError):
    """A job's process crashed or was killed, or its exception could not be passed back as it was."""


@dataclass
class Record:
    """What a pool remembers of a job. It leaves out the result, so that the pool does not keep that alive."""

    name: str
    devices: tuple[Device, ...] = ()
    worker: int = 0
    started: float | None = None
    finished: float | None = None
    outcome: str = "running"  # or "done", "failed", "crashed" or "killed"

    @property
    def place(self) -> str:
        return ",".join(device.name for device in self.devices)


class Job(Future[Any]):
    """The `Future` that `Pool.submit` returns. It also tells where and when the job ran, and can kill it."""

    def __init__(self, record: Record, kill: Callable[["Job"], None]) -> None:
        super().__init__()
        self._record, self._kill = record, kill

    @property
    def name(self) -> str:
        """The function's name and the job's number, as in the display and the timeline."""
        return self._record.name

    @property
    def devices(self) -> tuple[Device, ...]:
        """The job's devices, as the parent process names them. Empty until the job starts."""
        return self._record.devices

    @property
    def started(self) -> float | None:
        """When the job started, on the clock of `time.time()`, or None if it has not."""
        return self._record.started

    @property
    def finished(self) -> float | None:
        """When the job ended, on the clock of `time.time()`, or None if it has not."""
        return self._record.finished

    def is_alive(self) -> bool:
        """Whether the job is waiting or running."""
        return not self.done()

    def kill(self) -> None:
        """Cancel the job if it is waiting, or else end its process, after which `result` raises JobError."""
        if not self.cancel():
            self._kill(self)
            self.exception()
