"""The base of all optimizers: everything about an update but its rule."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

from mirrored import initializers, ops
from mirrored.graph.elementwise import cast
from mirrored.graph.handover import start_tail
from mirrored.graph.reductions import all_finite
from mirrored.graph.tensor import Shape, Tensor
from mirrored.graph.trace import Cycle, active_trace, current_trace, tracing
from mirrored.naming import snake_case
from mirrored.omitted import EAGER_LOOPS, omits
from mirrored.optimizers import averages, schedules
from mirrored.optimizers.eager_update import eager_update, is_outside_step
from mirrored.optimizers.gradients import clip_together, usable
from mirrored.optimizers.loss_scale import LossScale
from mirrored.optimizers.schedules import LearningRateSchedule
from mirrored.optimizers.slots import Slots
from mirrored.runtime.loading import copy_value
from mirrored.serialization import Catalog, Configurable, serialize
from mirrored.variables import NonRevertibleVariable, Variable, autocast

catalog: Catalog["Optimizer"] = Catalog("optimizer")


@omits({"stateless_apply": EAGER_LOOPS, "minimize": "Use `GradientTape` and `apply`."})
class Optimizer(Configurable):
    """Base class of optimizers. A subclass defines `update_step`, and makes its state in `build`.

    A step unscales, accumulates and clips the gradients, applies weight decay, `update_step` and the constraints, and
    increments `iterations`. With dynamic loss scaling, a step that overflows is skipped.

    - `learning_rate`: a number or a `LearningRateSchedule`.
    - `weight_decay`: decoupled decay, `w -= learning_rate * weight_decay * w`.
    - `clipnorm`, `clipvalue`, `global_clipnorm`: limit each gradient's norm, each element, or the norm of all gradients
      together. Set at most one.
    - `use_ema`, `ema_momentum`: keep an exponential moving average of each weight, which replaces the weight when `fit`
      ends, and every `ema_overwrite_frequency` steps if that is set.
    - `loss_scale_factor`: a fixed loss scale, for float16.
    - `gradient_accumulation_steps`: update only once in that many steps, with the mean of their gradients.
    """

    def __init__(
        self,
        learning_rate: Any,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
    ) -> None:
        if use_ema:
            averages.check(ema_momentum, ema_overwrite_frequency)
        limits = {"clipnorm": clipnorm, "clipvalue": clipvalue, "global_clipnorm": global_clipnorm}
        given = {key: limit for key, limit in limits.items() if limit is not None}
        if len(given) > 1 or any(limit < 0 for limit in given.values()):
            raise ValueError(f"Set at most one of {', '.join(limits)}, to a positive number, but got {given}.")
        steps = gradient_accumulation_steps
        if steps is not None and (steps < 2 or steps % 1):
            raise ValueError(f"`gradient_accumulation_steps` must be None or an integer from 2, but got {steps}.")
        self.name = name or snake_case(type(self).__name__)
        self.weight_decay = weight_decay
        self.clipnorm, self.clipvalue, self.global_clipnorm = clipnorm, clipvalue, global_clipnorm
        self.use_ema, self.ema_momentum = use_ema, ema_momentum
        self.ema_overwrite_frequency = ema_overwrite_frequency
        self.loss_scale_factor = loss_scale_factor
        self.gradient_accumulation_steps = steps
        self.built = False
        self._iterations = Variable(0, dtype="int32", trainable=False, name="iteration")
        self._learning_rate = _as_rate(learning_rate)
        self._loss_scale: LossScale | None = None
        self._scaled_on_request = False  # by LossScaleOptimizer, which a config must then name
        self._eager_notes: dict[Any, Any] = {}
        self._indices: dict[Variable, int] = {}
        self._slots = Slots()
        self._undecayed: set[Variable] = set()
        self._undecayed_names: list[str] = []

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        """Update one `variable` in place from its `gradient`. This is the optimizer's rule."""
        raise NotImplementedError(f"{type(self).__name__} must define `update_step`.")

    # State

    @property
    def iterations(self) -> Any:
        """The number of weight updates so far. Accumulate-only steps do not count."""
        steps = self.gradient_accumulation_steps
        return self._iterations // steps if steps else self._iterations

    @property
    def learning_rate(self) -> Any:
        """The learning rate as a variable, or a schedule's current value. Setting it needs no new `compile`."""
        rate = self._learning_rate
        return rate if isinstance(rate, Variable) else cast(rate(self._iterations.value), "float32")

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if not isinstance(self._learning_rate, Variable):
            raise TypeError("This learning rate follows a schedule. To set it, give the optimizer a number.")
        if not callable(value):
            self._learning_rate.assign(value)
        elif self.built:
            raise TypeError("An optimizer that is in use cannot take a schedule. Compile with a new one.")
        else:
            self._learning_rate = _as_rate(value)

    @property
    def variables(self) -> list[Variable]:
        """Its state: the step count, the learning rate unless it is scheduled, then slots such as the momenta."""
        rate = [self._learning_rate] if isinstance(self._learning_rate, Variable) else []
        return [self._iterations, *rate, *self._slots.variables]

    @property
    def loss_scale_variables(self) -> list[NonRevertibleVariable]:
        """The state of dynamic loss scaling, if that is on."""
        return self._loss_scale.variables if self._loss_scale else []

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Restore the state from arrays in the order of `variables`. Call `build` first."""
        if len(weights) != len(self.variables):
            raise ValueError(
                f"Optimizer {self.name!r} has {len(self.variables)} variables, but got {len(weights)} "
                "values. Call `build(model.trainable_variables)` first."
            )
        for variable, value in zip(self.variables, weights, strict=True):
            variable.assign(value)

    def build(self, variables: Iterable[Variable]) -> None:
        """Make the state for these weights. `apply` calls it at first, and again if more weights become trainable."""
        self._indices = {variable: index for index, variable in enumerate(variables)}
        known = set(self._slots.owners())
        self._slots.start_build()
        for weight in self._indices if self.use_ema else ():
            average = self.add_variable_from_reference(weight, "average")
            if weight not in known:  # zeros would bias the average of a weight that is unfrozen late
                copy_value(average.storage, weight.storage)
        if self.gradient_accumulation_steps:
            self.add_optimizer_variables(self._indices, "gradient_accumulator")
        for names in self._slot_groups():
            self.add_optimizer_variables(self._indices, list(names))
        self.built = True

    def _slot_groups(self) -> list[tuple[str, ...]]:
        """The slots that each weight gets. Files keep a group's slots together, weight by weight."""
        return []

    def add_variable(
        self,
        shape: Shape,
        initializer: Any = "zeros",
        dtype: Any = None,
        aggregation: str = "none",
        layout: None = None,
        name: str | None = None,
    ) -> Variable:
        """Add a state variable that belongs to no weight. `aggregation` and `layout` are ignored."""
        return self._add_slot(None, tuple(shape), initializer, dtype, name or "variable")

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> Variable:
        """Add a slot: a state variable with the shape and dtype of the weight `reference_variable`."""
        weight = reference_variable
        return self._add_slot(weight, weight.shape, initializer, weight.dtype, name or "variable")

    def add_optimizer_variables(
        self, trainable_variables: Iterable[Variable], name: str | list[str], initializer: Any = "zeros"
    ) -> Any:
        """Add a slot for each variable, and return their list. With several names, return a list for each."""
        names = [name] if isinstance(name, str) else name
        starts = initializer if isinstance(initializer, list | tuple) else [initializer] * len(names)
        columns: tuple[list[Variable], ...] = tuple([] for _ in names)
        for variable in trainable_variables:
            for column, slot, start in zip(columns, names, starts, strict=True):
                column.append(self.add_variable_from_reference(variable, slot, start))
        return columns[0] if isinstance(name, str) else columns

    def _add_slot(self, weight: Variable | None, shape: Shape, start: Any, dtype: Any, name: str) -> Variable:
        full_name = name if weight is None else f"{weight.path.replace('/', '_')}_{name}"
        return self._slots.add(
            weight,
            name,
            lambda: Variable(initializers.get(start), shape, dtype, trainable=False, name=full_name),
        )

    def _get_variable_index(self, variable: Variable) -> int:
        return self._indices[variable]

    def exclude_from_weight_decay(
        self, var_list: Iterable[Variable] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Skip weight decay for `var_list`, and for names that match a regular expression in `var_names`.

        Call it before the optimizer is built.
        """
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built or used.")
        self._undecayed = set(var_list or ())
        self._undecayed_names = [var_names] if isinstance(var_names, str) else list(var_names or ())

    # Updates

    def assign(self, variable: Variable, value: Any) -> None:
        """`variable.assign(value)`, for use in `update_step`."""
        variable.assign(value)

    def assign_add(self, variable: Variable, value: Any) -> None:
        """`variable.assign_add(value)`, for use in `update_step`."""
        variable.assign_add(value)

    def assign_sub(self, variable: Variable, value: Any) -> None:
        """`variable.assign_sub(value)`, for use in `update_step`."""
        variable.assign_sub(value)

    def scale_loss(self, loss: Any) -> Any:
        """Multiply `loss` by the loss scale, if any. Differentiate the result: `apply` unscales the gradients."""
        scale = self._loss_scale.scale.value if self._loss_scale else self.loss_scale_factor
        if scale is None:
            return loss
        (self._eager_notes if is_outside_step() else active_trace().notes)[self] = scale
        return loss * cast(scale, "float32")

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Variable]]) -> Variable:
        """`apply`, for `(gradient, variable)` pairs. It returns the variable that counts the steps."""
        pairs = list(grads_and_vars)
        self.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])
        return self._iterations

    def apply(self, grads: Sequence[Any], trainable_variables: Iterable[Variable] | None = None) -> None:
        """Take one step, with a gradient for each variable. These default to those that it was built for."""
        if not len(grads):
            return
        weights = list(self._indices if trainable_variables is None else trainable_variables)
        with autocast(None):
            gradients, moving = usable(grads, weights)
            self._cover(weights)
            if is_outside_step():
                with eager_update(self.name):
                    self._step_unless_overflowed(gradients, moving, self._eager_notes.pop(self, None))
            else:
                self._step_in_tail(gradients, moving, active_trace().notes.get(self))

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        """With `use_ema`, replace these weights by their moving averages. `fit` does this as it ends."""
        if self.use_ema and int(self._iterations):
            for weight in self._indices.keys() & set(var_list):
                copy_value(weight.storage, self._slots.get(weight, "average").storage)

    def _cover(self, weights: list[Variable]) -> None:
        """Build, or build again if some of the weights were frozen until now."""
        if self.built and all(weight in self._indices for weight in weights):
            return
        known = self._indices.keys()
        self.built = False
        with tracing(None):
            self.build(weights if known <= set(weights) else list(dict.fromkeys([*known, *weights])))
        self.built = True

    def _step_in_tail(self, gradients: list[Tensor], weights: list[Variable], scale: Any) -> None:
        """Trace the update separately. It does not depend on the batch's shape, so compiled steps can share it."""
        settings = tuple((name, value) for name, value in vars(self).items() if isinstance(value, int | float | str))
        key = self, settings, tuple(weight.storage for weight in weights)
        if isinstance(scale, Tensor):
            start_tail(key, [*gradients, scale], lambda *xs: self._step_unless_overflowed([*xs[:-1]], weights, xs[-1]))
        else:
            start_tail((key, scale), gradients, lambda *xs: self._step_unless_overflowed([*xs], weights, scale))

    def _step_unless_overflowed(self, gradients: list[Tensor], weights: list[Variable], scale: Any) -> None:
        trace, finite = active_trace(), None
        if self._loss_scale:
            finite = all_finite([*gradients, *map(trace.read, trace.uncommitted)])  # with the moving statistics
            self._loss_scale.update(finite, was_used=scale is not None)
        if scale is not None:
            reciprocal = 1 / scale
            gradients = [gradient * reciprocal for gradient in gradients]
        self._step(gradients, weights)
        trace.commit(finite)

    def _step(self, gradients: list[Tensor], weights: list[Variable]) -> None:
        if self.gradient_accumulation_steps:
            self._accumulate(gradients, weights, self.gradient_accumulation_steps)
        else:
            self._update(gradients, weights)
        for weight in weights:
            if self.use_ema:
                average = self._slots.get(weight, "average")
                averages.follow(average, weight, self.iterations, self.ema_momentum, self.ema_overwrite_frequency)
            if weight.constraint is not None:
                weight.assign(weight.constraint(weight))
        self._iterations.assign_add(1)

    def _accumulate(self, gradients: list[Tensor], weights: list[Variable], steps: int) -> None:
        """Accumulate the gradients. Every step traces the update, but only the last of each `steps` keeps it."""
        due = (self._iterations + 1) % steps == 0
        accumulators, means = [self._slots.get(weight, "gradient_accumulator") for weight in weights], []
        if trace := current_trace():
            trace.cycles.append(Cycle(self._iterations.storage, steps, due))
            trace.accumulators.update(accumulator.storage for accumulator in accumulators)
        for gradient, accumulator in zip(gradients, accumulators, strict=True):
            total = accumulator + gradient
            accumulator.assign(ops.where(due, 0, total))
            means.append(total * (1 / steps))
        before = [(variable, variable.value) for variable in weights + self._slots.variables]
        self._update(means, weights)
        for variable, old in before:
            if variable.value is not old:
                variable.assign(ops.where(due, variable, old))

    def _update(self, gradients: list[Tensor], weights: list[Variable]) -> None:
        learning_rate = self.learning_rate
        for gradient, weight in zip(self._clip(gradients), weights, strict=True):
            rate = cast(learning_rate, weight.dtype)
            if self.weight_decay and self._decays(weight):
                weight.assign_sub(weight * (rate * self.weight_decay))
            self.update_step(gradient, weight, rate)

    def _clip(self, gradients: list[Tensor]) -> list[Tensor]:
        return self._clip_values(gradients) if self.clipvalue and not self.clipnorm else self._clip_norms(gradients)

    def _clip_values(self, gradients: list[Tensor]) -> list[Tensor]:
        limit = self.clipvalue
        return [ops.clip(gradient, -limit, limit) for gradient in gradients] if limit else gradients

    def _clip_norms(self, gradients: list[Tensor]) -> list[Tensor]:
        if self.clipnorm:
            return [clip_together([gradient], self.clipnorm)[0] for gradient in gradients]
        return clip_together(gradients, self.global_clipnorm) if self.global_clipnorm else gradients

    def _decays(self, weight: Variable) -> bool:
        named = any(re.search(pattern, weight.name) for pattern in self._undecayed_names)
        return not named and weight not in self._undecayed

    # Configs

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if "learning_rate" in config:
            rate = self._learning_rate
            config["learning_rate"] = float(rate) if isinstance(rate, Variable) else serialize(rate)
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        keras_2_hints = ("jit_compile", "is_legacy_optimizer")
        config = {key: value for key, value in config.items() if key not in keras_2_hints}
        if isinstance(config.get("learning_rate"), dict):
            config["learning_rate"] = schedules.deserialize(config["learning_rate"])
        return cls(**config)


def _as_rate(rate: Any) -> Variable | LearningRateSchedule:
    if isinstance(rate, Variable | LearningRateSchedule):
        return rate
    if callable(rate) or isinstance(rate, str) or rate is None:
        raise TypeError(f"`learning_rate` must be a number or a `LearningRateSchedule`, but got {rate!r}.")
    return Variable(float(rate), dtype="float32", trainable=False, autocast=False, name="learning_rate")
