"""Polling the devices for errors during a run, and turning those into messages."""

import math
import time
import warnings

import numpy as np

from mirrored.training.checks.finite_state import NOT_FINITE
from mirrored.training.checks.nan_check import losses_in
from mirrored.training.compiled import ModelPrograms, StepFunction
from mirrored.training.data.array_feed import ArrayFeed
from mirrored.training.data.arrays import Data
from mirrored.training.data.diagnosis import bad_rows
from mirrored.training.data.feed import Batch, Feed

# A poll stalls the GPU, so it is rare. An iterable's batches are kept until the next poll, so they need it sooner.
_SECONDS = 0.5
_STEPS = 32
_KEPT_BYTES = 128 << 20

_ADVICE_ON_DATA = "Fill in or leave out such rows, or mask them in the model with `ops.where` before any arithmetic."
_ADVICE_ON_MODEL = "Scale the inputs and targets, or look for a division, logarithm or root of zero in the model."
_ADVICE_ON_TRAINING = "If training has diverged, lower the learning rate or set `clipnorm`."


class ErrorPoller:
    """Polls for the errors of one mode in one call. If `lenient`, a non-finite loss ends the run without raising."""

    def __init__(self, programs: ModelPrograms, mode: str, feed: Feed, lenient: bool = False) -> None:
        self.programs, self.mode, self.feed = programs, mode, feed
        self.ended = False
        self._lenient, self._has_warned = lenient, False
        self._recent: list[Batch] = []  # since the last poll
        self._next_function: StepFunction | None = None

    def look_ahead(self) -> None:
        """Check for changes to the model now, while the devices are busy, and not when the next epoch starts."""
        self._next_function = self.programs.function(self.mode)

    def start(self, first: int = 0) -> None:
        """Begin an epoch, or any other run that resets the metrics, at its step `first`."""
        self._first = first
        self.function, self._next_function = self._next_function or self.programs.function(self.mode), None
        self.function.nan_check.reset()
        self._recent.clear()
        self._seen, self._left, self._polled = 0, 1.0, time.monotonic()

    def admit(self, batch: Batch) -> None:
        """Record a batch, and poll if that is due. Call it just before the launch, so that the device idles least."""
        if self._left <= 0:
            self.poll()
        elif not self._recent:
            self._left = self._steps_between_polls(batch)
        self._left -= 1
        self._recent.append(batch)

    def hurry(self, now: float) -> None:
        """Make the next `admit` poll, if the last poll was long ago."""
        if now - self._polled > _SECONDS:
            self._left = 0

    def _steps_between_polls(self, batch: Batch) -> float:
        if isinstance(self.feed, ArrayFeed):
            return _STEPS if self.feed.backend.devices[0].kind == "cpu" else math.inf
        return min(_STEPS, _KEPT_BYTES // max(1, len(batch.rows) * sum(batch.row_bytes)))

    def poll(self) -> None:
        """Raise the first fault since the last poll, if there was one. This waits for the devices."""
        if not self._recent:
            return
        nan_check, fault = self.function.nan_check, self.function.faults.take()
        if noted := self._batch(nan_check.first_noted()):
            self._report_loss(noted)
        if fault:
            self._report_fault(fault, nan_check.steps())
        self._seen += len(self._recent)
        self._left, self._polled = self._steps_between_polls(self._recent[-1]), time.monotonic()
        self._recent.clear()

    def _batch(self, number: int) -> Batch | None:
        return self._recent[number - self._seen] if 0 <= number - self._seen < len(self._recent) else None

    def _report_loss(self, batch: Batch) -> None:
        """Report a non-finite loss if the data caused it. Any other is logged, or is handled by loss scaling."""
        if self.mode == "test" and (rows := bad_rows(batch, self._has_bad_loss)):
            raise ValueError(f"The loss is NaN or infinite. {rows} {_ADVICE_ON_DATA}")
        if self.mode == "train" and not self._has_warned and (rows := bad_rows(batch)):
            self._has_warned = True
            warnings.warn(
                f"A step was skipped because its loss is NaN or infinite. {rows} {_ADVICE_ON_DATA}", stacklevel=2
            )

    def _report_fault(self, fault: str, number: int) -> None:
        batch = self._batch(number) if "NaN" in fault else None
        rows = bad_rows(batch, self._has_bad_loss) if batch else ""
        if fault != NOT_FINITE:
            raise ValueError(f"{fault} {rows}".strip())
        advice = f"{rows} {_ADVICE_ON_DATA}" if rows else self._model_advice(batch, number)
        step = self._first + number
        message = f"{fault} Training stopped at step {step} of the epoch, with the weights from before it. {advice}"
        if not self._lenient:
            raise ValueError(message)
        self.ended = True
        warnings.warn(message, stacklevel=2)

    def _model_advice(self, batch: Batch | None, number: int) -> str:
        """Explain a NaN that the data did not cause. Later steps were skipped, so this one can be replayed."""
        is_alone = self.feed.backend.group.size == 1
        cause = self.function.cause_of_nan(batch.data.take(batch.rows)) if batch and is_alone else ""
        has_trained = number or int(getattr(self.programs.model.optimizer, "iterations", 1)) or "optimizer" in cause
        sentences = "The batch's data are finite.", cause, _ADVICE_ON_MODEL, _ADVICE_ON_TRAINING if has_trained else ""
        return " ".join(filter(None, sentences))

    def _has_bad_loss(self, data: Data, row: int) -> bool:
        """Whether the test loss of this row alone is not finite. True if the model cannot be tested."""
        self.programs.model.reset_metrics()
        try:
            logs = self.programs.function("test")(data.take(range(row, row + 1)))
        except Exception:  # it must not hide the fault that is being explained
            return True
        return not all(np.isfinite(loss).all() for loss in losses_in(logs))
