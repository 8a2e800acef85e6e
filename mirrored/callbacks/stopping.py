"""Callbacks that end training before the last epoch."""

import math
from typing import Any

from mirrored.callbacks.callback import Callback
from mirrored.callbacks.monitor import MonitorCallback

_BATCHES_BETWEEN_LOOKS = 50


class EarlyStopping(MonitorCallback):
    """Ends `fit` when a log stops improving.

    - `monitor`: the log to watch.
    - `min_delta`: a change must be larger than this to count as an improvement.
    - `patience`: the number of epochs without improvement after which training stops.
    - `verbose`: 1 prints a line when it stops or restores weights.
    - `mode`: "min" or "max" says which way is better. "auto" tells from the metric.
    - `baseline`: if given, an improvement restarts the count of epochs only if it also beats this value.
    - `restore_best_weights`: end `fit` with the weights of the best epoch, whether or not it stopped early. They are
      kept in host memory.
    - `start_from_epoch`: the number of epochs to ignore at the start.

    Afterwards, `best` is the best value and `best_epoch` is its epoch, counted from 0.
    """

    _remembered = ("best", "wait", "stopped_epoch", "best_epoch", "best_weights")

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode, min_delta=min_delta)
        if patience < 0:
            raise ValueError(f"`patience` cannot be negative, but got {patience}.")
        self.patience, self.verbose, self.baseline = patience, verbose, baseline
        self.restore_best_weights, self.start_from_epoch = restore_best_weights, start_from_epoch
        self._reset()

    def _reset(self) -> None:
        self.best = None
        self.wait = self.stopped_epoch = self.best_epoch = 0
        self.best_weights: list[Any] | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._reset()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        value = self.get_monitor_value(logs)
        if value is None or epoch < self.start_from_epoch:
            return
        self.wait += 1
        if self._is_improvement(value, self.best):
            self.best, self.best_epoch = value, epoch
            if self.restore_best_weights:
                self.best_weights = self.model.get_weights()
            if self._is_improvement(value, self.baseline):
                self.wait = 0
        elif self.wait >= self.patience:
            self.stopped_epoch = epoch
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        if self.verbose and self.stopped_epoch:
            self._print(f"Epoch {self.stopped_epoch + 1}: early stopping, as {self.monitor} no longer improves.")
        if self.best_weights is not None:
            self.model.set_weights(self.best_weights)
            if self.verbose:
                self._print(f"The weights are now those of the best epoch, {self.best_epoch + 1}.")

    def _set_state(self, state: dict[str, Any]) -> None:
        super()._set_state(state)
        if self.stopped_epoch:
            self.model.stop_training = True


class TerminateOnNaN(Callback):
    """Ends `fit` once the loss is NaN or infinite, or with `raise_error` raises a `RuntimeError`.

    Without this callback, `fit` raises a `ValueError` at such a step, or under loss scaling skips it. In every case the
    step is not applied to the weights.

    It reads the loss only at the first batch, every 50th and the last, so that the host seldom waits for the device.
    That misses nothing, because a NaN stays in the epoch's running mean.
    """

    def __init__(self, raise_error: bool = False) -> None:
        self.raise_error = raise_error

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch % _BATCHES_BETWEEN_LOOKS == 0 or batch + 1 == (self.params or {}).get("steps"):
            self._check(logs, f"by batch {batch}")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self.model.stop_training:  # with a generator, we could not tell which batch was the last
            self._check(logs, f"in epoch {epoch + 1}")

    def _check(self, logs: Any, when: str) -> None:
        loss = (logs or {}).get("loss")
        if loss is None or math.isfinite(loss):
            return
        message = f"Training stopped: the loss became {loss} {when}."
        if self.raise_error:
            raise RuntimeError(message)
        self._print(f"\n{message}")
        self.model.stop_training = True
