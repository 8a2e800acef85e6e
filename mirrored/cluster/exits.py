"""Finding out how a worker's script ends."""

import builtins
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from mirrored.cluster.ending import abort, status_of


class Exit(NamedTuple):
    """How a script ended: its exit status, and the traceback of where."""

    status: int = 0
    traceback: str = ""

    @staticmethod
    def of(code: Any, traceback: str) -> "Exit":
        """The exit that `sys.exit(code)` leads to."""
        return Exit(0 if code is None or code == 0 else status_of(SystemExit(code)), traceback)


class Exits:
    """Once this is made, an uncaught exception ends the job, and a call to `exit` is noted in `latest`."""

    def __init__(self, rank: int) -> None:
        self.latest = Exit()
        self._rank, self._process = rank, os.getpid()
        self._report, sys.excepthook = sys.excepthook, self._on_uncaught
        for module, name in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
            if hasattr(module, name):
                setattr(module, name, self._noting(getattr(module, name)))

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, stack: Any) -> None:
        if os.getpid() != self._process:
            return self._report(kind, error, stack)
        try:
            print(f"Worker {self._rank} ends the job:", file=sys.stderr)
            self._report(kind, error, stack)
        finally:
            abort(status=status_of(error))

    def _noting(self, leave: Callable[[Any], object]) -> Callable[[Any], None]:
        """Wrap an exit function to record its status and stack, which Python passes to no hook."""

        def noting_exit(code: Any = None) -> None:
            if threading.current_thread() is threading.main_thread():
                stack = "".join(traceback.format_stack()[:-1])
                self.latest = Exit.of(code, f"Traceback (most recent call last):\n{stack}SystemExit: {code}\n")
            leave(code)

        return noting_exit
