"""A worker process, from the parent's side."""

import codecs
import contextlib
import os
import signal
import subprocess
import sys
import termios
import tty
from collections.abc import Callable
from multiprocessing.connection import Pipe, wait
from typing import Any

from mirrored.experiments.messages import Reply, Request

# The parent's script is never imported, so it needs no `__main__` guard.
_START = (
    "import sys; numbers = map(int, sys.argv[1:4]); sys.path[:] = sys.argv[4:]; del sys.argv[1:];"
    "from mirrored.experiments.worker import main; main(*numbers)"
)
_TICK_SECONDS = 0.2
_EXIT_SECONDS = 5
_MOST_LAST_READS = 64  # a job may leave a thread behind that never stops printing

Listener = Callable[[str, str], None]  # takes "stdout" or "stderr", and text


class Process:
    """A worker, in a process group of its own, so that Ctrl-C does not reach it and `kill` also ends its children.

    Given a `width`, its output is a pseudo-terminal of that width, so that progress bars are drawn.
    """

    def __init__(self, environment: dict[str, str], width: int) -> None:
        self._connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        (out, their_out), (errors, their_errors) = _output_channel(width), _output_channel(width)
        self._outputs = {out: "stdout", errors: "stderr"}
        self._decoders = {end: codecs.getincrementaldecoder("utf-8")("replace") for end in self._outputs}
        numbers = map(str, (theirs.fileno(), lifeline, os.getpid()))
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, *numbers, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=their_out,
                stderr=their_errors,
                env=environment | {"PYTHONIOENCODING": "utf-8"},
                pass_fds=(theirs.fileno(), lifeline),
                start_new_session=True,
            )
        except BaseException:
            self._close_ends()
            raise
        finally:
            theirs.close()
            for end in (lifeline, their_out, their_errors):
                os.close(end)
        self._is_ready: bool | None = None  # None while it is starting

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self, listen: Listener) -> bool:
        self._is_ready = self._is_ready or self._receive(listen) is not None
        return self._is_ready

    def run(self, request: Request, listen: Listener) -> tuple[Reply | None, bool]:
        """Run a job. Returns the reply, or None if the process died, and whether it can take another job."""
        try:
            request.send(self._connection, self._process.pid)
        except OSError:
            return None, False
        return self._receive(listen) or (None, False)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> str:
        """Ask the process to exit, kill it if it does not, and return a description of how it ended."""
        with contextlib.suppress(OSError):
            self._connection.send(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._is_ready is None else _EXIT_SECONDS)
        self.kill()
        status = self._process.wait()
        self._close_ends()
        if status >= 0:
            return f"exited with status {status}"
        hint = ", as happens when the machine runs out of memory" * (status == -signal.SIGKILL)
        return f"died of signal {-status} ({signal.strsignal(-status)}){hint}"

    def _receive(self, listen: Listener) -> Any:
        """The next message, or None if there will be none. Output is passed on meanwhile."""
        while self._connection not in wait([self._connection, *self._outputs], _TICK_SECONDS) and self.is_alive():
            if not self._relay(listen):
                listen("stdout", "")  # so that the display updates the elapsed time
        for _ in range(_MOST_LAST_READS):
            if not self._relay(listen):
                break
        try:
            return self._connection.recv() if self._connection.poll() else None
        except (EOFError, OSError):
            return None

    def _relay(self, listen: Listener) -> bool:
        """Forward any output that is ready, and return whether there was some."""
        ready: list[Any] = wait(list(self._outputs), 0)
        for end in ready:
            try:
                data = os.read(end, 1 << 16)
            except OSError:  # how a terminal says that it has been closed
                data = b""
            listen(self._outputs[end] if data else self._outputs.pop(end), self._decoders[end].decode(data))
        return bool(ready)

    def _close_ends(self) -> None:
        self._connection.close()
        for end in (self._lifeline, *self._decoders):
            os.close(end)


def _output_channel(width: int) -> tuple[int, int]:
    """The end to read, and the end to write."""
    if width:
        with contextlib.suppress(OSError):
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            termios.tcsetwinsize(theirs, (24, width))
            return ours, theirs
    return os.pipe()
