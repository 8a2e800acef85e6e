"""Logs as TensorBoard's event files, written by the `tensorboard` package alone."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mirrored.callbacks.callback import Callback

_BUCKETS = 30


class TensorBoard(Callback):
    """Writes the logs for TensorBoard, with the tags that Keras uses. It needs `tensorboard`, but not TensorFlow.

    - `log_dir`: the folder for the runs `train` and `validation`.
    - `histogram_freq`: write histograms of the weights every so many epochs, or with 0 never.
    - `write_steps_per_second`: also log each epoch's training speed.
    - `update_freq`: "epoch", or "batch" or a number to also log every so many batches. The host waits for the device at
      each of those.

    `write_graph` is ignored. `write_images`, `profile_batch` and the `embeddings_` arguments are not supported, and
    raise a `ValueError`.
    """

    _remembered = ("_batches",)

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        histogram_freq: int = 0,
        write_graph: bool = True,
        write_images: bool = False,
        write_steps_per_second: bool = False,
        update_freq: str | int = "epoch",
        profile_batch: Any = 0,
        embeddings_freq: int = 0,
        embeddings_metadata: Any = None,
    ) -> None:
        if write_images or profile_batch or embeddings_freq or embeddings_metadata:
            raise ValueError(
                "TensorBoard writes scalars and histograms only. Leave out `write_images`, `profile_batch` and "
                "the `embeddings_` arguments. To profile, run the script under Nsight Systems."
            )
        every = {"epoch": 0, "batch": 1}.get(update_freq) if isinstance(update_freq, str) else update_freq
        if not isinstance(every, int | np.integer) or every < 0:
            raise ValueError(f'`update_freq` must be "epoch", "batch" or a number of batches, but got {update_freq!r}.')
        _writer_class()  # if the package is missing, say so before training starts
        self.log_dir, self.histogram_freq, self.update_freq = os.fspath(log_dir), histogram_freq, update_freq
        self.write_graph, self.write_steps_per_second = write_graph, write_steps_per_second
        self._every = every
        self._writers: dict[str, Any] = {}
        self._fitting = False
        self._batches = self._epoch_batches = 0
        self._epoch_started = self._validation_started = 0.0

    def on_train_begin(self, logs: Any = None) -> None:
        self._close()  # an error may have ended the last run
        self._fitting, self._batches = True, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_batches, self._epoch_started = 0, time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        self._epoch_batches += 1
        if self._every and self._batches % self._every == 0:
            self._scalars("train", "batch_{}", logs or {}, self._batches)

    def on_test_begin(self, logs: Any = None) -> None:
        self._validation_started = time.perf_counter()

    def on_test_end(self, logs: Any = None) -> None:
        if self.model.optimizer is not None:
            self._scalars("validation", "evaluation_{}_vs_iterations", logs or {}, int(self.model.optimizer.iterations))
        if not self._fitting:
            self._close()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        train = {name: value for name, value in (logs or {}).items() if not name.startswith("val_")}
        validation = {name.removeprefix("val_"): value for name, value in (logs or {}).items() if name not in train}
        if self.model.optimizer is not None:
            train.setdefault("learning_rate", float(self.model.optimizer.learning_rate))
        if self.write_steps_per_second:
            ended = self._validation_started if self._validation_started > self._epoch_started else time.perf_counter()
            train["steps_per_second"] = self._epoch_batches / (ended - self._epoch_started)
        self._scalars("train", "epoch_{}", train, epoch)
        self._scalars("validation", "epoch_{}", validation, epoch)
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            self._write("train", epoch, list(_histograms(self.model.weights)))
        for writer in self._writers.values():
            writer.flush()

    def on_train_end(self, logs: Any = None) -> None:
        self._close()

    def _scalars(self, run: str, tag: str, logs: Mapping[str, Any], step: int) -> None:
        """A log that is a vector gives a curve for each of its numbers."""
        values = [
            {"tag": tag.format("/".join([name, *map(str, index)])), "simple_value": float(number)}
            for name, value in logs.items()
            if np.asarray(value).dtype.kind in "biuf"
            for index, number in np.ndenumerate(np.asarray(value))
        ]
        self._write(run, step, values)

    def _write(self, run: str, step: int, values: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        if not values or not self._is_chief:
            return
        if run not in self._writers:
            self._writers[run] = _writer_class()(os.path.join(self.log_dir, run))
        self._writers[run].add_event(Event(wall_time=time.time(), step=step, summary={"value": values}))

    def _close(self) -> None:
        self._fitting = False
        while self._writers:
            self._writers.popitem()[1].close()


def _writer_class() -> Any:
    try:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter
    except ImportError as error:
        raise ImportError(
            "The TensorBoard callback needs the `tensorboard` package, but not TensorFlow: pip install tensorboard"
        ) from error
    return EventFileWriter


def _histograms(weights: list[Any]) -> Iterator[dict[str, Any]]:
    """Layers of different nested models may share a name, and their weights must not share a tag."""
    seen: Counter[str] = Counter()
    for weight in weights:
        seen[weight.path] += 1
        suffix = f" ({seen[weight.path]})" if seen[weight.path] > 1 else ""
        yield {"tag": f"{weight.path}{suffix}/histogram", "histo": _histogram(weight)}


def _histogram(weight: Any) -> dict[str, Any]:
    values = np.asarray(weight, "float64")
    values = values[np.isfinite(values)]
    counts, edges = np.histogram(values, _BUCKETS)
    moments = {"num": values.size, "sum": values.sum(), "sum_squares": np.square(values).sum()}
    return {"min": edges[0], "max": edges[-1], "bucket_limit": edges[1:].tolist(), "bucket": counts.tolist(), **moments}
