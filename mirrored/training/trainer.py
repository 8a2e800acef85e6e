"""`fit`, `evaluate` and `predict`."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mirrored import seeds, tree
from mirrored.backends import spans
from mirrored.callbacks import TerminateOnNaN
from mirrored.callbacks.callback import History
from mirrored.callbacks.callback_list import CallbackList
from mirrored.callbacks.foreign import adapted
from mirrored.cluster.process_group import ALONE, ProcessGroup
from mirrored.devices import links
from mirrored.devices.device import CPU, Placement, check_count, placement_in_force
from mirrored.distribute import unscoped
from mirrored.training.arguments import Reader, check_counts, feed_for
from mirrored.training.compiled import ModelPrograms
from mirrored.training.data.arrays import Data
from mirrored.training.data.feed import Feed
from mirrored.training.locking import ModelLock
from mirrored.training.loop import lockstep
from mirrored.training.loop.epochs import Position, Validation, evaluate, predict, reporting, run_epoch, train
from mirrored.training.loop.polling import ErrorPoller
from mirrored.training.planning import Plan, batch_specs, declared_specs, summarize
from mirrored.training.py_dataset import waiting_threads
from mirrored.training.recovery.resuming import recovery_for
from mirrored.training.steps import Trainable


class Trainer(Trainable):
    """Adds `fit`, `evaluate` and `predict` to a model.

    They run on the innermost strategy or device in force. Outside any, they run where the model was last built,
    compiled, loaded or run, and failing that on the first GPU or the CPU.
    """

    history: History | None = None
    stop_training = stop_evaluating = stop_predicting = False
    _ends_epoch_with_data = False  # if false, the data repeat to fill `steps_per_epoch`
    _programs: ModelPrograms | None = None
    _spare_programs: ModelPrograms | None = None  # for predictions while another thread runs the model

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lock, self._spare_lock = ModelLock(), ModelLock()
        self._remember_scope()

    def __getstate__(self) -> dict[str, Any]:
        local = ("_lock", "_spare_lock", "_programs", "_spare_programs", "_placement")
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=ModelLock(), _spare_lock=ModelLock())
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
        """Train the model, and return a `History` with the loss and metrics of each epoch.

        Under a strategy, each batch is split across the devices, and the result is that of one device, up to rounding.

        - `x`: the inputs, with samples on axis 0. An array (NumPy, CuPy, PyTorch, pandas, SciPy sparse or HDF5), or a
          list or dict of arrays for a model with several inputs. Or an iterable of batches `(x, y)` or
          `(x, y, sample_weight)`, such as a generator, a `utils.PyDataset` or a PyTorch `DataLoader`.
        - `y`: the targets, with a list or dict for several outputs. Leave it out if `x` yields batches.
        - `batch_size`: the number of samples in one update, over all replicas together. The default is 32. Batches from
          an iterable keep their own size.
        - `epochs`: the epoch to stop at. Training runs for `epochs - initial_epoch` epochs.
        - `verbose`: 0 for silence, 1 or "auto" for a progress bar, 2 for one line an epoch.
        - `callbacks`: a list of `callbacks.Callback` objects.
        - `validation_split`: the fraction of the arrays to hold out for validation. It is their last rows, taken before
          any shuffling.
        - `validation_data`: `(x, y)`, `(x, y, sample_weight)` or an iterable of batches, to evaluate after each epoch.
          It overrides `validation_split`. Its logs are named `val_loss` and so on.
        - `shuffle`: whether each epoch takes the rows of arrays, or the batches of a `PyDataset`, in a new order. Other
          iterables keep their own order.
        - `class_weight`: a dict from class number to the weight of its samples in the training loss. Classes that are
          not listed weigh 1. It cannot be combined with `sample_weight`.
        - `sample_weight`: the weight of each sample in the loss, of shape `(samples,)`, or `(samples, steps)` for
          sequences.
        - `initial_epoch`: the epoch to start at, counted from 0, for continuing an earlier run.
        - `steps_per_epoch`: the number of batches in an epoch, by default one pass over the data. If it is given, each
          epoch continues where the last one stopped, and the data repeat as needed.
        - `validation_steps`: the most batches to validate on. By default, all.
        - `validation_batch_size`: by default, `batch_size`.
        - `validation_freq`: validate every so many epochs, or after the epochs in a list, counted from 1.

        A step that would store NaN or infinity in a weight raises a `ValueError` that says why, unless
        `callbacks.TerminateOnNaN` is given. After that error, or Ctrl-C, the model has the weights of the last whole
        step.

        ```pycon
        >>> x, y = np.random.default_rng(0).normal(size=(64, 8)), np.arange(64) % 2
        >>> model = mirrored.Sequential([mirrored.Input((8,)), layers.Dense(2, "softmax")])
        >>> model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        >>> history = model.fit(x, y, batch_size=16, epochs=2, validation_split=0.25, verbose=0)
        >>> sorted(history.history)
        ['accuracy', 'loss', 'val_accuracy', 'val_loss']

        ```
        """
        check_counts(0, epochs=epochs, initial_epoch=initial_epoch)
        check_counts(1, batch_size=batch_size, steps_per_epoch=steps_per_epoch, validation_steps=validation_steps)
        check_counts(1, validation_batch_size=validation_batch_size)
        check_counts(1, validation_freq=None if isinstance(validation_freq, Container) else validation_freq)
        reader = Reader.of(self, class_weight)
        data, held_out = reader.hold_out(reader.read(x, y, sample_weight), validation_data, validation_split)
        self._require_compiled("fit")
        unscoped.warn_of_tensorflows_scope()
        unscoped.warn_of_separate_fits(self._next_placement())
        schedule = {"epochs": epochs, "initial_epoch": initial_epoch, "shuffle": bool(shuffle)}
        with self._running("fit", **schedule, validation_data=held_out is not None) as programs:
            reused, validation = epochs - initial_epoch > 1, None
            feed = feed_for(data, programs, "train", batch_size, steps_per_epoch, reused)
            lenient = any(isinstance(adapted(callback), TerminateOnNaN) for callback in tree.flatten(callbacks))
            poller = ErrorPoller(programs, "train", feed, lenient)
            if held_out is not None:
                size = validation_batch_size or batch_size
                test_feed = feed_for(held_out, programs, "test", size, validation_steps, reused)
                validation = Validation(ErrorPoller(programs, "test", test_feed), validation_steps, validation_freq)
            history, seed, steps = History(), seeds.next_seed(), steps_per_epoch or feed.steps
            start = Position(seed if shuffle else None, initial_epoch)
            with (
                reporting(self, [callbacks or [], history], verbose, feed, steps, epochs) as hooks,
                recovery_for(poller, start, steps_per_epoch, validation, hooks) as recovery,
            ):
                self.stop_training = False
                hooks.on_train_begin()
                recovery.begin()
                train(poller, recovery, epochs, steps_per_epoch, validation, hooks)
                recovery.end()
                self._finish_training()  # first, so that callbacks see the final weights, and have the last word
                hooks.on_train_end(recovery.logs)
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
        """Compute the loss and metrics over the data, in inference mode.

        `x`, `y`, `batch_size`, `verbose`, `sample_weight` and `callbacks` are as in `fit`. `steps` limits the number of
        batches.

        Returns the loss, or a list of the loss and then the metrics if the model has any. With `return_dict`, it
        returns a dict of them by name.
        """
        check_counts(1, batch_size=batch_size, steps=steps)
        data = Reader.of(self).read(x, y, sample_weight)
        self._require_compiled("evaluate")
        with self._running("evaluate") as programs:
            feed = feed_for(data, programs, "test", batch_size, steps)
            with reporting(self, callbacks, verbose, feed, _steps_in(feed, steps)) as hooks:
                logs = evaluate(ErrorPoller(programs, "test", feed), steps, hooks)
        return logs if return_dict else _as_values(logs)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """Compute the model's outputs for every row of `x`, a batch at a time, in inference mode.

        `x`, `batch_size`, `verbose` and `callbacks` are as in `fit`. `steps` limits the number of batches.

        Returns a NumPy array with the rows in the order of `x`, or a list or dict of arrays for a model with several
        outputs. bfloat16 outputs are returned as float32.
        """
        check_counts(1, batch_size=batch_size, steps=steps)
        data = Reader.of(self).read(x)
        with self._predicting("predict") as programs:
            feed = feed_for(data, programs, "predict", batch_size, steps)
            with reporting(self, callbacks, verbose, feed, _steps_in(feed, steps)) as hooks:
                return predict(ErrorPoller(programs, "predict", feed), steps or (feed.rows and feed.steps), hooks)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """Make one update, with all of `x` and `y` as the batch. The other arguments are as in `fit`.

        Returns this batch's loss and metrics, in the form that `evaluate` does. It waits for the devices to get them,
        so a loop over this method is slower than `fit`.
        """
        return self._on_batch("train", Reader.of(self, class_weight).arrays(x, y, sample_weight), return_dict)

    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False) -> Any:
        """Compute the loss and metrics with all of `x` and `y` as one batch, and return them as `evaluate` does."""
        return self._on_batch("test", Reader.of(self).arrays(x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        """Compute the outputs with all of `x` as one batch, and return them as `predict` does."""
        data = Reader.of(self).arrays(x)
        with self._predicting("predict_on_batch") as programs:
            feed = feed_for(data, programs, "predict", len(data))
            return predict(ErrorPoller(programs, "predict", feed), 1, CallbackList())

    def plan(self, batch_size: int, machine: str | None = None) -> Plan:
        """Compile a training step without running it, and report its memory, traffic and kernel launches.

        - `batch_size`: the size of the whole batch. Its other shapes are those of the last batch trained on, or else
          those of the model's `Input`s and outputs.
        - `machine`: a machine to plan for, in place of the devices that `fit` would use. It is a number of cards and
          their link, such as "2xpcie3", "4xpcie4" or "8xnvlink". With a number of nodes in front, as in "4x8xnvlink",
          the plan is that of the first worker of a cluster. No GPU is needed.

        The result prints as a table with a row for each replica. Its `bytes_per_device`, `bytes_sent` and `launches`
        are the largest over the replicas.

        ```pycon
        >>> model = mirrored.Sequential([mirrored.Input((8,)), layers.Dense(2)])
        >>> model.compile("sgd", "mse")
        >>> model.plan(64).bytes_sent
        0
        >>> model.plan(64, machine="2xpcie4").bytes_sent > 0
        True

        ```
        """
        check_count("batch_size", batch_size)
        self._require_compiled("plan")
        with self._lock.held("plan"):
            placement, specs = self._next_placement(), batch_specs(self, int(batch_size))
            topology = links.usable(placement, machine)
            return summarize(
                ModelPrograms(self, placement).function("train").program_for(specs, topology, rolled=True), topology
            )

    def _declared_batch(self) -> Any:
        return declared_specs(self)

    def _on_batch(self, mode: str, data: Data, return_dict: bool) -> Any:
        self._require_compiled(f"{mode}_on_batch")
        with self._running(f"{mode}_on_batch") as programs:
            feed = feed_for(data, programs, mode, len(data))
            logs = run_epoch(ErrorPoller(programs, mode, feed), feed.batches(), CallbackList())
        assert logs is not None
        return logs if return_dict else _as_values(logs)

    def _require_compiled(self, method: str) -> None:
        if not self.compiled:
            raise ValueError(f"Call `compile(optimizer, loss)` on model {self.name!r} before `{method}`.")

    def _next_placement(self) -> Placement:
        return placement_in_force() or self._placement or unscoped.placement()

    @property
    def _group(self) -> ProcessGroup:
        """The process group that would run the model."""
        placement = placement_in_force() or self._placement
        return placement.group if placement else ALONE

    @contextmanager
    def _running(self, method: str, **arguments: object) -> Iterator[ModelPrograms]:
        """Lock the model for a call of `method`, and yield its compiled steps for the devices in force."""
        with self._lock.held(method):
            placement = self._next_placement()
            self._remember_use(placement)
            programs = self._programs = self._programs_for(placement, self._programs)
            with _using(programs), lockstep.running(placement.group, self, method, arguments):
                yield programs

    @contextmanager
    def _predicting(self, method: str) -> Iterator[ModelPrograms]:
        """Like `_running`, but if another thread holds the model, predict with a second set of compiled steps.

        Waiting could deadlock: that thread may be in `fit`, waiting for a batch that this one is preparing.
        """
        placement = self._next_placement()
        with self._lock.held_if_free() as is_free:
            if is_free and not (waiting_threads.get() and placement.group.size > 1):
                with self._running(method) as programs:
                    yield programs
                return
        if placement.group.size > 1:  # the other workers are not making this call at this moment
            placement = Placement(placement.devices)
        with self._spare_lock.held(method):
            programs = self._spare_programs = self._programs_for(placement, self._spare_programs)
            with _using(programs):
                yield programs

    def _programs_for(self, placement: Placement, known: ModelPrograms | None) -> ModelPrograms:
        if self.run_eagerly:
            if placement.group.size > 1:
                raise ValueError(
                    "`run_eagerly=True` runs in one process. Start the script without `mpiexec` or `srun`."
                )
            placement = Placement((CPU,))
        return known if known and known.placement == placement else ModelPrograms(self, placement)


@contextmanager
def _using(programs: ModelPrograms) -> Iterator[None]:
    with spans.recording(None):  # so a Timeline records only the run that it was given to
        try:
            yield
        except BaseException:
            programs.clear_faults()  # an unread error flag would make the next run skip its steps
            raise


def _steps_in(feed: Feed, most: int | None) -> int | None:
    return min(most, feed.steps) if most and feed.steps else most or feed.steps


def _as_values(logs: dict[str, Any]) -> Any:
    values = list(logs.values())
    return values[0] if len(values) == 1 else values
