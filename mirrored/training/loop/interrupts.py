"""Deferring signals until a step ends, so that the weights are always those of a whole step."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self


class InterruptGuard:
    """Inside its `with` block, an interrupt that arrives during `whole(function)` waits until that returns."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._holding = self._pending = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._on_interrupt)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._handler and signal.getsignal(signal.SIGINT) == self._on_interrupt:
            signal.signal(signal.SIGINT, self._handler)

    def whole(self, function: Callable[[], None]) -> None:
        """Call `function`, and deliver any Ctrl-C that arrives meanwhile only after it returns."""
        self._holding = True
        try:
            function()
        finally:
            self._holding = False
        if self._pending:
            self._pending = False
            self._handler(signal.SIGINT, None)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._holding:
            self._pending = True
        else:
            self._handler(number, frame)


class StopSignals:
    """Inside its `with` block, SIGTERM and SIGUSR1 are only noted in `received`, until `exit_if_received` is called."""

    def __init__(self) -> None:
        self.received = 0
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
            self._previous = {number: signal.signal(number, self._note) or signal.SIG_DFL for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)

    def exit_if_received(self) -> None:
        """If a signal came, run the script's own handler for it, and exit with the status that a shell would show."""
        if self.received:
            if callable(handler := self._previous.get(self.received)):
                handler(self.received, None)
            raise SystemExit(128 + self.received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        if os.getpid() != self._process:  # a data loader's forked worker must still be able to end
            self.__exit__()
            signal.raise_signal(number)
