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
    """Override the hooks that you need. Each fires once in a process, however many replicas there are.

    Reading a batch's `logs` makes the host wait for the device, so read them only when you need them.
    """

    params: Any = None
    _model: Any = None
    _remembered: tuple[str, ...] = ()  # the attributes that make up its state

    @property
    def model(self) -> Any:
        """After a run it is held weakly, so that deleting the model frees its memory. Then this is None."""
        return self._model() if isinstance(self._model, weakref.ref) else self._model

    def set_model(self, model: Any) -> None:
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
        """Whether it is known to change nothing that a step depends on."""
        return False

    def _release(self, model: Any) -> None:
        if self._model is model:
            self._model = weakref.ref(model)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None} if isinstance(self._model, weakref.ref) else vars(self)

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params

    def _get_state(self) -> dict[str, Any]:
        """What it needs to go on after a restart. Each value is ready for JSON, or is a list of arrays."""
        return {name: getattr(self, name) for name in self._remembered}

    def _set_state(self, state: dict[str, Any]) -> None:
        """Go on from what `_get_state` gave. Call it after `on_train_begin`, which starts afresh."""
        for name in self._remembered:
            setattr(self, name, state[name])

    def on_train_begin(self, logs: Any = None) -> None:
        """At the start of `fit`."""

    def on_train_end(self, logs: Any = None) -> None:
        """At the end of `fit`, with the last epoch's logs."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Epochs count from 0."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """After validation, whose logs start with `val_`. Later callbacks see what is added to `logs`."""

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        """The older name of `on_train_batch_begin`."""

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        """The older name of `on_train_batch_end`."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Batches count from 0 in each epoch."""
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """`logs` holds the metrics of the epoch so far."""
        self.on_batch_end(batch, logs)

    def on_test_begin(self, logs: Any = None) -> None:
        """At the start of `evaluate` or of validation."""

    def on_test_end(self, logs: Any = None) -> None:
        """At the end of `evaluate` or of validation."""

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Before each batch of `evaluate` or of validation."""

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        """`logs` holds the metrics so far."""

    def on_predict_begin(self, logs: Any = None) -> None:
        """At the start of `predict`."""

    def on_predict_end(self, logs: Any = None) -> None:
        """At the end of `predict`."""

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Before each batch of `predict`."""

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        """After each batch of `predict`."""


HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class History(Callback):
    """What `fit` returns: `history` maps each log's name to its value in each of the epochs in `epoch`."""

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
        """Draw a panel for each log, or each of `metrics`, with its training and validation curves.

        Returns the matplotlib figure, after saving it if `to_file` is given.
        """
        return curves.plot(self.history, self._epochs_of, metrics, to_file if joined().is_chief else None)


class LambdaCallback(Callback):
    """A callback made of functions, each passed under the name of its hook and taking that hook's arguments."""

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
