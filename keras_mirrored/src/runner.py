"""The adapter through which our training loop runs a Keras model."""

import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.optimizers.loss_scale_optimizer import LossScaleOptimizer

from keras_mirrored.src.accumulation import accumulates, apply_in_cycles, replaced
from keras_mirrored.src.data import as_symbolic
from keras_mirrored.src.tensors import convert_to_tensor
from mirrored.graph.reductions import all_finite
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import active_trace
from mirrored.training.planning import declared_specs
from mirrored.training.trainer import Trainer


def _flag(name: str) -> Any:
    """An attribute that callbacks set on the Keras model, and that our loop reads and resets."""
    return property(
        lambda self: getattr(self._model, name, False), lambda self, value: setattr(self._model, name, value)
    )


class Runner(Trainer):
    """One of our `Trainer`s with no layers of its own. It forwards steps, weights and metrics to the Keras model."""

    generate_function: Any = None
    _ends_epoch_with_data = True
    stop_training = _flag("stop_training")
    stop_evaluating = _flag("stop_evaluating")
    stop_predicting = _flag("stop_predicting")

    def __init__(self, model: Any) -> None:
        super().__init__(name="keras", dtype="float32")
        self.built = True
        self._reference = weakref.ref(model)

    @property
    def _model(self) -> Any:
        return self._reference()

    def forget_steps(self) -> None:
        """Drop the compiled steps, so that they are traced again at their next use."""
        self._compile_token = object()

    def _require_compiled(self, method: str) -> None:
        self._model._assert_compile_called(method)

    def _declared_batch(self) -> Any:
        specs = declared_specs(self._model)
        self._model._symbolic_build(data_batch=as_symbolic(specs))
        return specs

    def _own_weights(self) -> list[Any]:
        """All the Keras model's variables, with its seed and optimizer state, which workers must also keep in sync."""
        optimizer = getattr(self._model, "optimizer", None)
        return [*self._model.variables, *getattr(optimizer, "variables", ())]

    @property
    def trainable_weights(self) -> list[Any]:
        return self._model.trainable_weights

    def reset_metrics(self) -> None:
        self._model.reset_metrics()

    def train_step(self, data: Any) -> Any:
        with ExitStack() as changes:
            for optimizer in {each for each in vars(self._model).values() if isinstance(each, BaseOptimizer)}:
                changes.enter_context(replaced(optimizer, **self._methods_for(optimizer)))  # a GAN has two
            return self._model.train_step(data)

    def _methods_for(self, optimizer: Any) -> dict[str, Any]:
        """What replaces the optimizer's own methods while a step is traced."""
        methods: dict[str, Any] = {}
        if isinstance(optimizer, LossScaleOptimizer):
            methods["check_finite"] = partial(self._check_for_overflow, optimizer)
            methods["_unscale_grads"] = partial(_unscaled, optimizer)
        if accumulates(optimizer):
            methods["apply"] = partial(apply_in_cycles, optimizer, active_trace())
        return methods

    def test_step(self, data: Any) -> Any:
        return self._model.test_step(data)

    def predict_step(self, data: Any) -> Any:
        return self._model.predict_step(data)

    def _check_for_overflow(self, optimizer: Any, gradients: list[Any]) -> Tensor:
        """Replace `LossScaleOptimizer.check_finite` with one fused check that also undoes updates to moving statistics.

        Keras's own launches kernels for each gradient, and lets a skipped step move BatchNormalization's statistics.
        """
        trace = active_trace()
        moved = [w.storage for w in self._model.non_trainable_weights if len(trace.versions.get(w.storage, ())) > 1]
        finite = all_finite([*(convert_to_tensor(g) for g in gradients if g is not None), *map(trace.read, moved)])
        if type(optimizer).check_finite is not LossScaleOptimizer.check_finite:
            finite &= type(optimizer).check_finite(optimizer, gradients)
        for storage in moved:
            trace.undo_unless(finite, storage, trace.versions[storage][0])
        return finite


def _unscaled(optimizer: Any, gradients: list[Any], variables: list[Any]) -> list[Any]:
    """Unscale by multiplying with the reciprocal. Keras divides each element, which is slow for a large table."""
    reciprocal, is_kept = 1 / optimizer.dynamic_scale.value, optimizer._overwrite_variable_with_gradient
    return [g if g is None or is_kept(v) else g * reciprocal for g, v in zip(gradients, variables, strict=False)]
