"""The progress bar."""

import math
import sys
from collections.abc import Mapping
from time import monotonic
from typing import Any

from mirrored.callbacks.callback import Callback
from mirrored.callbacks.console import LOG_FILE_INTERVAL, format_logs, format_time, live_width, write

# Seconds between redraws. Each one reads the logs, and so waits for the device.
_LIVE_INTERVAL = 0.25
_BAR_WIDTHS = 6, 24


class ProgressBar(Callback):
    """Shows progress and the running logs, and leaves one line for each epoch. `fit` adds one unless `verbose=0`.

    `verbose` is 0 for silence, 1 or "auto" for the bar, or 2 for only the line at the end of each epoch. In a terminal
    or a notebook the bar is redrawn in place. A log file gets a plain line every 30 seconds.
    """

    def __init__(self, verbose: int | str = "auto") -> None:
        if verbose not in (0, 1, 2, "auto"):
            raise ValueError(f'`verbose` must be 0, 1, 2 or "auto", but got {verbose!r}.')
        self.verbose = 1 if verbose == "auto" else verbose
        self.params = {}
        self._fitting = False
        self._title = ""
        self._batches = 0
        self._started = 0.0
        self._validation_started: float | None = None
        self._due = math.inf  # when to report next
        self._drawn = 0  # the length of the unfinished line on the screen

    def _only_reports(self) -> bool:
        return type(self) is ProgressBar

    def on_train_begin(self, logs: Any = None) -> None:
        self._fitting = True

    def on_train_end(self, logs: Any = None) -> None:
        self.close()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        epochs = self.params.get("epochs")
        self._begin(f"Epoch {epoch + 1:>{len(str(epochs))}}/{epochs}" if epochs else f"Epoch {epoch + 1}")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches = batch + 1
        if monotonic() >= self._due:
            self._report(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._finish(logs)

    def on_test_begin(self, logs: Any = None) -> None:
        if self._fitting:
            self._validation_started = monotonic()
        else:
            self._begin("Evaluate")

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._fitting:
            self.on_train_batch_end(batch, logs)

    def on_test_end(self, logs: Any = None) -> None:
        if not self._fitting:
            self._finish(logs)

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("Predict")

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self.on_train_batch_end(batch)

    def on_predict_end(self, logs: Any = None) -> None:
        self._finish(None)

    def erase(self) -> None:
        """Take the bar off the screen, until it is next drawn."""
        if self._drawn:
            write(f"\r{' ' * self._drawn}\r")
            self._drawn = 0

    def close(self) -> None:
        """End an unfinished line, so that a traceback does not start in the middle of it."""
        if self._drawn:
            write("\n")
        self._drawn, self._due, self._fitting = 0, math.inf, False

    def _begin(self, title: str) -> None:
        self._title, self._batches, self._validation_started = title, 0, None
        self._started = monotonic()
        if self.verbose != 1:
            return
        if live_width(sys.stdout) and self._due == math.inf:
            self._report(None)  # compiling the first step takes a while, so draw the bar now
        else:
            self._schedule()

    def _schedule(self) -> None:
        self._due = monotonic() + (_LIVE_INTERVAL if live_width(sys.stdout) else LOG_FILE_INTERVAL)

    def _progress(self) -> tuple[int, int | None, str]:
        """Return the count so far, the total if known, and their unit: samples, or steps if batch sizes are unknown."""
        samples, size, steps = (self.params.get(key) for key in ("samples", "batch_size", "steps"))
        if not size:
            return self._batches, steps, "steps"
        total = samples or (steps and steps * size)
        done = self._batches * size
        return min(done, total or done), total, "samples"

    def _report(self, logs: Mapping[str, Any] | None) -> None:
        from tqdm import tqdm

        values = format_logs(logs)  # first, so that the wait for the device counts as elapsed
        done, total, unit = self._progress()
        width = live_width(sys.stdout)

        def meter(layout: str) -> str:
            ascii_only = "utf" not in (getattr(sys.stdout, "encoding", None) or "").lower()
            elapsed = monotonic() - self._started
            return tqdm.format_meter(done, total or 0, elapsed, ascii=ascii_only, bar_format=layout)

        if total:
            percent = f"{self._title} {100 * done // total:3}%"
            ratio = f" {done:>{len(str(total))}}/{total}"
            count = f"{ratio} {unit} [{meter('{elapsed}<{remaining}')}]{values}"
            if width and len(percent + count) + _BAR_WIDTHS[0] + 2 > width:  # make room for the logs
                count = f"{ratio} [{meter('{remaining}')}]{values}"
            room = min(max(width - len(percent + count) - 2, _BAR_WIDTHS[0]), _BAR_WIDTHS[1])
            line = percent + (meter(f"|{{bar:{room}}}|") if width else "") + count
        else:
            line = f"{self._title} - {done} {unit} [{meter('{elapsed}')}]{values}"
        if width:
            while len(line) > width and " - " in line:  # a line that wrapped could not be redrawn
                line = line.rpartition(" - ")[0]
            write("\r" + line.ljust(self._drawn)[:width])
            self._drawn = min(max(len(line), self._drawn), width)
        else:
            write(line + "\n")
        self._schedule()

    def _finish(self, logs: Mapping[str, Any] | None) -> None:
        if not self.verbose:
            return
        values = format_logs(logs)
        done, _, unit = self._progress()
        now = monotonic()
        rate = done / max((self._validation_started or now) - self._started, 1e-9)
        speed = f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.3g}/s"
        self.erase()
        write(f"{self._title} - {done} {unit} in {format_time(now - self._started)} ({speed}){values}\n")
