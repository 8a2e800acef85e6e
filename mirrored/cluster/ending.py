"""Ending the whole job. A worker that merely exits leaves the others waiting for it."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

_FORWARDING_SECONDS = 0.2  # a launcher drops the output that it has not yet passed on when a job aborts
_LONGEST_SECONDS, _STANDARD_ERROR = 1e8, 2


def abort(message: str = "", status: int = 1) -> NoReturn:
    """Print the message, and end every worker of the job. Any thread may call this."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    with suppress(OSError, ValueError):
        sys.stderr.write(message and f"{message.rstrip()}\n")
        sys.stderr.flush()
    time.sleep(_FORWARDING_SECONDS)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)


def status_of(error: BaseException) -> int:
    """The exit status for an exception, which is never zero."""
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code % 256 or 1
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def described(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def overdue(seconds: float, what: str) -> str:
    """The message for a wait that has timed out."""
    return f"Timed out after {seconds:g} s of waiting {what}, so the job ends. If that is no fault, raise `timeout`."


def exit_after(seconds: float) -> None:
    """Print the stacks and exit after `seconds`, for where no Python thread can run to keep a `deadline`."""
    faulthandler.dump_traceback_later(min(seconds, _LONGEST_SECONDS), exit=True, file=_STANDARD_ERROR)


@contextmanager
def deadline(seconds: float, what: str, advice: str = "") -> Iterator[None]:
    """Abort the job if the block takes longer. This guards calls that hang for ever if another worker is gone."""
    watchdog = threading.Timer(min(seconds, threading.TIMEOUT_MAX), abort, [f"{overdue(seconds, what)} {advice}"])
    watchdog.daemon = True
    watchdog.start()
    try:
        yield
    finally:
        watchdog.cancel()
