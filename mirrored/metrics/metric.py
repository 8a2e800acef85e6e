"""The base of all metrics, and the running sums that most are made of."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np

from mirrored import initializers, ops, tree
from mirrored.graph.tensor import Shape, Tensor, as_tensor
from mirrored.graph.trace import current_trace
from mirrored.losses import loss
from mirrored.losses.alignment import (
    as_float,
    is_built_in,
    joint_mask,
    joint_weights,
    match_ranks,
    wide_dtype,
)
from mirrored.naming import snake_case
from mirrored.omitted import EAGER_LOOPS, omits
from mirrored.ops.integers import LONG_INTEGERS
from mirrored.serialization import Catalog, Configurable, serialize
from mirrored.variables import NonRevertibleVariable, Variable, recording_assignments

catalog: Catalog[Any] = Catalog("metric")
functions: Catalog[Any] = Catalog("metric function")

T = TypeVar("T")


def _noting_updates(update_state: Callable[..., Any]) -> Callable[..., Any]:
    """Record which plain variables `update_state` assigns, so that `reset_state` zeroes only those."""

    @wraps(update_state)
    def wrapper(self: "Metric", *args: Any, **kwargs: Any) -> Any:
        before = {variable: variable.value for variable in self._plain_variables()}
        with recording_assignments():  # keep these out of the step's NaN check, since a metric may be NaN
            result = update_state(self, *args, **kwargs)
        self._updated.update(variable for variable, old in before.items() if _differs(old, variable.value))
        return result

    return wrapper


def _differs(old: Tensor, new: Tensor) -> bool:
    return old is not new if current_trace() else not np.array_equal(old, new)


@omits({"stateless_update_state stateless_result stateless_reset_state": EAGER_LOOPS})
class Metric(Configurable):
    """Base class of metrics: a value that accumulates over batches.

    A subclass makes its state with `add_variable`, and defines `update_state` and `result` with `mirrored.ops`. Calling
    a metric updates it and returns the result so far.
    """

    _direction: str | None = None  # "up" or "down": which way is better, for the callbacks that watch it

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.__module__.startswith("mirrored."):
            cls.update_state = _noting_updates(cls.update_state)  # type: ignore[method-assign]

    def __init__(self, dtype: Any = None, name: str | None = None) -> None:
        self.name = name or snake_case(type(self).__name__)
        self.dtype = wide_dtype(dtype)
        self._variables: list[NonRevertibleVariable] = []

    def add_variable(
        self,
        shape: Shape,
        initializer: Any,
        dtype: Any = None,
        aggregation: str = "sum",
        name: str | None = None,
    ) -> NonRevertibleVariable:
        """Add a state variable. `aggregation` is ignored, because updates see the whole batch."""
        variable = NonRevertibleVariable(initializers.get(initializer), tuple(shape), dtype or self.dtype, name)
        variable.path = f"{self.name}/{variable.name}"
        self._variables.append(variable)
        return variable

    def add_weight(
        self, shape: Shape = (), initializer: Any = None, dtype: Any = None, name: str | None = None
    ) -> NonRevertibleVariable:
        """The same as `add_variable`, but by default a scalar that starts at zero."""
        return self.add_variable(shape, "zeros" if initializer is None else initializer, dtype, name=name)

    def _add_sum(self, name: str, shape: Shape = ()) -> NonRevertibleVariable:
        return self.add_weight(shape, dtype="float64", name=name)  # float32 would stall at 2^24

    @property
    def variables(self) -> list[Variable]:
        """Its state variables, from `add_variable` or held as attributes, then those of nested metrics."""
        nested = [variable for part in self._held(Metric) for variable in part.variables]
        return list(dict.fromkeys([*self._variables, *self._plain_variables(), *nested]))

    @cached_property
    def _finder(self) -> tree.Finder:
        return tree.Finder()

    @cached_property
    def _updated(self) -> set[Variable]:
        """The plain variables that `update_state` has assigned."""
        return set()

    def _held(self, cls: type[T]) -> list[T]:
        attributes = {name: value for name, value in vars(self).items() if name != "_arguments"}
        return [item for _, item in self._finder.find(attributes, cls)]

    def _plain_variables(self) -> list[Variable]:
        made = set(self._variables)
        return [variable for variable in self._held(Variable) if variable not in made]

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """Add one batch to the state. Most metrics take `(y_true, y_pred, sample_weight=None)`."""
        raise NotImplementedError(f"{type(self).__name__} must define `update_state`.")

    def result(self) -> Any:
        """The metric's value over all batches since the last `reset_state`."""
        raise NotImplementedError(f"{type(self).__name__} must define `result`.")

    def reset_state(self) -> None:
        """Zero its state, and reset nested metrics. A variable that it only reads keeps its value."""
        for variable in (*self._variables, *self._updated):
            variable.assign(np.zeros(variable.shape))
        for part in self._held(Metric):
            part.reset_state()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.update_state(*args, **kwargs)
        return self.result()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={self.name}>"


