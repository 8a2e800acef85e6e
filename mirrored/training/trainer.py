"""`fit`, `evaluate` and `predict`."""

import threading
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, count, islice
from typing import Any

import numpy as np

from mirrored import seeds
from mirrored.callbacks.callback import History
from mirrored.callbacks.callback_list import CallbackList
from mirrored.callbacks.progress import ProgressBar
from mirrored.devices.device import devices_in_force
from mirrored.devices.discovery import default_device
from mirrored.training.compiled import Compiled
from mirrored.training.data import Data
from mirrored.training.feed import Batch, Feed
from mirrored.training.loop import read_logs, run_batches
from mirrored.training.predictions import Predictions
from mirrored.training.steps import Trainable

_DEFAULT_BATCH_SIZE = 32


class Trainer(Trainable):
    """Runs a model's steps on the devices in force, or else on those that it last saw."""

    history: History | None = None
    stop_training = stop_evaluating = stop_predicting = False
    _programs: Compiled | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._turn = threading.RLock()
        self._remember_scope()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_turn", "_programs", "_devices")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turn=threading.RLock())
        self._remember_scope()

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Container[int] = 1,
    ) -> History:
        """Train until epoch `epochs`. `batch_size` is that of the whole batch, however many replicas share it.

        With `steps_per_epoch`, an epoch goes on where the last one stopped, and the data repeat as needed.
        """
        _check_counts(0, epochs=epochs, initial_epoch=initial_epoch)
        _check_counts(1, batch_size=batch_size, steps_per_epoch=steps_per_epoch, validation_steps=validation_steps)
        _check_counts(1, validation_batch_size=validation_batch_size)
        _check_counts(1, validation_freq=None if isinstance(validation_freq, Container) else validation_freq)
        data, held_out = self._split(self._data(x, y, sample_weight), validation_data, validation_split)
        data = data.with_class_weight(class_weight) if class_weight else data
        self._require_compiled("fit")
        with self._running() as programs:
            reused = epochs - initial_epoch > 1
            feed = _feed(data, batch_size, programs, reused)
            test_feed = held_out and _feed(held_out, validation_batch_size or batch_size, programs, reused)
            steps, batches = steps_per_epoch or feed.steps, _endless(feed, shuffle, initial_epoch)
            history, logs = History(), dict[str, Any]()
            with self._callbacks([callbacks or [], history], verbose, feed, steps, epochs) as hooks:
                self.stop_training = False
                hooks.on_train_begin()
                for epoch in range(initial_epoch, epochs):
                    hooks.on_epoch_begin(epoch)
                    logs = self._run_epoch(programs, "train", feed, islice(batches, steps), hooks)
                    if test_feed and _is_due(epoch + 1, validation_freq):
                        found = self._run_test(programs, test_feed, validation_steps, hooks)
                        logs.update({f"val_{name}": value for name, value in found.items()})
                    hooks.on_epoch_end(epoch, logs)
                    if self.stop_training:
                        break
                hooks.on_train_end(logs)
        self.history = history
        return history

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """The loss, or a list of the loss and the metrics, or with `return_dict` a dict of them."""
        _check_counts(1, batch_size=batch_size, steps=steps)
        data = self._data(x, y, sample_weight)
        self._require_compiled("evaluate")
        with self._running() as programs:
            feed = _feed(data, batch_size, programs)
            with self._callbacks(callbacks, verbose, feed, min(steps or feed.steps, feed.steps)) as hooks:
                logs = self._run_test(programs, feed, steps, hooks)
        return logs if return_dict else _as_values(logs)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """The outputs for every row of `x`, in order, as arrays."""
        _check_counts(1, batch_size=batch_size, steps=steps)
        data = self._data(x)
        with self._running() as programs:
            feed, function = _feed(data, batch_size, programs), programs.function("predict")
            predictions = Predictions(min(feed.rows, (steps or feed.steps) * feed.batch_size))
            with self._callbacks(callbacks, verbose, feed, min(steps or feed.steps, feed.steps)) as hooks:
                self.stop_predicting = False
                hooks.on_predict_begin()
                batches = self._until("stop_predicting", islice(feed.batches(range(feed.rows)), steps))
                for step, rows in run_batches(function, feed, batches, hooks, "predict"):
                    predictions.add(step, rows)
                function.faults.raise_first()
                outputs = predictions.result()
                hooks.on_predict_end()
        return outputs

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, class_weight: Any = None, return_dict: bool = False
    ) -> Any:
        data = self._data(x, y, sample_weight)
        return self._on_batch("train", data.with_class_weight(class_weight) if class_weight else data, return_dict)

    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False) -> Any:
        return self._on_batch("test", self._data(x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        return self.predict(x, len(self._data(x)), verbose=0)

    def _on_batch(self, mode: str, data: Data, return_dict: bool) -> Any:
        self._require_compiled(f"{mode}_on_batch")
        self.stop_training = self.stop_evaluating = False
        with self._running() as programs:
            feed = _feed(data, len(data), programs)
            logs = self._run_epoch(programs, mode, feed, feed.batches(range(feed.rows)), CallbackList())
        return logs if return_dict else _as_values(logs)

    def _data(self, x: Any, y: Any = None, sample_weight: Any = None) -> Data:
        return Data.of(x, y, sample_weight, "float64" if self.compute_dtype == "float64" else "float32")

    def _split(self, data: Data, validation_data: Any, validation_split: float) -> tuple[Data, Data | None]:
        if validation_data is None:
            return data.split(validation_split) if validation_split else (data, None)
        if not isinstance(validation_data, list | tuple):
            validation_data = (validation_data,)
        if not 1 <= len(validation_data) <= 3 or (len(validation_data) == 1) != (len(data.nest) == 1):
            raise ValueError("`validation_data` must be (x, y) or (x, y, sample_weight), with y only if `fit` has one.")
        return data, self._data(*validation_data)

    def _require_compiled(self, method: str) -> None:
        if not self.compiled:
            raise ValueError(f"Call `compile(optimizer, loss)` on model {self.name!r} before `{method}`.")

    @contextmanager
    def _running(self) -> Iterator[Compiled]:
        with self._turn:
            devices = self._devices = devices_in_force() or self._devices or (default_device(),)
            if self._programs is None or self._programs.devices != devices:
                self._programs = Compiled(self, devices)
            programs = self._programs
            try:
                yield programs
            except BaseException:
                programs.clear_faults()  # or one that nobody has seen yet would void the next run
                raise

    @contextmanager
    def _callbacks(
        self, callbacks: Any, verbose: int | str, feed: Feed, steps: int, epochs: int = 1
    ) -> Iterator[CallbackList]:
        bar = ProgressBar(verbose)
        samples = feed.rows if steps == feed.steps else steps * feed.batch_size
        params: dict[str, Any] = {
            "verbose": verbose,
            "epochs": epochs,
            "steps": steps,
            "samples": samples,
            "batch_size": feed.batch_size,
        }
        try:
            yield CallbackList([callbacks or [], [bar] if verbose else []], self, **params)
        finally:
            bar.close()

    def _until(self, flag: str, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            if getattr(self, flag):
                return

    def _run_epoch(
        self, programs: Compiled, mode: str, feed: Feed, batches: Iterable[Batch], hooks: CallbackList
    ) -> dict[str, Any]:
        self.reset_metrics()
        function = programs.function(mode)
        batches = self._until("stop_training" if mode == "train" else "stop_evaluating", batches)
        for step, _ in run_batches(function, feed, batches, hooks, mode):
            last = step
        return read_logs(function, last)

    def _run_test(self, programs: Compiled, feed: Feed, steps: int | None, hooks: CallbackList) -> dict[str, Any]:
        self.stop_evaluating = False
        hooks.on_test_begin()
        logs = self._run_epoch(programs, "test", feed, islice(feed.batches(range(feed.rows)), steps), hooks)
        hooks.on_test_end(logs)
        return logs


def _feed(data: Data, batch_size: int | None, programs: Compiled, reused: bool = False) -> Feed:
    return Feed(data, int(batch_size or _DEFAULT_BATCH_SIZE), programs.workspace.backend, reused)


def _endless(feed: Feed, shuffle: bool, first_pass: int) -> Iterator[Batch]:
    """Pass after pass. An order depends only on the seed and the pass's number."""
    seed = seeds.next_seed()
    return chain.from_iterable(
        feed.batches(np.random.default_rng([seed, number]).permutation(feed.rows) if shuffle else range(feed.rows))
        for number in count(first_pass)
    )


def _is_due(epoch: int, frequency: int | Container[int]) -> bool:
    return epoch in frequency if isinstance(frequency, Container) else epoch % frequency == 0


def _as_values(logs: dict[str, Any]) -> Any:
    values = list(logs.values())
    return values[0] if len(values) == 1 else values


def _check_counts(least: int, **counts: Any) -> None:
    for name, value in counts.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least):
            raise ValueError(f"`{name}` must be a whole number, at least {least}, but got {value!r}.")
