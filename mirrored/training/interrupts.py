"""Letting Ctrl-C through only between steps, so that the weights are always those of a whole step."""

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
