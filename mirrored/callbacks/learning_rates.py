"""Callbacks that set the learning rate between epochs. It lives on the device, so nothing is compiled again."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mirrored.callbacks.callback import Callback
from mirrored.callbacks.monitor import MonitorCallback


class LearningRateScheduler(Callback):
    """Sets the optimizer's learning rate at the start of each epoch, and logs it as "learning_rate".

    `schedule(epoch, rate)` or `schedule(epoch)` returns the new rate, where `epoch` counts from 0 and `rate` is the
    current one. `verbose=1` prints it. To change the rate at every step, give the optimizer one of
    `optimizers.schedules` instead.
    """

    def __init__(self, schedule: Callable[..., Any], verbose: int = 0) -> None:
        self.schedule, self.verbose = schedule, verbose

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        optimizer = self.model.optimizer
        rate = (
            self.schedule(epoch, float(optimizer.learning_rate)) if _takes_two(self.schedule) else self.schedule(epoch)
        )
        value = np.asarray(rate)
        if value.ndim or value.dtype.kind not in "iuf" or not math.isfinite(value):
            raise ValueError(f"`schedule` must return a number, but returned {rate!r} for epoch {epoch}.")
        optimizer.learning_rate = float(value)
        if self.verbose:
            self._print(f"\nEpoch {epoch + 1}: the learning rate is {float(value):.6g}.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        _log_rate(self.model, logs)


class ReduceLROnPlateau(MonitorCallback):
    """Lowers the learning rate when a log stops improving, and logs the rate as "learning_rate".

    - `monitor`: the log to watch.
    - `factor`: what the rate is multiplied by, less than 1.
    - `patience`: the number of epochs without improvement that triggers a reduction.
    - `verbose`: 1 prints a line for each reduction.
    - `mode`: "min" or "max" says which way is better. "auto" tells from the metric.
    - `min_delta`: a change must be larger than this to count as an improvement.
    - `cooldown`: the number of epochs to wait after a reduction before counting again.
    - `min_lr`: the rate never goes below this.
    """

    _remembered = ("best", "wait", "cooldown_counter")

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 0,
        mode: str = "auto",
        min_delta: float = 0.0001,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta=min_delta)
        if not 0 <= factor < 1:
            raise ValueError(f"`factor` must be at least 0 and less than 1, but got {factor}.")
        self.factor, self.patience, self.verbose = factor, patience, verbose
        self.cooldown, self.min_lr = cooldown, min_lr
        self.wait = self.cooldown_counter = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self.best = None
        self.wait = self.cooldown_counter = 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        rate, value = _log_rate(self.model, logs), self.get_monitor_value(logs)
        if value is None:
            return
        self.cooldown_counter = max(self.cooldown_counter - 1, 0)
        if self._is_improvement(value, self.best):
            self.best, self.wait = value, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience and rate > np.float32(self.min_lr):
                self._reduce(epoch, max(rate * self.factor, self.min_lr))

    def _reduce(self, epoch: int, rate: float) -> None:
        self.model.optimizer.learning_rate = rate
        self.wait, self.cooldown_counter = 0, self.cooldown
        if self.verbose:
            self._print(f"Epoch {epoch + 1}: {self.monitor} has stalled, so the learning rate falls to {rate:.6g}.")


def _log_rate(model: Any, logs: Any) -> float:
    rate = float(model.optimizer.learning_rate)
    if logs is not None:
        logs["learning_rate"] = rate
    return rate


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(0, 0.0)
    except TypeError:
        return False
    return True