@catalog.add("sum")
class Sum(Metric):
    """The running total of the values that it is given: sum(weight * value)."""

    def __init__(self, name: str = "sum", dtype: Any = None) -> None:
        super().__init__(dtype, name)
        self.total = self._add_sum("total")

    def update_state(self, values: Any, sample_weight: Any = None) -> None:
        """Add `values`, times `sample_weight` if that is given."""
        values = as_float(values, self.dtype)
        weights = joint_weights(values, sample_weight, values.mask)
        self.total.assign_add(_total(values if weights is None else values * weights))

    def result(self) -> Tensor:
        return ops.cast(self.total, self.dtype)


@catalog.add("mean")
class Mean(Metric):
    """The running weighted mean of the values that it is given. A sample counts once, however many values it has."""

    def __init__(self, name: str | None = "mean", dtype: Any = None) -> None:
        super().__init__(dtype, name)
        self.total = self._add_sum("total")
        self.count = self._add_sum("count")

    def update_state(self, values: Any, sample_weight: Any = None) -> None:
        """Add `values`, whose first axis is the batch, weighted by `sample_weight` if that is given."""
        values = as_float(values, self.dtype)
        self._accumulate(values, joint_weights(values, sample_weight, values.mask))

    def _accumulate(self, values: Tensor, weights: Tensor | None) -> None:
        weighted = values if weights is None else values * weights
        if not weighted.size:
            return
        samples = len(weighted) if weighted.ndim else 1
        self.total.assign_add(_total(weighted) / (weighted.size // samples))
        self.count.assign_add(samples if weights is None else _total(weights) * (samples / weights.size))

    def result(self) -> Tensor:
        return ops.cast(ops.divide_no_nan(self.total, self.count), self.dtype)


@catalog.add()
class MeanMetricWrapper(Mean):
    """The mean of `fn(y_true, y_pred, **kwargs)`, over the steps that are not masked."""

    def __init__(self, fn: Any, name: str | None = None, dtype: Any = None, **kwargs: Any) -> None:
        self.fn: Callable[..., Any] = fn if callable(fn) else _find_function(fn)
        super().__init__(name or getattr(self.fn, "__name__", None) or getattr(fn, "name", None), dtype)
        self._fn_kwargs = kwargs
        vars(self).update(kwargs)
        if isinstance(self.fn, loss.Loss) or str(getattr(self.fn, "__module__", "")).startswith("mirrored.losses."):
            self._direction = "down"
        elif is_built_in(self):
            self._direction = "up"

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:  # type: ignore[override]
        """Add `fn` of one batch, weighted by `sample_weight` if that is given."""
        has_ids = is_built_in(self) and str(getattr(y_pred, "dtype", None)) in LONG_INTEGERS
        y_pred = as_float(y_pred, "float64" if has_ids else self.dtype)
        if y_true is not None:
            y_true = as_tensor(y_true) if is_built_in(self) else as_float(y_true, self.dtype)
        pair = (y_true, y_pred) if y_true is None else match_ranks(y_true, y_pred, sample_weight)
        values = as_float(self.fn(*pair, **loss.current_options(self)), self.dtype)
        self._accumulate(values, joint_weights(values, sample_weight, joint_mask(y_pred, values)))

    def get_config(self) -> dict[str, Any]:
        options = loss.current_options(self) if type(self) is MeanMetricWrapper else {}
        return super().get_config() | serialize(options)


def _find_function(identifier: Any) -> Callable[..., Any]:
    """Any loss can serve as a metric too."""
    try:
        return functions.get(identifier)
    except ValueError:
        return loss.catalog.get(identifier)


def _total(values: Tensor) -> Tensor:
    return ops.cast(ops.sum(values), "float64")
