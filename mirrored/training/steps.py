"""`compile`, and the steps that `fit`, `evaluate` and `predict` trace."""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

from mirrored import losses, metrics, ops, optimizers, tree
from mirrored.devices.device import Placement, placement_in_force
from mirrored.distribute import unscoped
from mirrored.graph.tensor import Tensor
from mirrored.layers.layer import Layer
from mirrored.losses.alignment import as_float
from mirrored.metrics.metric import Mean, Metric
from mirrored.optimizers.loss_scale import LossScale
from mirrored.optimizers.optimizer import Optimizer
from mirrored.serialization import serialize
from mirrored.tape import GradientTape
from mirrored.training.objectives import (
    CompiledLoss,
    CompiledMetrics,
    Outputs,
    batch_size,
    map_spec,
    named_results,
)


def unpack_x_y_sample_weight(data: Any) -> tuple[Any, Any, Any]:
    """Split the argument of a step into `(x, y, sample_weight)`, with None for the parts that it lacks.

    `data` is `x`, `(x,)`, `(x, y)` or `(x, y, sample_weight)`. Use this at the top of your own `train_step`.
    """
    if not isinstance(data, tuple | list):
        return data, None, None
    if not 1 <= len(data) <= 3:
        raise ValueError(f"Data must be x, (x,), (x, y) or (x, y, sample_weight), but has {len(data)} parts.")
    x, y, sample_weight = (*data, None, None)[:3]
    return x, y, sample_weight


@dataclass
class _Compilation:
    """What `compile` created. Holding it here hides its metrics from an outer model's search of attributes."""

    arguments: dict[str, Any]
    loss: CompiledLoss
    loss_tracker: Mean
    metrics: CompiledMetrics | None
    auto_scale_loss: bool


