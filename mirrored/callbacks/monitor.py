"""Watching one log for improvement."""

import warnings
from typing import Any

import numpy as np

from mirrored.callbacks.callback import Callback


class MonitorCallback(Callback):
    """Keeps the `best` value of the log `monitor`. Only a change of more than `min_delta` is an improvement.

    `mode` is "min", "max", or "auto" to tell from the metric which way is better.
    """

    _remembered: tuple[str, ...] = ("best",)

    def __init__(
        self, monitor: str = "val_loss", mode: str = "auto", baseline: float | None = None, min_delta: float = 0
    ) -> None:
        if mode not in ("auto", "min", "max"):
            raise ValueError(f'`mode` must be "auto", "min" or "max", but got {mode!r}.')
        self.monitor, self.mode, self.min_delta = monitor, mode, abs(min_delta)
        self.best = None if baseline is None else float(baseline)

    def get_monitor_value(self, logs: Any) -> float | None:
        """Return the monitored log as a float. If `logs` lacks it, warn and return None."""
        value = (logs or {}).get(self.monitor)
        if value is None:
            message = f"{type(self).__name__} watches {self.monitor!r}, but the logs are {list(logs or {})}."
            warnings.warn(message, stacklevel=2)
            return None
        if np.size(value) != 1:
            raise ValueError(
                f"{type(self).__name__} needs one number to watch, but {self.monitor!r} has shape {np.shape(value)}. "
                "Give the metric an `average`, or a single threshold."
            )
        return float(np.asarray(value).item())

    def _is_improvement(self, value: float, reference: float | None) -> bool:
        higher = self._higher_is_better()  # first, so that a missing `mode` shows in the first epoch
        if reference is None:
            return True
        return value - self.min_delta > reference if higher else value + self.min_delta < reference

    def _higher_is_better(self) -> bool:
        if self.mode != "auto":
            return self.mode == "max"
        name = self.monitor.removeprefix("val_")
        if name.endswith("loss"):
            return False
        if direction := self.model._direction_of(name):
            return direction == "up"
        if name.endswith(("acc", "accuracy", "auc")):
            return True
        raise ValueError(
            f"{type(self).__name__} cannot tell whether {self.monitor!r} should rise or fall. "
            'Pass `mode="max"` or `mode="min"`.'
        )
