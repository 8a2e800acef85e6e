"""`fit`, `evaluate` and `predict` of Keras's models. They translate the arguments, and run our loop."""

import random
import warnings
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.backend import config
from keras.src.optimizers import Optimizer
from keras.src.trainers.data_adapters.array_slicing import train_validation_split
from keras.src.trainers.data_adapters.data_adapter_utils import unpack_x_y_sample_weight
from keras.src.trainers.trainer import BaseTrainer

from keras_mirrored.src.callbacks import Relay
from keras_mirrored.src.data import Source
from keras_mirrored.src.onnx_export import export
from keras_mirrored.src.optimizer import check_eager_updates
from keras_mirrored.src.runner import Runner
from keras_mirrored.src.saving import atomic
from mirrored import function, seeds
from mirrored.graph.tensor import Tensor
from mirrored.tape import GradientTape
from mirrored.training.planning import Plan

check_eager_updates()  # here, since Keras imports the rest of a back end before its optimizers exist


class Trainer(BaseTrainer):
    """The base of `keras.Model` on this back end. Its steps see the whole batch, and are traced and compiled."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__bases__:  # `keras.Model`, whose own methods would hide those that it inherited
            cls.export = export
            for name in {"save", "save_weights"} & vars(cls).keys():
                setattr(cls, name, atomic(vars(cls)[name]))

    def __init__(self) -> None:
        super().__init__()
        self._runner = Runner(self)

    # Steps

    def train_step(self, data: Any) -> dict[str, Any]:
        """Make one update and return the logs. To override it, take gradients with `mirrored.GradientTape`."""
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        with GradientTape() as tape:
            y_pred = self._forward(x, training=True)
            loss = self.optimizer.scale_loss(self._tracked_loss(x, y, y_pred, sample_weight, training=True))
        if weights := self.trainable_weights:
            self.optimizer.apply(tape.gradient(loss, weights), weights)
        else:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def test_step(self, data: Any) -> dict[str, Any]:
        """Update the loss and metrics with one batch, and return the logs."""
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        y_pred = self._forward(x, training=False)
        self._tracked_loss(x, y, y_pred, sample_weight, training=False)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def predict_step(self, data: Any) -> Any:
        """Return the model's outputs for one batch."""
        return self._forward(unpack_x_y_sample_weight(data)[0], training=False)

    def _forward(self, x: Any, training: bool) -> Any:
        return self(x, training=training) if self._call_has_training_arg else self(x)

    def _tracked_loss(self, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool) -> Tensor:
        loss = self._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=training)
        rows = next(len(leaf) for leaf in tree.flatten(x) if leaf is not None)
        self._loss_tracker.update_state(loss, sample_weight=rows)
        return loss

    # Compiling

    @property
    def run_eagerly(self) -> bool:
        return self._runner.run_eagerly

    @run_eagerly.setter
    def run_eagerly(self, value: bool) -> None:
        """Keras's `compile` sets this, so it serves as our hook for recompiling.

        Overriding `compile` itself would stop Keras from compiling the models that it loads.
        """
        self._runner.run_eagerly = bool(value)
        self._runner.forget_steps()
        self._runner._remember_scope()

    def make_train_function(self, force: bool = False) -> None:
        """Steps are compiled when they first run. With `force`, they are compiled again."""
        if force:
            self._runner.forget_steps()

    make_test_function = make_predict_function = make_train_function

    @property
    def generate_function(self) -> Any:
        return self._runner.generate_function

    @generate_function.setter
    def generate_function(self, value: Any) -> None:
        """Compile KerasHub's `generate_step`, which KerasHub leaves uncompiled on back ends that it does not know."""
        is_bare = value is not None and not self.run_eagerly and value == getattr(self, "generate_step", None)
        self._runner.generate_function = function(value) if is_bare else value

    def _build_for(self, source: Source) -> None:
        if any(self._get_unbuilt_components()):
            self._symbolic_build(data_batch=source.first_batch())

    # Running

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
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> Any:
        """Train under the strategy in force. The arguments are Keras's, and `batch_size` is over all replicas."""
        self._assert_compile_called("fit")
        epochs = min(epochs, config.max_epochs() or epochs)
        if validation_split and validation_data is None:
            (x, y, sample_weight), validation_data = train_validation_split((x, y, sample_weight), validation_split)
        options = {"batch_size": batch_size, "shuffle": shuffle, "class_weight": class_weight}
        source = Source(x, y, sample_weight, steps_per_epoch=steps_per_epoch, **options)
        if validation_data is not None:
            held_out = Source(
                *unpack_x_y_sample_weight(validation_data),
                batch_size=validation_batch_size or batch_size,
                steps_per_epoch=validation_steps,
            )
            validation_data = held_out.as_validation_data()
            validation_batch_size, validation_steps = held_out.batch_size, held_out.limit
        self._build_for(source)
        relay = Relay(callbacks, self, add_history=True, verbose=verbose, epochs=epochs, steps=source.steps)
        self.stop_training = False
        relay.hooks.on_train_begin()  # first, since `BackupAndRestore` chooses the initial epoch there
        _follow_keras_seed()
        self._runner.fit(
            source.x,
            source.y,
            source.batch_size,
            epochs,
            validation_data=validation_data,
            shuffle=shuffle,
            sample_weight=source.sample_weight,
            initial_epoch=self._initial_epoch or initial_epoch,
            steps_per_epoch=source.limit_in_groups(self.steps_per_execution),
            validation_steps=validation_steps,
            validation_batch_size=validation_batch_size,
            validation_freq=validation_freq,
            **relay.options(verbose),
        )
        if isinstance(self.optimizer, Optimizer) and epochs > 0:
            self.optimizer.finalize_variable_values(self.trainable_weights)
        relay.hooks.on_train_end(relay.last_logs)
        return self.history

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
        """Compute the loss and metrics under the strategy in force. The arguments are Keras's."""
        self._assert_compile_called("evaluate")
        source = Source(x, y, sample_weight, batch_size=batch_size, steps_per_epoch=steps)
        self._build_for(source)
        logs = self._runner.evaluate(
            source.x,
            source.y,
            source.batch_size,
            sample_weight=source.sample_weight,
            steps=source.limit,
            return_dict=True,
            **Relay(callbacks, self, verbose=verbose, epochs=1, steps=source.steps).options(verbose),
        )
        return logs if return_dict else self._flatten_metrics_in_order(logs)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """Compute the outputs for every row of `x`, under the strategy in force. The arguments are Keras's."""
        source = Source(x, batch_size=batch_size, steps_per_epoch=steps)
        options = Relay(callbacks, self, verbose=verbose, epochs=1, steps=source.steps).options(verbose)
        return self._runner.predict(source.x, source.batch_size, steps=source.limit, **options)

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, class_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """Make one update with all of `x` and `y` as the batch, and return the loss and metrics."""
        return self._on_batch("train_on_batch", Source(x, y, sample_weight, class_weight=class_weight), return_dict)

    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False) -> Any:
        """Compute the loss and metrics with all of `x` and `y` as one batch."""
        return self._on_batch("test_on_batch", Source(x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        """Compute the outputs with all of `x` as one batch."""
        return self._runner.predict_on_batch(x)

    def plan(self, batch_size: int, machine: str | None = None) -> Plan:
        """Report a training step's memory, traffic and launches without running it, as `mirrored.Model.plan` does."""
        return self._runner.plan(batch_size, machine)

    def _runner_for(self, method: str, x: Any, y: Any) -> Runner:
        """The runner, with the model built for such data. `mirrored.scaling` takes it in place of the model."""
        self._assert_compile_called(method)
        self._build_for(Source(x, y))
        return self._runner

    def _on_batch(self, method: str, source: Source, return_dict: bool) -> Any:
        self._assert_compile_called(method)
        self._build_for(source)
        logs = getattr(self._runner, method)(source.x, source.y, source.sample_weight, return_dict=True)
        return logs if return_dict else self._flatten_metrics_in_order(logs)


def _follow_keras_seed() -> None:
    """Seed our shuffling from NumPy's global generator, so that `keras.utils.set_random_seed` controls it."""
    seeds.set_state(random.Random(int(np.random.randint(2**31))).getstate())  # noqa: NPY002
