"""Saving the model while it trains."""

import math
import os
import re
import string
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mirrored.callbacks.monitor import MonitorCallback


class ModelCheckpoint(MonitorCallback):
    """Saves the model or its weights during `fit`. Saves are atomic, so a crash never leaves half a file.

    - `filepath`: a name that ends in `.keras` or `.h5`, or with `save_weights_only` in `.weights.h5`. It may hold
      fields such as `{epoch:02d}`, `{val_loss:.2f}` and, when saving by steps, `{batch}`. Epochs and batches count from
      1 there.
    - `monitor`: the log by which `save_best_only` judges.
    - `verbose`: 1 prints a line for each save, or for why there was none.
    - `save_best_only`: save only when `monitor` beats every earlier value, those of earlier calls to `fit` included. A
      NaN or missing value never replaces the best.
    - `save_weights_only`: call `save_weights` in place of `save`.
    - `mode`: "min" or "max" says which way is better. "auto" tells from the metric.
    - `save_freq`: "epoch", or a number of steps.
    - `initial_value_threshold`: a value that `monitor` must beat for the first save, with `save_best_only`.

    To resume an interrupted `fit` exactly, use `BackupAndRestore`.
    """

    _remembered = ("best", "_steps", "_written")

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        initial_value_threshold: float | None = None,
    ) -> None:
        super().__init__(monitor, mode, initial_value_threshold)
        if save_freq != "epoch" and not is_count(save_freq):
            raise ValueError(f'`save_freq` must be "epoch" or a number of steps, at least 1, but got {save_freq!r}.')
        self.filepath, self.verbose, self.save_freq = os.fspath(filepath), verbose, save_freq
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        is_for_weights = self.filepath.endswith(".weights.h5")
        if is_for_weights != bool(save_weights_only) or not self.filepath.endswith((".keras", ".h5", ".hdf5")):
            raise ValueError(
                "`filepath` must end in `.weights.h5` with `save_weights_only=True`, and in `.keras` or `.h5` "
                f"without it, but got {self.filepath!r}."
            )
        self._epoch = self._steps = 0
        self._written: list[str] = []  # in this fit
        self._spared: Collection[str] = ()  # files not to overwrite: a later, interrupted `fit` wrote them

    def on_train_begin(self, logs: Any = None) -> None:
        self._written, self._spared = [], ()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps += 1
        if not isinstance(self.save_freq, str) and self._steps % self.save_freq == 0:
            self._save({**(logs or {}), "epoch": self._epoch + 1, "batch": batch + 1})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.save_freq == "epoch":
            self._save({**(logs or {}), "epoch": epoch + 1})

    def _save(self, fields: dict[str, Any]) -> None:
        best = self.best
        if self.save_best_only:
            value = fields.get(self.monitor)
            if value is None or np.size(value) != 1:
                problem = f"is not among {list(fields)}" if value is None else "is not one number"
                warnings.warn(f"ModelCheckpoint cannot tell the best model: {self.monitor!r} {problem}.", stacklevel=2)
                if best is not None:  # a model of unknown worth must not replace the best one
                    return
            elif math.isnan(best := float(np.asarray(value).item())) or not self._is_improvement(best, self.best):
                self._say(fields, f"{self.monitor} is {best:.5f}, which is not the best so far.")
                return
        path = _PathFormatter().vformat(self.filepath, (), fields)
        if path not in self._spared:
            if self._is_chief:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            (self.model.save_weights if self.save_weights_only else self.model.save)(path)
            self._say(fields, f"saved {path}")
        self.best = best
        if path not in self._written:
            self._written = [*self._written, path]

    def _say(self, fields: dict[str, Any], message: str) -> None:
        if self.verbose:
            start = "\n" if "batch" in fields else ""  # the progress bar is on the line
            self._print(f"{start}Epoch {fields['epoch']}: {message}")


def is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value > 0)


class _PathFormatter(string.Formatter):
    """Formats `filepath` safely: a field is a log's name, never an expression, and no value can add a folder."""

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, str]:
        if field_name not in kwargs:
            raise KeyError(f"ModelCheckpoint's `filepath` has the field {field_name!r}, but there are {list(kwargs)}.")
        return kwargs[field_name], field_name

    def format_field(self, value: Any, format_spec: str) -> str:
        return re.sub(r"[/\\\0]|^\.+$", "_", format(value, format_spec))
