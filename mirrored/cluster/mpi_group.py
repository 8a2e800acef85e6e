"""Several workers, kept in step by barriers.

Every barrier is the same small MPI call, whatever it is about. Failing and exiting are barriers too. So a worker
that strays from the others still reaches one, and all learn of it at once instead of waiting for ever.
"""

import atexit
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from mirrored.cluster.chief_first import ChiefFirst
from mirrored.cluster.ending import abort, described, exit_after
from mirrored.cluster.exits import Exit, Exits
from mirrored.cluster.messages import EXITING, FAILING, Message, digest, disagreement, out_of_step
from mirrored.cluster.process_group import ProcessGroup
from mirrored.cluster.transport import Transport

_REPORT_SECONDS = 2
_EXIT_HANDLER_TIMEOUTS = 10


class MpiProcessGroup(ProcessGroup):
    """The process group of an MPI job."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        self._process = os.getpid()
        self._chief_first, self._exits = ChiefFirst(transport), Exits(self.rank)
        atexit.register(self._leave)

    def barrier(self, doing: str, facts: Mapping[str, object] | None = None, payload: Any = None) -> dict[int, Any]:
        self._exits.latest = Exit()  # if there was one, it has been caught
        own = Message(doing, {name: str(value) for name, value in (facts or {}).items()}, payload)
        messages = self._messages(own, self._chief_first.idle)
        if error := disagreement(messages):
            raise _known_to_all(error)
        return {rank: message.payload for rank, message in enumerate(messages) if message.payload}

    def chief_first(self, action: str, path: Path) -> AbstractContextManager[object]:
        return self._chief_first.take(action, path)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not hasattr(error, "_is_known_to_all") and os.getpid() == self._process:
                if isinstance(error, SystemExit):
                    self._exits.latest = Exit.of(error.code, described(error))
                self._messages(
                    Message(FAILING, {}, (isinstance(error, ValueError), described(error))), self._chief_first.idle
                )
                _known_to_all(error)
            raise

    def _messages(self, own: Message, idle: Callable[[], None], limit: float | None = None) -> list[Message]:
        """Run one barrier. Returns every worker's message, or none if all agree and have no payload."""
        word = digest(own.doing, own.facts)
        words = np.array([word, -word, bool(own.payload)], np.int64)
        self.transport.wait(self.transport.start_maximum(words), own.doing, limit=limit, idle=idle)
        self._chief_first.after_barrier()
        if words[0] == -words[1] and not words[2]:
            return []
        with self.transport.committed():
            messages: list[Message] = self.transport.gather_objects(own)
        if 0 < sum(message.doing == EXITING for message in messages) < self.size:
            self._end_early(messages)
        return messages

    def _leave(self) -> None:
        """Wait for the other workers to end their scripts. A failure ends the job after `timeout`, with its status.

        The chief may have hours of work left, so only the others have a limit, which starts when the chief is done.
        """
        if os.getpid() != self._process or sys.modules["mpi4py.MPI"].Is_finalized():
            return
        own, due = self._exits.latest, time.monotonic() + self.transport.timeout

        def idle() -> None:
            if own.status and time.monotonic() > due:
                _abort_for(self.rank, own)
            self._chief_first.idle()

        self._messages(Message(EXITING, {}, own), idle, None if self.is_chief and not own.status else math.inf)
        if not self.is_chief:  # other exit handlers are still to run, and MPI waits for them
            exit_after(_EXIT_HANDLER_TIMEOUTS * self.transport.timeout)

    def _end_early(self, messages: list[Message]) -> NoReturn:
        """Abort the job, because some workers have exited while others still run."""
        if not self.is_chief:
            time.sleep(_REPORT_SECONDS)
        exits: dict[int, Exit] = {
            rank: message.payload for rank, message in enumerate(messages) if message.doing == EXITING
        }
        rank = max(exits, key=lambda rank: (bool(exits[rank].status), bool(exits[rank].traceback)))
        if exits[rank].status:
            _abort_for(rank, exits[rank])
        abort(exits[rank].traceback + out_of_step(messages))


def _abort_for(rank: int, failure: Exit) -> NoReturn:
    abort(f"Worker {rank} ends the job:\n{failure.traceback}", failure.status)


def _known_to_all(error: BaseException) -> BaseException:
    """Mark an error that every worker has seen, so that `together` does not report it again."""
    vars(error)["_is_known_to_all"] = True
    return error
