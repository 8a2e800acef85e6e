"""The epochs of `fit`, and the single pass of `evaluate` and `predict`."""

import warnings
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mirrored.callbacks.callback_list import CallbackList
from mirrored.callbacks.progress import ProgressBar
from mirrored.cluster.joining import joined
from mirrored.runtime.step import Step
from mirrored.training.data.array_feed import ArrayFeed
from mirrored.training.data.feed import Batch, Feed
from mirrored.training.loop import lockstep
from mirrored.training.loop.batches import Collect, read_logs, run_batches
from mirrored.training.loop.polling import ErrorPoller
from mirrored.training.loop.predictions import Predictions
from mirrored.training.loop.slowdown import SlowdownCheck


@dataclass(frozen=True)
class Validation:
    poller: ErrorPoller
    steps: int | None
    frequency: int | Container[int]

    def is_due(self, epoch: int) -> bool:
        return epoch in self.frequency if isinstance(self.frequency, Container) else epoch % self.frequency == 0


@dataclass(frozen=True)
class Position:
    """A position in a fit. Together with the data, it determines every later batch."""

    seed: int | None  # of the shuffling, if there is any
    epoch: int
    step: int = 0


class Recovery:
    """A fit's starting position, and hooks for backing it up and restoring it. In this base they do nothing."""

    is_resumed = False

    def __init__(self, start: Position) -> None:
        self.start = start
        self.logs: dict[str, Any] = {}  # the latest, of the epoch or of its steps so far

    def begin(self) -> None:
        """After `on_train_begin`."""

    def rejoin(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """After `on_epoch_begin` of an epoch that is resumed partway. Returns the batches to run."""
        return batches

    def after_step(self, step: Step, rows: int) -> None:
        """After `on_train_batch_end`."""

    def after_test_step(self, step: Step, rows: int) -> None:
        """After `on_test_batch_end`."""

    def before_validation(self, logs: dict[str, Any]) -> None:
        """Before validation, with the logs of the epoch's training."""

    def after_epoch(self, logs: dict[str, Any]) -> None:
        """After `on_epoch_end`."""
        self.logs = logs

    def end(self) -> None:
        """After the last epoch, before moving averages or the best weights replace the trained ones."""


@contextmanager
def reporting(
    model: Any, callbacks: Any, verbose: int | str, feed: Feed, steps: int | None, epochs: int = 1
) -> Iterator[CallbackList]:
    """Yield the callbacks of one run, with a progress bar if `verbose`, and clean up after it."""
    bar = ProgressBar(verbose)
    samples = feed.rows if steps == feed.steps else feed.batch_size and steps and steps * feed.batch_size
    params: dict[str, Any] = {
        "verbose": verbose,
        "epochs": epochs,
        "steps": steps,
        "samples": samples,
        "batch_size": feed.batch_size,
    }
    hooks = CallbackList([callbacks or [], [bar] if verbose and joined().is_chief else []], model, **params)
    try:
        yield hooks
    finally:
        bar.close()
        hooks._release(model)


def train(
    poller: ErrorPoller,
    recovery: Recovery,
    epochs: int,
    steps_per_epoch: int | None,
    validation: Validation | None,
    hooks: CallbackList,
) -> None:
    """Run the epochs of `fit`, with their validation and callbacks."""
    model, feed, start = poller.programs.model, poller.feed, recovery.start
    after_step = SlowdownCheck(poller).after(recovery.after_step)
    is_undisturbed = hooks._only_reports() and isinstance(feed, ArrayFeed) and not validation  # between epochs
    lockstep.settle(feed.backend.group, model)
    with closing(
        feed.epochs_within_passes(start.seed, steps_per_epoch or 0, start.epoch)
        if model._ends_epoch_with_data
        else feed.epochs_across_passes(start.seed, steps_per_epoch or 0, start.epoch, start.step)
    ) as schedule:
        for epoch in range(start.epoch, epochs):
            if model.stop_training or poller.ended:
                break
            first = start.step if epoch == start.epoch else 0
            hooks.on_epoch_begin(epoch)
            with (
                nullcontext(next(schedule, iter(())))
                if steps_per_epoch
                else closing(feed.batches(start.seed, epoch, first))
            ) as batches:
                rest = recovery.rejoin(batches) if first else batches
                logs = run_epoch(poller, rest, hooks, first, after_step, is_undisturbed and epoch + 1 < epochs)
            if logs is None and first:  # it was backed up after its last step
                logs = recovery.logs
            if logs is None and epoch == start.epoch and not recovery.is_resumed:
                raise _no_batches("x")
            if logs is None or (steps_per_epoch and feed.is_spent):
                warnings.warn(
                    f"`x` ran out of batches in epoch {epoch + 1} of {epochs}, so training stops. A generator can be "
                    "read only once: make it loop and set `steps_per_epoch`, or use a `utils.PyDataset`.",
                    stacklevel=3,
                )
                model.stop_training = True
            if logs is None:
                break
            if validation and validation.is_due(epoch + 1) and not poller.ended:
                recovery.before_validation(logs)
                found = evaluate(
                    validation.poller, validation.steps, hooks, "validation_data", recovery.after_test_step
                )
                logs.update({f"val_{name}": value for name, value in found.items()})
            hooks.on_epoch_end(epoch, logs)
            lockstep.settle(feed.backend.group, model)
            recovery.after_epoch(logs)


def run_epoch(
    poller: ErrorPoller,
    batches: Iterable[Batch],
    hooks: CallbackList,
    first: int = 0,
    after_step: Collect | None = None,
    looks_ahead: bool = False,
) -> dict[str, Any] | None:
    """Run the batches and return the logs, or None if there were none. A resumed epoch keeps its metrics."""
    if not first:
        poller.programs.model.reset_metrics()
    last = run_batches(poller, batches, hooks, first, after_step)
    if looks_ahead:
        poller.look_ahead()
    return None if last is None else read_logs(poller, last)


def evaluate(
    poller: ErrorPoller, steps: int | None, hooks: CallbackList, name: str = "x", after_step: Collect | None = None
) -> dict[str, Any]:
    poller.programs.model.stop_evaluating = False
    hooks.on_test_begin()
    with closing(poller.feed.batches()) as batches:
        logs = run_epoch(poller, islice(batches, steps), hooks, after_step=after_step)
    if logs is None:
        raise _no_batches(name)
    hooks.on_test_end(logs)
    return logs


def predict(poller: ErrorPoller, steps: int | None, hooks: CallbackList) -> Any:
    feed = poller.feed
    predictions = Predictions(
        min(feed.rows, steps * feed.batch_size) if feed.rows and feed.batch_size and steps else None
    )
    poller.programs.model.stop_predicting = False
    hooks.on_predict_begin()
    with closing(feed.batches()) as batches:
        if not run_batches(poller, islice(batches, steps), hooks, collect=predictions.add):
            raise _no_batches("x")
    poller.poll()
    outputs = predictions.result()
    hooks.on_predict_end()
    return outputs


def _no_batches(name: str) -> ValueError:
    return ValueError(
        f"`{name}` is empty: it gave no batches. A generator that has been read to its end stays empty, so make "
        "a new one, or use a `utils.PyDataset`."
    )
