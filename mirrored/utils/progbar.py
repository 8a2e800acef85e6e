"""A progress bar for loops that users write."""

import sys
from collections.abc import Iterable
from time import monotonic
from typing import Any

import numpy as np

from mirrored.callbacks.console import LOG_FILE_INTERVAL, format_logs, format_time, live_width, write

Values = Iterable[tuple[str, Any]] | None


class Progbar:
    """A progress bar for your own loops, which also shows the running mean of the values that you report.

    - `target`: the total number of steps, or None if it is not known.
    - `width`: the bar's width in characters.
    - `verbose`: 0 for silence, 1 for a bar, or 2 for only the final line.
    - `interval`: the least time between redraws, in seconds.
    - `stateful_metrics`: the names to show by their latest value, not their mean.
    - `stateless_metrics`: the only names to average. Give this or `stateful_metrics`, not both.
    - `unit_name`: what a step is called in the display.
    """

    def __init__(
        self,
        target: int | None,
        width: int = 20,
        verbose: int = 1,
        interval: float = 0.05,
        stateful_metrics: Iterable[str] | None = None,
        stateless_metrics: Iterable[str] | None = None,
        unit_name: str = "step",
    ) -> None:
        if stateful_metrics is not None and stateless_metrics is not None:
            raise ValueError("Pass `stateful_metrics` or `stateless_metrics`, but not both.")
        self.target, self.width, self.verbose, self.interval = target, width, verbose, interval
        self.stateful_metrics = set(stateful_metrics or ())
        self.stateless_metrics = None if stateless_metrics is None else set(stateless_metrics)
        self.unit_name = unit_name
        self._totals: dict[str, tuple[Any, int]] = {}  # each value's sum, and the steps in it
        self._current = self._drawn = 0
        self._started = self._reported = monotonic()

    def add(self, n: int, values: Values = None) -> None:
        """Advance by `n` steps. `values` is a list of `(name, value)` pairs, which count `n` times in the means."""
        self.update(self._current + n, values)

    def update(self, current: int, values: Values = None, finalize: bool | None = None) -> None:
        """Move to step `current`, with `values` as in `add`. `finalize` ends the line, as reaching `target` does."""
        for name, value in values or ():
            self._record(name, value, max(current - self._current, 1))
        self._current = current
        if finalize is None:
            finalize = self.target is not None and current >= self.target
        room = live_width(sys.stdout) if self.verbose == 1 else 0
        is_due = monotonic() - self._reported >= (self.interval if room else max(self.interval, LOG_FILE_INTERVAL))
        if self.verbose and (finalize or (self.verbose == 1 and is_due)):
            self._report(room, finalize)

    def _record(self, name: str, value: Any, steps: int) -> None:
        is_averaged = name not in self.stateful_metrics and (
            self.stateless_metrics is None or name in self.stateless_metrics
        )
        if is_averaged and not isinstance(value, str):
            total, count = self._totals.get(name, (0.0, 0))
            self._totals[name] = total + steps * np.asarray(value, np.float64).mean(), count + steps
        else:
            self._totals[name] = value, 0

    def _report(self, room: int, is_last: bool) -> None:
        self._reported = monotonic()
        line = self._line(with_bar=bool(room))
        if room:
            line = line if is_last else line[:room]  # a line that wrapped could not be redrawn
            write("\r" + line.ljust(self._drawn) + "\n" * is_last)
            self._drawn = 0 if is_last else len(line)
        else:
            write(line + "\n")

    def _line(self, with_bar: bool) -> str:
        elapsed = self._reported - self._started
        count = f"{self._current}/{'?' if self.target is None else self.target}"
        if with_bar and self.target:
            count += f" [{'=' * int(self.width * min(self._current / self.target, 1)):{self.width}}]"
        logs = {name: total / steps if steps else total for name, (total, steps) in self._totals.items()}
        pace = f"{format_time(elapsed / max(self._current, 1))}/{self.unit_name}"
        return f"{count} - {format_time(elapsed)} ({pace}){format_logs(logs)}"
