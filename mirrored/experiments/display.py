"""One display for all of a pool's jobs."""

import contextlib
import os
import re
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import TextIO

from mirrored.experiments.job import Record
from mirrored.presentation import NOTEBOOK_WIDTH, is_notebook

_REDRAW_SECONDS = 0.1
_LABEL_WIDTH = 28  # columns reserved beside a job's own bar, for its name and devices
_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x1f\x7f]")


@dataclass
class _Row:
    record: Record
    unfinished: dict[str, str] = field(default_factory=dict)  # the line that it is writing, on each stream

    @property
    def status(self) -> str:
        return _CONTROLS.sub("", " ".join(map(_last_drawn, self.unfinished.values()))).strip()


class Display:
    """Jobs' lines are printed whole, under their names. Below them is what each running job is drawing.

    A terminal has a row for each job, a notebook has one line for all, and a log file has neither.
    """

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._in_notebook = is_notebook(sys.stderr)
        self._lock = threading.RLock()
        self._rows: dict[int, _Row] = {}  # by worker
        self._counts: Counter[str] = Counter()
        self._drawn, self._due = 0, 0.0

    def width_for_jobs(self) -> int:
        """The terminal width to give jobs for their progress bars, or 0 if those would not be shown."""
        width, _ = self._size()
        return width and max(width - _LABEL_WIDTH, 40)

    def count(self, event: str) -> None:
        """Count a job as "submitted" or "cancelled"."""
        with self._lock:
            self._counts[event] += 1

    def start(self, record: Record) -> None:
        with self._lock:
            self._rows[record.worker] = _Row(record)
            self._draw()

    def write(self, worker: int, stream: str, text: str) -> None:
        with self._lock:
            row = self._rows.get(worker) or _Row(Record("worker"))
            *lines, rest = (row.unfinished.get(stream, "") + text).split("\n")
            row.unfinished[stream] = rest[rest.rstrip("\r").rfind("\r") + 1 :]
            self._print(stream, [f"[{_label(row.record)}] {_last_drawn(line)}" for line in lines])
            self._draw()

    def finish(self, record: Record) -> None:
        with self._lock:
            row = self._rows.pop(record.worker)
            for stream, line in row.unfinished.items():
                self._print(stream, [f"[{_label(record)}] {_last_drawn(line)}"] if line.strip() else [])
            self._counts["ended"] += 1
            if self._verbose:
                self._print("stderr", [f"[{_label(record)}] {record.outcome} after {_age(record)} ({self._tally()})"])
            self._draw()

    def _tally(self) -> str:
        return f"{self._counts['ended']}/{self._counts['submitted'] - self._counts['cancelled']} jobs"

    def _print(self, stream: str, lines: list[str]) -> None:
        if lines:
            self._erase()
            _write(getattr(sys, stream), "".join(f"{line}\n" for line in lines))

    def _erase(self) -> None:
        if self._drawn:
            _write(sys.stderr, f"\r{' ' * self._drawn}\r" if self._in_notebook else "\x1b[J")
            self._drawn, self._due = 0, 0.0

    def _draw(self) -> None:
        width, height = self._size()
        if not width or not self._rows or time.monotonic() < self._due:
            return
        rows = [self._rows[worker] for worker in sorted(self._rows)]
        if self._in_notebook:
            room = max((width - len(self._tally())) // len(rows) - 3, 8)
            line = " | ".join([self._tally(), *(f"{r.record.place} {r.status or r.record.name}"[:room] for r in rows)])
            text, self._drawn = "\r" + line.ljust(width)[:width], width
        else:
            lines = [self._tally(), *(f"{_label(r.record)} {_age(r.record)}  {r.status}" for r in rows)][: height - 1]
            # The cursor goes back to the empty row above, which is where the user's own prints then land.
            text = "\x1b[J" + "".join(f"\n{line[:width]}" for line in lines) + f"\x1b[{len(lines)}A\r"
            self._drawn = width
        _write(sys.stderr, text)
        self._due = time.monotonic() + _REDRAW_SECONDS

    def _size(self) -> tuple[int, int]:
        """The columns and rows that can be redrawn."""
        if self._verbose and self._in_notebook:
            return NOTEBOOK_WIDTH, 1
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if self._verbose and sys.stderr.isatty():
                columns, rows = os.get_terminal_size(sys.stderr.fileno())
                return (columns or 80) - 1, max(rows or 24, 2)
        return 0, 0


def _write(stream: TextIO, text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed pipe must not make the job fail
        encoding = getattr(stream, "encoding", None) or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2].rstrip()


def _label(record: Record) -> str:
    return f"{record.name} {record.place}".strip()


def _age(record: Record) -> str:
    return f"{(record.finished or time.time()) - (record.started or 0):.1f}s"
