"""Running one compiled step over many batches, with the host a little ahead of the devices."""

import math
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from mirrored.callbacks.callback_list import CallbackList
from mirrored.runtime.step import Step
from mirrored.training.data.feed import Batch
from mirrored.training.loop.interrupts import InterruptGuard
from mirrored.training.loop.lockstep import Lockstep
from mirrored.training.loop.polling import ErrorPoller

_GROUP_SECONDS = 0.08  # the target time of a group of steps; the host is at most two groups ahead
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
_CHANGED_MIDWAY = (
    "A Python value that the model reads was changed between two batches. A compiled step keeps the old one until "
    "the next epoch or call. To change it at each batch, keep it in a weight with `trainable=False`, and `assign`."
)

Collect = Callable[[Step, int], None]


def run_batches(
    poller: ErrorPoller,
    batches: Iterable[Batch],
    callbacks: CallbackList,
    first: int = 0,
    collect: Collect | None = None,
) -> Step | None:
    """Start a step for each batch, numbered from `first`, and return the last step.

    `collect` gets each step and its number of rows, before the next one overwrites its results.
    """
    poller.start(first)
    function, feed, model, flag = poller.function, poller.feed, poller.programs.model, _STOP_FLAGS[poller.mode]
    before, after = callbacks.batch_hooks(poller.mode)
    # Compile before the feed allocates, so that the feed sees how much memory is really left.
    specs, last, pacer = feed.specs, None, _Pacer(poller)
    step = None if specs is None else function.step_for(specs)
    others = Lockstep(poller, flag) if feed.backend.group.size > 1 else None
    version = poller.programs.assumptions_version() if before or after else None
    with InterruptGuard() as guard:
        for number, batch in enumerate(batches, first):
            for hook in before:
                hook(number, {})
            if step is None or batch.specs is not specs:
                specs, step = batch.specs, function.step_for(batch.specs)
            feed.deliver(batch, step)
            poller.admit(batch)
            if others:
                others.before_step(batch, step)
            if poller.ended:
                break
            try:
                guard.whole(others.run if others else step.run)
            except Exception as error:
                error.add_note(f"It came from step {number} on {', '.join(d.name for d in feed.backend.devices)}.")
                raise
            last = step
            if after:
                _report(after, number, _Logs(poller, step))
            if others:
                others.after_step()
            if collect:
                collect(step, len(batch.rows))
            if getattr(model, flag):
                break
            pacer.count_step()
    if others:
        others.after_batches()
    if version is not None and version != poller.programs.assumptions_version():
        warnings.warn(_CHANGED_MIDWAY, stacklevel=2)
    return last


def read_logs(poller: ErrorPoller, step: Step) -> dict[str, Any]:
    """What the latest step returned, as one flat dict of numbers. This waits for the devices."""
    poller.poll()
    logs = step.results()
    if not isinstance(logs, dict):
        raise TypeError(f"A training or test step must return a dict of logs, but returned a {type(logs).__name__}.")
    logs = dict(_flat(logs))
    # The failed step was rolled back along with its metrics, so put its NaN back in the logs.
    return logs | {"loss": math.nan} if poller.ended and math.isfinite(logs.get("loss", 0)) else logs


def _flat(logs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in logs.items():
        if isinstance(value, dict):
            yield from _flat(value)
        else:
            yield name, float(value) if isinstance(value, np.ndarray) and not value.ndim else value


class _Logs(Mapping[str, Any]):
    """A batch's logs, fetched from the device only when a callback reads them."""

    def __init__(self, poller: ErrorPoller, step: Step) -> None:
        self._poller, self._step = poller, step

    @cached_property
    def _values(self) -> dict[str, Any]:
        return (
            {"outputs": self._step.results()} if self._poller.mode == "predict" else read_logs(self._poller, self._step)
        )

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
    if (kept := reference()) is not None:  # a callback kept them, so fetch them before they are overwritten
        kept.copy()


class _Pacer:
    """Limits how far the host runs ahead of the devices, so that Ctrl-C, errors and progress show promptly."""

    def __init__(self, poller: ErrorPoller) -> None:
        self._poller = poller
        self._group_size = self._left = 1
        self._wait: Callable[[], None] = lambda: None
        self._started = time.monotonic()

    def count_step(self) -> None:
        self._left -= 1
        if self._left:
            return
        wait, self._wait = self._wait, self._poller.feed.backend.mark()
        wait()
        now = time.monotonic()
        self._poller.hurry(now)
        fitting = self._group_size * _GROUP_SECONDS / max(now - self._started, 1e-9)
        self._group_size = self._left = max(1, int(min(fitting, 2 * self._group_size)))
        self._started = now
