"""A Keras model, as our training loop sees models."""

import weakref
from typing import Any

from keras.src.optimizers.loss_scale_optimizer import LossScaleOptimizer

from mirrored.graph.reductions import all_finite
from mirrored.graph.trace import active_trace
from mirrored.training.trainer import Trainer


def _flag(name: str) -> Any:
    """An attribute that callbacks set on the Keras model, and that our loop reads and resets."""
    return property(
        lambda self: getattr(self._model, name, False), lambda self, value: setattr(self._model, name, value)
    )


class Runner(Trainer):
    """It has no layers of its own: its steps, weights and metrics are those of the Keras model."""

    generate_function: Any = None
    stop_training = _flag("stop_training")
    stop_evaluating = _flag("stop_evaluating")
    stop_predicting = _flag("stop_predicting")

    def __init__(self, model: Any) -> None:
        super().__init__(name="keras", dtype="float32")
        self._reference = weakref.ref(model)

    @property
    def _model(self) -> Any:
        return self._reference()

    def forget_steps(self) -> None:
        """Trace them anew at the next use."""
        self._compile_token = object()

    def _require_compiled(self, method: str) -> None:
        self._model._assert_compile_called(method)

    def _own_weights(self) -> list[Any]:
        """With the states of its seed generators and of its optimizer, which workers must share too."""
        optimizer = getattr(self._model, "optimizer", None)
        return [*self._model.variables, *getattr(optimizer, "variables", ())]

    @property
    def trainable_weights(self) -> list[Any]:
        return self._model.trainable_weights

    def reset_metrics(self) -> None:
        self._model.reset_metrics()

    def train_step(self, data: Any) -> Any:
        optimizer = self._model.optimizer
        if not isinstance(optimizer, LossScaleOptimizer):
            return self._model.train_step(data)
        optimizer.check_finite = partial(self._check_for_overflow, optimizer)
        try:
            return self._model.train_step(data)
        finally:
            del optimizer.check_finite

    def test_step(self, data: Any) -> Any:
        return self._model.test_step(data)

    def predict_step(self, data: Any) -> Any:
        return self._model.predict_step(data)

    def _survive_overflow(self) -> None:
        """Keras's optimizer skips the update, but keeps moving statistics that overflowed. Put those back.

        Looking for overflow also tells the loop that a loss which is not finite is no fault.
        """
        trace = active_trace()
        storages = [w.storage for w in self._model.non_trainable_weights if len(trace.versions.get(w.storage, ())) > 1]
        scale = self._model.optimizer.dynamic_scale.value
        finite = all_finite([scale, *map(trace.read, storages)])
        for storage in storages:
            trace.undo_unless(finite, storage, trace.versions[storage][0])
