"""What passes between a pool and its workers."""

import io
import marshal
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

from mirrored.experiments.job import JobError
from mirrored.experiments.sharing import Segment, View, segment_of


class Request(NamedTuple):
    """A call, as it stood when it was submitted."""

    call: bytes
    segments: list[Segment]
    folder: str
    path: list[str]

    @staticmethod
    def of(call: Callable[[], Any]) -> "Request":
        pickler = _CallPickler(file := io.BytesIO())
        pickler.dump(call)
        return Request(file.getvalue(), pickler.segments, os.getcwd(), list(sys.path))

    def send(self, connection: Connection, pid: int) -> None:
        connection.send((len(self.segments), self.folder, self.path))
        connection.send_bytes(self.call)
        for segment in self.segments:
            reduction.send_handle(connection, segment.descriptor, pid)

    @staticmethod
    def receive(connection: Connection) -> "Request | None":
        """Read the next request, or None if the pool is shutting down."""
        if (header := connection.recv()) is None:
            return None
        count, folder, path = header
        call = connection.recv_bytes()
        return Request(call, [Segment.of(reduction.recv_handle(connection)) for _ in range(count)], folder, path)

    def load(self) -> Callable[[], Any]:
        return _CallUnpickler(self).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Pickle code with `marshal`, to keep the file name that tracebacks need and some cloudpickle versions drop."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _CallPickler(_Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.segments: list[Segment] = []

    def persistent_id(self, value: Any) -> tuple[int, View] | None:
        if (segment := segment_of(value)) is None:
            return None
        if segment not in self.segments:
            self.segments.append(segment)
        return self.segments.index(segment), View.of(value, segment)


class _CallUnpickler(pickle.Unpickler):
    def __init__(self, request: Request) -> None:
        super().__init__(io.BytesIO(request.call))
        self._segments = request.segments

    def persistent_load(self, place: tuple[int, View]) -> Any:
        return place[1].on(self._segments[place[0]])


class _ResultPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Send CuPy arrays as NumPy's. They would land on the parent's first card, which it may not be using."""
        if type(value).__module__.startswith("cupy") and hasattr(type(value), "__cuda_array_interface__"):
            return value.get().__reduce__()
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    _ResultPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class WorkerTracebackError(Exception):
    """The cause of an exception from a job, which shows where in the job it was raised."""


class Reply(NamedTuple):
    """A result or an exception, still pickled, so that a failure to unpickle it affects only its own job."""

    value: bytes
    summary: str = ""  # of the exception
    traceback: str = ""

    @staticmethod
    def of_result(result: Any) -> "Reply":
        return Reply(_dumps(result))

    @staticmethod
    def of_error(error: BaseException) -> "Reply":
        try:
            value = _dumps(error) if isinstance(error, Exception) else b""  # SystemExit must not end the parent
        except Exception:
            value = b""
        summary = "".join(traceback.format_exception_only(error)).strip()
        return Reply(value, summary, "".join(traceback.format_exception(error)))

    def result(self) -> Any:
        if not self.traceback:
            return pickle.loads(self.value)
        try:
            error = pickle.loads(self.value)
        except Exception:
            error = JobError(f"The job raised {self.summary}")
        raise error from WorkerTracebackError(f"in the worker:\n{self.traceback}")
