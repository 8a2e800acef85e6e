"""Running one compiled step over many batches, with the host a little ahead of the devices."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from mirrored.callbacks.callback_list import CallbackList
from mirrored.distribute.function import Function
from mirrored.distribute.step import Step
from mirrored.training.feed import Batch, Feed
from mirrored.training.interrupts import InterruptGuard

_STRETCH_SECONDS = 0.08  # the host is at most two stretches of steps ahead
_FAULT_SECONDS = 1.0  # how often it looks for bad data, which stops the device for a moment


def run_batches(
    function: Function, feed: Feed, batches: Iterable[Batch], callbacks: CallbackList, mode: str
) -> Iterator[tuple[Step, int]]:
    """Yields each step, and its number of rows, when it has started and the callbacks have seen it."""
    before, after = callbacks.batch_hooks(mode)
    # Compiled before the feed takes any memory, so that it sees what is really left.
    steps = {feed.batch_size: function.step_for(feed.data.specs(feed.batch_size))}
    pacer = _Pacer(function)
    with InterruptGuard() as guard:
        for number, batch in enumerate(batches):
            for hook in before:
                hook(number, {})
            if batch.size not in steps:
                steps[batch.size] = function.step_for(feed.data.specs(batch.size))
            step = steps[batch.size]
            feed.deliver(batch, step)
            guard.whole(step.run)
            if after:
                _report(after, number, _Logs(function, step, mode))
            yield step, batch.size
            pacer.count_step()


def read_logs(function: Function, step: Step) -> dict[str, Any]:
    """What a step returned, as one flat dict of numbers. This waits for the devices."""
    function.faults.raise_first()
    logs = step.results()
    if not isinstance(logs, dict):
        raise TypeError(f"A training or test step must return a dict of logs, but returned a {type(logs).__name__}.")
    return dict(_flat(logs))


def _flat(logs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in logs.items():
        if isinstance(value, dict):
            yield from _flat(value)
        else:
            yield name, float(value) if isinstance(value, np.ndarray) and not value.ndim else value


class _Logs(Mapping[str, Any]):
    """A batch's logs, fetched only if someone looks."""

    def __init__(self, function: Function, step: Step, mode: str) -> None:
        self._function, self._step, self._mode = function, step, mode

    @cached_property
    def _values(self) -> dict[str, Any]:
        return {"outputs": self._step.results()} if self._mode == "predict" else read_logs(self._function, self._step)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self._values)

    def copy(self) -> dict[str, Any]:
        return dict(self._values)


def _report(hooks: list[Callable[..., None]], number: int, logs: _Logs) -> None:
    for hook in hooks:
        hook(number, logs)
    reference = weakref.ref(logs)
    del logs
    if (kept := reference()) is not None:  # a callback will look later, when the next step has overwritten them
        kept.copy()


class _Pacer:
    """Keeps the queue short, so that Ctrl-C, bad data and the progress bar are seen promptly."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._stretch = self._left = 1
        self._wait: Callable[[], None] = lambda: None
        self._started = self._checked = time.monotonic()

    def count_step(self) -> None:
        self._left -= 1
        if self._left:
            return
        wait, self._wait = self._wait, self._function.backend.mark()
        wait()
        now = time.monotonic()
        if now - self._checked > _FAULT_SECONDS:
            self._function.faults.raise_first()
            self._checked = now
        fitting = self._stretch * _STRETCH_SECONDS / max(now - self._started, 1e-9)
        self._stretch = self._left = max(1, int(min(fitting, 2 * self._stretch)))
        self._started = now