class Trainable(Layer):
    """A layer with a loss, metrics and an optimizer.

    Its steps are written for the whole batch, and are traced and compiled. Subclasses may override them.
    """

    optimizer: Any = None
    loss: Any = None
    run_eagerly = False
    _compilation: _Compilation | None = None
    _compile_token: object = None
    _placement: Placement | None = None

    def _remember_scope(self) -> None:
        """Record the scope in force, if any. Outside any scope, the model runs where it last was."""
        self._placement = placement_in_force() or self._placement

    def _remember_use(self, placement: Placement | None) -> None:
        """Record where the model was used, unless one worker used it alone, which must not take it out of its group."""
        if placement and placement.group.size >= (self._placement.group.size if self._placement else 1):
            self._placement = placement

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
    ) -> None:
        """Choose the optimizer, loss and metrics for `fit` and `evaluate`.

        - `optimizer`: an optimizer, or a name such as "adam".
        - `loss`: a `Loss`, a name such as "mse", or a function `loss(y_true, y_pred)` that returns a value for each
          sample. With several outputs, give one for all, a list in their order, or a dict by their names.
        - `loss_weights`: a list or dict with the factor of each output's loss in the total.
        - `metrics`: a list of `Metric`s, names or functions. With several outputs, give a list of lists or a dict.
          "accuracy" becomes the binary, sparse or categorical kind, whichever fits the shapes.
        - `weighted_metrics`: like `metrics`, but only these are weighted by `sample_weight` and `class_weight`.
        - `run_eagerly`: for debugging. Steps then run as plain Python on the CPU, so `print` and breakpoints see
          values.
        - `steps_per_execution`, `jit_compile`: accepted for Keras scripts, and ignored, since steps are always
          compiled.
        - `auto_scale_loss`: whether to turn on dynamic loss scaling if a layer computes in float16.

        Kernels are compiled later, on the first batch. You can call this inside or outside a strategy's scope.
        """
        for name, spec in (("metrics", metrics), ("weighted_metrics", weighted_metrics)):
            if not isinstance(spec, list | tuple | dict | None):
                raise ValueError(f"`{name}` must be a list or a dict, but got {spec!r}. Write [{spec!r}].")
        unscoped.warn_of_tensorflows_scope()
        optimizer = optimizers.get(optimizer)
        self._compilation = _Compilation(
            {
                "loss": loss,
                "loss_weights": loss_weights,
                "metrics": metrics,
                "weighted_metrics": weighted_metrics,
            },
            CompiledLoss(loss, loss_weights),
            Mean("loss"),
            CompiledMetrics(metrics, weighted_metrics, self._names()) if metrics or weighted_metrics else None,
            auto_scale_loss,
        )
        self.optimizer, self.loss, self.run_eagerly = optimizer, loss, bool(run_eagerly)
        self._scale_loss_if_needed()
        self._compile_token = object()
        self._remember_scope()

    @property
    def compiled(self) -> bool:
        """Whether `compile` has been called."""
        return self._compilation is not None

    @property
    def _compiled(self) -> _Compilation:
        if self._compilation is None:
            raise ValueError(f"Model {self.name!r} is not compiled. Call `compile(optimizer, loss)` first.")
        return self._compilation

    @property
    def _loss_tracker(self) -> Mean:
        return self._compiled.loss_tracker

    def _names(self) -> list[str] | None:
        return getattr(self, "output_names", None)

    # Optimizers

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # A subclass's `compile` may keep optimizers of its own, after it has called ours.
        if self.compiled and tree.Finder().find({name: value}, Optimizer):
            self._scale_loss_if_needed()

    def _scale_loss_if_needed(self) -> None:
        unscaled = [o for o in self._attributes(Optimizer) if self._compiled.auto_scale_loss and not o._loss_scale]
        if unscaled and any(layer.compute_dtype == "float16" for layer in self._flatten_layers()):
            for optimizer in unscaled:
                optimizer._loss_scale = LossScale()

    def _finish_training(self) -> None:
        for optimizer in self._attributes(Optimizer):
            if optimizer.use_ema:
                optimizer.finalize_variable_values(self.trainable_weights)

    # Losses and metrics

    @property
    def metrics(self) -> list[Metric]:
        """The loss trackers and metrics from `compile`, then those that the model and its layers hold as attributes."""
        made = self._compilation
        own = [made.loss_tracker, made.metrics, *made.loss.trackers] if made else []
        return [metric for metric in own if metric is not None] + list(self._flatten_attributes(Metric))

    @property
    def metrics_names(self) -> list[str]:
        """The names of the objects in `metrics`. For the names of the logs, use `evaluate(..., return_dict=True)`."""
        return [metric.name for metric in self.metrics]

    def _direction_of(self, log: str) -> str | None:
        """Whether the metric behind a log gets better as it goes "up" or "down", if that is known."""
        compiled = self._compiled.metrics.by_log_name if self._compiled.metrics else {}
        metric = ({metric.name: metric for metric in self.metrics} | compiled).get(log)
        return None if metric is None else metric._direction

    def reset_metrics(self) -> None:
        """Clear the state of every metric. `fit` does this before each epoch, and `evaluate` before it starts."""
        for metric in self.metrics:
            metric.reset_state()

    def get_metrics_result(self) -> dict[str, Any]:
        """Return a dict with the current value of each metric, by its name in the logs."""
        return {k: v for metric in self.metrics for k, v in named_results(metric.name, metric).items()}

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """Return the scalar loss of a batch: the compiled loss, plus regularizers and the terms from `add_loss`.

        `y_pred` is the model's output for `x`. Override this for a loss that needs more than `y` and `y_pred`.
        `training` is false in `evaluate` and in validation.
        """
        terms = self._compiled.loss(y, Outputs(y_pred, self._names()), sample_weight)
        terms += [ops.sum(as_float(loss)) for loss in self.losses]
        if not terms:
            raise ValueError(
                f"Model {self.name!r} has no loss. Pass `loss` to `compile`, call `add_loss` in a layer, "
                "or override `compute_loss` or the step."
            )
        return sum(terms[1:], terms[0])

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Any]:
        """Update the compiled metrics with one batch, and return the logs: the value of every metric so far."""
        if self._compiled.metrics is not None:
            self._compiled.metrics.output_names = self._names()  # the model may have been built since
            self._compiled.metrics.update_state(y, y_pred, sample_weight)
        return self.get_metrics_result()

    # Steps

    def train_step(self, data: Any) -> dict[str, Any]:
        """Make one update from a batch, and return a dict of logs. Override it to train in your own way.

        `data` is `x`, `(x, y)` or `(x, y, sample_weight)`. It holds the whole batch, however many replicas there are,
        so write the step as for one device, with `GradientTape` and `mirrored.ops`.

        The step is traced and compiled. Its Python code runs when a program is needed, as for a new batch shape, and
        not for each batch. To see values, use `debug.print` or `compile(run_eagerly=True)`.
        """
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        if self.optimizer is None:
            raise ValueError(f"Model {self.name!r} has no optimizer. Call `compile(optimizer, loss)` first.")
        with GradientTape() as tape:
            y_pred = self(x, training=True)
            self._scale_loss_if_needed()  # layers may have been made by this first call
            loss = self.optimizer.scale_loss(self._tracked_loss(x, y, y_pred, sample_weight, training=True))
        if weights := self.trainable_weights:
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        else:
            warnings.warn(f"Model {self.name!r} has no trainable weights.", stacklevel=2)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def test_step(self, data: Any) -> dict[str, Any]:
        """Update the metrics with one batch of `evaluate` or of validation, and return a dict of logs.

        `data` and tracing are as in `train_step`.
        """
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        y_pred = self(x, training=False)
        self._tracked_loss(x, y, y_pred, sample_weight, training=False)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def predict_step(self, data: Any) -> Any:
        """Return the outputs for one batch of `predict`. `data` and tracing are as in `train_step`."""
        x, _, _ = unpack_x_y_sample_weight(data)
        return self(x, training=False)

    def _tracked_loss(self, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool) -> Tensor:
        takes_training = "training" in inspect.signature(self.compute_loss).parameters  # an override need not
        options = {"training": training} if takes_training else {}
        loss = as_float(self.compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, **options))
        self._loss_tracker.update_state(loss, sample_weight=batch_size(x))
        return loss

    # Configs

    def get_compile_config(self) -> dict[str, Any]:
        """Return the arguments of `compile` in a form that JSON can hold, or `{}` if the model is not compiled."""
        if self._compilation is None:
            return {}
        config = {"optimizer": optimizers.serialize(self.optimizer), **serialize(self._compilation.arguments)}
        return config if self._compilation.auto_scale_loss else {**config, "auto_scale_loss": False}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compile the model from what `get_compile_config` returned. `load_model` calls this.

        A subclass that overrides `compile` must override both methods too. Otherwise it is left uncompiled, with a
        warning.
        """
        if not config:
            return
        if type(self).compile is not Trainable.compile:
            warnings.warn(
                f"{type(self).__name__} has its own `compile`, so it was not compiled on loading. "
                "Call `compile`, or override `get_compile_config` and `compile_from_config`.",
                stacklevel=2,
            )
            return
        config = {key: _by_output(value, getattr(self, "output", None)) for key, value in config.items()}
        self.compile(
            config.get("optimizer"),
            _revive(losses.get, config.get("loss")),
            map_spec(float, config.get("loss_weights")),
            _revive(metrics.get, config.get("metrics")),
            _revive(metrics.get, config.get("weighted_metrics")),
            auto_scale_loss=config.get("auto_scale_loss", True),
        )


def _by_output(spec: Any, outputs: Any) -> Any:
    """Turn a saved list into a dict by output name. Files list a dict of outputs in the order of its sorted keys."""
    is_unsorted = isinstance(outputs, dict) and list(outputs) != sorted(outputs)
    if is_unsorted and isinstance(spec, list) and len(spec) == len(outputs) == len(tree.flatten(outputs)):
        return dict(zip(sorted(outputs), spec, strict=True))
    return spec


def _revive(get: Any, spec: Any) -> Any:
    """Deserialize the configs in `spec` with `get`. Strings stay as they are, because they also name the logs."""
    return map_spec(lambda item: item if isinstance(item, str) else get(item), spec)
