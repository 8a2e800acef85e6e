"""The hooks through which `fit`, `evaluate` and `predict` report."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored.callbacks import curves
from mirrored.cluster.joining import joined
from mirrored.serialization import serialize


class Callback:
    """The base class for code that runs during `fit`, `evaluate` and `predict`. Override the hooks that you need.

    Each hook fires once in a process, however many replicas there are. In a hook, `self.model` is the model, and
    `self.params` is a dict with "epochs", "steps" and "verbose". Set `self.model.stop_training = True` to end `fit`.

    `logs` maps names such as "loss" to values. Reading a batch's `logs` makes the host wait for the device, which slows
    training, so read them only when you need them.

    ```pycon
    >>> class StopWhenGood(mirrored.callbacks.Callback):
    ...     def on_epoch_end(self, epoch, logs=None):
    ...         self.model.stop_training = logs["loss"] < 0.01
    >>> model = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> model.fit(np.zeros((8, 4)), np.zeros(8), epochs=100, verbose=0, callbacks=[StopWhenGood()]).epoch
    [0]

    ```
    """

    params: Any = None
    _model: Any = None
    _remembered: tuple[str, ...] = ()  # the attributes that a backup saves

    @property
    def model(self) -> Any:
        """The model that is being run.

        After the run it is held by a weak reference, so that deleting the model frees its memory. This is then None.
        """
        return self._model() if isinstance(self._model, weakref.ref) else self._model

    def set_model(self, model: Any) -> None:
        """Set `model`. `fit`, `evaluate` and `predict` call this before any hook."""
        self._model = model

    @property
    def _is_chief(self) -> bool:
        """Whether this process is the one that prints and writes, if several run the model."""
        group = getattr(self.model, "_group", None)
        return group is None or group.is_chief

    def _print(self, text: str) -> None:
        if self._is_chief:
            print(text)

    def _only_reports(self) -> bool:
        """Whether this callback is known to change nothing that a step depends on."""
        return False

    def _release(self, model: Any) -> None:
        if self._model is model:
            self._model = weakref.ref(model)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None} if isinstance(self._model, weakref.ref) else vars(self)

    def set_params(self, params: dict[str, Any]) -> None:
        """Set `params`, the dict that describes the run. It is called before any hook."""
        self.params = params

    def _get_state(self) -> dict[str, Any]:
        """Return the state that a backup must hold. Each value is ready for JSON, or is a list of arrays."""
        return {name: getattr(self, name) for name in self._remembered}

    def _set_state(self, state: dict[str, Any]) -> None:
        """Restore what `_get_state` returned. Call it after `on_train_begin`, which resets the state."""
        for name in self._remembered:
            setattr(self, name, state[name])

    def on_train_begin(self, logs: Any = None) -> None:
        """Called at the start of `fit`."""

    def on_train_end(self, logs: Any = None) -> None:
        """Called at the end of `fit`, with the last epoch's logs."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Called at the start of each epoch of `fit`. `epoch` counts from 0."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Called after each epoch and its validation, whose logs have names that start with `val_`.

        Entries that you add to `logs` are seen by later callbacks, and end up in the `History`.
        """

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        """The older name of `on_train_batch_begin`."""

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        """The older name of `on_train_batch_end`."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Called before each training batch. `batch` counts from 0 in each epoch."""
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Called after each training batch. `logs` holds the loss and metrics over the epoch so far."""
        self.on_batch_end(batch, logs)

    def on_test_begin(self, logs: Any = None) -> None:
        """Called at the start of `evaluate` or of validation."""

    def on_test_end(self, logs: Any = None) -> None:
        """Called at the end of `evaluate` or of validation, with its logs."""

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Called before each batch of `evaluate` or of validation."""

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        """Called after each batch of `evaluate` or of validation. `logs` holds the loss and metrics so far."""

    def on_predict_begin(self, logs: Any = None) -> None:
        """Called at the start of `predict`."""

    def on_predict_end(self, logs: Any = None) -> None:
        """Called at the end of `predict`."""

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Called before each batch of `predict`."""

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        """Called after each batch of `predict`. `logs["outputs"]` holds the batch's outputs."""


HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class History(Callback):
    """The record of a `fit`, which returns it.

    `history` is a dict from each log's name, such as "loss" or "val_accuracy", to a list of its values, one for each
    epoch that produced it. `epoch` lists the epochs that ran.
    """

    def __init__(self) -> None:
        self.history: dict[str, list[Any]] = {}
        self.epoch: list[int] = []
        self._epochs_of: dict[str, list[int]] = {}  # validation may skip some

    def _only_reports(self) -> bool:
        return type(self) is History

    def on_train_begin(self, logs: Any = None) -> None:
        self.epoch = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.epoch.append(epoch)
        for name, value in (logs or {}).items():
            self.history.setdefault(name, []).append(value)
            self._epochs_of.setdefault(name, []).append(epoch)
        if self.model is not None:
            self.model.history = self

    def _get_state(self) -> dict[str, Any]:
        state = serialize({"epoch": self.epoch, "names": list(self.history), "epochs_of": self._epochs_of})
        for i, values in enumerate(self.history.values()):
            plain = all(isinstance(value, int | float | str | list | dict | None) for value in values)
            state[f"values_{i}"] = serialize(values) if plain else [np.asarray(value) for value in values]
        return state

    def _set_state(self, state: dict[str, Any]) -> None:
        self.epoch, self._epochs_of = serialize([state["epoch"], state["epochs_of"]])  # copies
        self.history = {
            name: [value[()] if isinstance(value, np.ndarray) else value for value in state[f"values_{i}"]]
            for i, name in enumerate(state["names"])
        }

    def plot(self, to_file: str | os.PathLike[str] | None = None, *, metrics: Sequence[str] | None = None) -> Any:
        """Plot the training and validation curves, with a panel for each log or for each name in `metrics`.

        Returns the Matplotlib figure, after saving it if `to_file` is given. This needs Matplotlib.
        """
        return curves.plot(self.history, self._epochs_of, metrics, to_file if joined().is_chief else None)


class LambdaCallback(Callback):
    """A callback made of plain functions, each passed under the name of its hook.

    A function takes its hook's arguments: `(epoch, logs)` for epochs, `(batch, logs)` for batches, and otherwise
    `(logs)`. Any hook of `Callback` can be named, as in `LambdaCallback(on_test_end=print)`.
    """

    def __init__(
        self,
        on_epoch_begin: Any = None,
        on_epoch_end: Any = None,
        on_train_begin: Any = None,
        on_train_end: Any = None,
        on_train_batch_begin: Any = None,
        on_train_batch_end: Any = None,
        **kwargs: Any,
    ) -> None:
        kwargs.update(
            on_epoch_begin=on_epoch_begin,
            on_epoch_end=on_epoch_end,
            on_train_begin=on_train_begin,
            on_train_end=on_train_end,
            on_train_batch_begin=on_train_batch_begin,
            on_train_batch_end=on_train_batch_end,
        )
        for name, value in kwargs.items():
            if name.startswith("on_") and name not in HOOKS:
                raise TypeError(f"A callback has no hook `{name}`. The hooks are: {', '.join(HOOKS)}.")
            if value is not None or name not in HOOKS:
                setattr(self, name, value)
