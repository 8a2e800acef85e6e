"""Every MPI call, on host memory. None blocks: they are polled, so that each wait has a time limit."""

import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from mirrored.cluster.ending import abort, described, overdue, status_of

Array = np.ndarray[Any, Any]
Note = tuple[int, int]

_EAGER_SECONDS = 0.05  # after which a wait sleeps between its polls
_NAP_SECONDS = 0.001
_ROLL_CALL_SECONDS = 0.5
_PIECE_BYTES = 1 << 30  # before MPI 4, counts have 32 bits
_HALVES = ("float16", "bfloat16")
_NOTE, _PRESENT, _QUESTION, _ANSWER = range(4)  # tags


class Transport:
    """MPI's calls. All workers must make the collective ones in one order, as `MpiProcessGroup.barrier` ensures."""

    def __init__(self, mpi: Any, timeout: float) -> None:
        self.timeout, self._mpi = timeout, mpi
        self._world = mpi.COMM_WORLD
        self.rank: int = self._world.Get_rank()
        self.size: int = self._world.Get_size()
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._half_sums: dict[str, Any] = {}
        self.answer: Callable[[Note], Array] | None = None  # what this worker gives to one that calls `fetch`
        self._answering: list[tuple[Callable[[], bool], Array]] = []  # each array must last until it has been sent
        world, request = self._world.Idup()  # so that a script's own messages never mix with these
        self.wait(request.Test, "at the start")
        self._world = world

    @contextmanager
    def committed(self) -> Iterator[None]:
        """A block that other workers wait for. An exception in it cannot be recovered from, so it aborts the job."""
        try:
            yield
        except BaseException as error:
            abort(f"Worker {self.rank} failed during an exchange:\n{described(error)}", status_of(error))

    def wait(
        self,
        is_done: Callable[[], bool],
        where: str,
        *,
        limit: float | None = None,
        idle: Callable[[], None] | None = None,
        in_step: bool = False,
    ) -> None:
        """Poll until `is_done()`. The job is aborted after `limit` seconds, by default `timeout`.

        `idle` is called between the polls of a long wait. Meanwhile other workers' `fetch` requests are answered,
        except `in_step`: a worker that asks has finished that step, and wants its results.
        """
        if is_done():
            return
        started, limit = time.monotonic(), limit or self.timeout
        with self.committed():
            while not is_done():
                if not in_step:
                    self._answer_questions()
                if (waited := time.monotonic() - started) < _EAGER_SECONDS:
                    os.sched_yield()  # the worker that is awaited may need this very core
                    continue
                if waited > limit or self._world.Iprobe(tag=_PRESENT):
                    self._give_up(where, limit)
                (idle or os.sched_yield)()

    def _give_up(self, where: str, limit: float) -> None:
        """Abort after a timeout. Every waiting worker answers a roll call, so the message can name the missing ones."""
        requests = [self._world.Isend(b"", rank, _PRESENT) for rank in self._others]
        time.sleep(_ROLL_CALL_SECONDS / 2)
        until, missing = time.monotonic() + _ROLL_CALL_SECONDS / 2, self._others
        while time.monotonic() < until:
            self._mpi.Request.Testall(requests)
            missing = [rank for rank in missing if not self._world.Iprobe(rank, _PRESENT)]
            nap()
        if any(rank < self.rank and rank not in missing for rank in self._others):
            time.sleep(4 * _ROLL_CALL_SECONDS)  # one report is enough
        abort(overdue(limit, f"for {named(missing) if missing else 'the network'} {where}"))

    def start_maximum(self, values: Array) -> Callable[[], bool]:
        """Start an all-reduce of the maximum, in place. Each `start_` call returns a function that polls it."""
        return self._world.Iallreduce(self._mpi.IN_PLACE, values, self._mpi.MAX).Test

    def start_sum(self, values: Array) -> Callable[[], bool]:
        """Start an all-reduce of the sum, in place."""
        pieces, operation = _pieces(_as_mpi_knows(values)), self._sum(values.dtype)
        return self._all([self._world.Iallreduce(self._mpi.IN_PLACE, piece, operation) for piece in pieces])

    def start_scattered_sum(self, rows: Array, own: Array) -> Callable[[], bool]:
        """Start a reduce-scatter, which fills `own` with the sum of every worker's row for this rank."""
        return self._world.Ireduce_scatter_block(_as_mpi_knows(rows), _as_mpi_knows(own), self._sum(own.dtype)).Test

    def start_gather(self, rows: Array) -> Callable[[], bool]:
        """Start an all-gather of rows of bytes, in place. Each worker supplies the row of its rank."""
        if rows.nbytes <= _PIECE_BYTES:
            return self._world.Iallgather(self._mpi.IN_PLACE, rows).Test
        return self._all([self._world.Ibcast(piece, rank) for rank, row in enumerate(rows) for piece in _pieces(row)])

    def broadcast(self, array: Array, root: int = 0) -> None:
        """Fill a dense array with that of the worker `root`."""
        self.wait(self._all([self._world.Ibcast(piece, root) for piece in _byte_pieces(array)]), "in a broadcast")

    def gather_objects(self, value: Any) -> list[Any]:
        """All-gather a picklable value. Returns every worker's, by rank."""
        own, ends = pickle.dumps(value), np.zeros(self.size + 1, np.int64)
        ends[self.rank + 1 :] = len(own)
        self.wait(self.start_sum(ends), "in an exchange")
        data = bytearray(int(ends[-1]))
        self.wait(self._world.Iallgatherv(own, [data, np.diff(ends).tolist()]).Test, "in an exchange")
        return [pickle.loads(memoryview(data)[start:stop]) for start, stop in pairwise(ends)]

    def fetch(self, key: Note, answers: Sequence[Array]) -> None:
        """Fill each other worker's dense array with its `answer` for the key, which it gives when it next waits."""
        question, receive = np.array(key, np.int64), self._world.Irecv
        requests = [receive(piece, rank, _ANSWER) for rank in self._others for piece in _byte_pieces(answers[rank])]
        requests += [self._world.Isend(question, rank, _QUESTION) for rank in self._others]
        self.wait(self._all(requests), "to send its part of a variable")

    def _answer_questions(self) -> None:
        if self.answer is None:
            return
        status, key = self._mpi.Status(), np.empty(2, np.int64)
        while self._world.Iprobe(tag=_QUESTION, status=status):
            self._world.Recv(key, status.source, _QUESTION)
            array = self.answer((int(key[0]), int(key[1])))
            sends = [self._world.Isend(piece, status.source, _ANSWER) for piece in _byte_pieces(array)]
            self._answering.append((self._all(sends), array))
        self._answering = [(is_sent, array) for is_sent, array in self._answering if not is_sent()]

    def post(self, note: Note) -> None:
        """Send a note from the chief to all other workers. MPI sends so few bytes without waiting for a receiver."""
        words = np.array(note, np.int64)
        self.wait(self._all([self._world.Isend(words, rank, _NOTE) for rank in self._others]), "to take a message")

    def notes(self) -> Iterator[Note]:
        """The notes that have arrived from the chief."""
        while self._world.Iprobe(0, _NOTE):
            words = np.empty(2, np.int64)
            self._world.Recv(words, 0, _NOTE)
            yield int(words[0]), int(words[1])

    def _all(self, requests: list[Any]) -> Callable[[], bool]:
        return partial(self._mpi.Request.Testall, requests)

    def _sum(self, dtype: np.dtype[Any]) -> Any:
        """The MPI operation that adds this dtype. MPI has no 16-bit floats, so ours adds in float32 and rounds."""
        if dtype.name not in _HALVES:
            return self._mpi.SUM

        @np.errstate(all="ignore")
        def add(source: Any, target: Any, _: object) -> None:
            total = np.frombuffer(target, dtype)
            total[...] = total.astype(np.float32) + np.frombuffer(source, dtype).astype(np.float32)

        if dtype.name not in self._half_sums:
            self._half_sums[dtype.name] = self._mpi.Op.Create(add, commute=True)
        return self._half_sums[dtype.name]


def nap() -> None:
    time.sleep(_NAP_SECONDS)


def named(ranks: list[int]) -> str:
    """A phrase such as "workers 1, 3", for messages."""
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"worker{'s' * (len(ranks) > 1)} {listed}"


def _as_mpi_knows(values: Array) -> Array:
    return values.view(np.uint16) if values.dtype.name in _HALVES else values


def _byte_pieces(dense: Array) -> list[Array]:
    return _pieces(dense.reshape(-1).view(np.uint8))


def _pieces(flat: Array) -> list[Array]:
    step = _PIECE_BYTES // flat.itemsize
    return [flat[start : start + step] for start in range(0, len(flat), step)]
