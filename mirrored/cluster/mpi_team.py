"""Several workers, kept in step by meetings.

Every meeting is the same small MPI call, whatever it is about. Failing and exiting are meetings too. So a worker
that strays from the others still meets them, and all learn of it at once instead of waiting for ever.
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

from mirrored.cluster.ending import abort, described, exit_after
from mirrored.cluster.exits import Exit, Exits
from mirrored.cluster.reports import EXITING, FAILING, Report, astray, digest, discord
from mirrored.cluster.team import Team
from mirrored.cluster.transport import Transport
from mirrored.cluster.turns import Turns

_REPORT_SECONDS = 2
_EXIT_HANDLER_TIMEOUTS = 10


class MpiTeam(Team):
    def __init__(self, transport: Transport) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        self._process = os.getpid()
        self._turns, self._exits = Turns(transport), Exits(self.rank)
        atexit.register(self._leave)

    def meet(self, doing: str, facts: Mapping[str, object] | None = None, news: Any = None) -> dict[int, Any]:
        self._exits.latest = Exit()  # if there was one, it has been caught
        own = Report(doing, {name: str(value) for name, value in (facts or {}).items()}, news)
        reports = self._reports(own, self._turns.idle)
        if error := discord(reports):
            raise _known_to_all(error)
        return {rank: report.news for rank, report in enumerate(reports) if report.news}

    def in_turn(self, action: str, path: Path) -> AbstractContextManager[object]:
        return self._turns.take(action, path)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not hasattr(error, "_is_known_to_all") and os.getpid() == self._process:
                if isinstance(error, SystemExit):
                    self._exits.latest = Exit.of(error.code, described(error))
                self._reports(Report(FAILING, {}, (isinstance(error, ValueError), described(error))), self._turns.idle)
                _known_to_all(error)
            raise

    def _reports(self, own: Report, idle: Callable[[], None], limit: float | None = None) -> list[Report]:
        """Everyone's, or none if all agree and have no news."""
        word = digest(own.doing, own.facts)
        words = np.array([word, -word, bool(own.news)], np.int64)
        self.transport.wait(self.transport.start_maximum(words), own.doing, limit=limit, idle=idle)
        self._turns.after_meeting()
        if words[0] == -words[1] and not words[2]:
            return []
        with self.transport.committed():
            reports: list[Report] = self.transport.gather_objects(own)
        if 0 < sum(report.doing == EXITING for report in reports) < self.size:
            self._end_early(reports)
        return reports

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
            self._turns.idle()

        self._reports(Report(EXITING, {}, own), idle, None if self.is_chief and not own.status else math.inf)
        if not self.is_chief:  # other exit handlers are still to run, and MPI waits for them
            exit_after(_EXIT_HANDLER_TIMEOUTS * self.transport.timeout)

    def _end_early(self, reports: list[Report]) -> NoReturn:
        if not self.is_chief:
            time.sleep(_REPORT_SECONDS)
        exits: dict[int, Exit] = {rank: report.news for rank, report in enumerate(reports) if report.doing == EXITING}
        rank = max(exits, key=lambda rank: (bool(exits[rank].status), bool(exits[rank].traceback)))
        if exits[rank].status:
            _abort_for(rank, exits[rank])
        abort(exits[rank].traceback + astray(reports))


def _abort_for(rank: int, failure: Exit) -> NoReturn:
    abort(f"Worker {rank} ends the job:\n{failure.traceback}", failure.status)


def _known_to_all(error: BaseException) -> BaseException:
    vars(error)["_is_known_to_all"] = True
    return error
