"""Which job ran where and when."""

import math
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from mirrored.experiments.job import Record
from mirrored.presentation import format_table, import_pyplot

_BAR_WIDTH = 40


class Timeline:
    """Which of a pool's jobs ran where and when, as `Pool.timeline()` returns it. It prints as a table.

    Iterating gives an entry for each job that had started, earliest first, with `name`, `devices`, `started`,
    `finished` and `outcome`: "running", "done", "failed", "crashed" or "killed".
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self._records = sorted((replace(r) for r in records if r.started is not None), key=lambda r: r.started or 0)
        now, origin = time.time(), next((record.started for record in self._records), 0) or 0
        self._spans = [((r.started or 0) - origin, (r.finished or now) - origin) for r in self._records]

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    @property
    def most_at_once(self) -> int:
        """The largest number of jobs that ran at the same time."""
        changes = sorted(change for start, end in self._spans for change in ((start, 1), (end, -1)))
        return max(accumulate(step for _, step in changes), default=0)

    def __repr__(self) -> str:
        if not self._records:
            return "No job has started."
        total = max(1e-9, *(end for _, end in self._spans))
        rows = [("job", "devices", "start", "end", "outcome", "")]
        for record, (start, end) in zip(self._records, self._spans, strict=True):
            bar = _bar(start / total, end / total)
            rows.append((record.name, record.place, f"{start:.2f}s", f"{end:.2f}s", record.outcome, bar))
        count = f"{len(self)} job{'s' * (len(self) > 1)}"
        return f"{format_table(rows)}\n{count} in {total:.2f}s, at most {self.most_at_once} at once"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a Matplotlib figure with a row of bars for each worker, after saving it if `path` is given."""
        pyplot = import_pyplot("`Timeline.plot`")
        lanes = dict(sorted({record.worker: record.place for record in self._records}.items()))
        figure, axes = pyplot.subplots(figsize=(9, 1.2 + 0.45 * len(lanes)), layout="constrained")
        for record, (start, end) in zip(self._records, self._spans, strict=True):
            lane, color = list(lanes).index(record.worker), {"done": "C0", "running": "C7"}.get(record.outcome, "C3")
            (bar,) = axes.barh(lane, end - start, left=start, color=color, edgecolor="white")
            label = axes.text(start, lane, f" {record.name}", va="center", color="white", parse_math=False)
            label.set(clip_on=True, clip_path=bar, in_layout=False)
        axes.set(yticks=range(len(lanes)), yticklabels=list(lanes.values()), xlabel="seconds")
        axes.invert_yaxis()
        if path is not None:
            figure.savefig(path)
            pyplot.close(figure)
        return figure


def _bar(start: float, end: float) -> str:
    first = min(int(start * _BAR_WIDTH), _BAR_WIDTH - 1)
    length = max(1, math.floor(end * _BAR_WIDTH + 0.5) - first)
    return f"|{('.' * first + '#' * length).ljust(_BAR_WIDTH, '.')}|"
