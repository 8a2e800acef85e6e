"""Variables: the state that steps read and update."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.elementwise import apply, cast, where
from mirrored.graph.operators import Operators
from mirrored.graph.tensor import Array, Shape, Tensor, constant
from mirrored.graph.trace import current_trace, tracing
from mirrored.runtime.initial_values import Deferred, Recipe
from mirrored.runtime.storage import Storage

_LEAST_DEFERRED_ELEMENTS = 1 << 18

_compute_dtype: ContextVar[str | None] = ContextVar("compute_dtype", default=None)
_assigned: ContextVar[set[Storage] | None] = ContextVar("assigned", default=None)


@contextmanager
def autocast(dtype: str | None) -> Iterator[None]:
    """Inside, ops see float variables as `dtype`. None turns that off."""
    previous = _compute_dtype.set(dtype)
    try:
        yield
    finally:
        _compute_dtype.reset(previous)


@contextmanager
def recording_assignments() -> Iterator[set[Storage]]:
    """Collect the revertible variables that traced code assigns inside, which are checked for NaN."""
    assigned: set[Storage] = set()
    previous = _assigned.set(assigned)
    try:
        yield assigned
    finally:
        _assigned.reset(previous)


class Variable(Operators):
    """A tensor that can be assigned to, such as a weight. Every replica holds the same value.

    - `initializer`: the initial value, or a function of `(shape, dtype=...)` that returns it and then needs `shape`.
    - `trainable`: whether it is among a layer's `trainable_weights`.
    - `autocast`: whether a layer's `call` sees it in the layer's compute dtype.
    """

    _revocable = True

    def __init__(
        self,
        initializer: Any,
        shape: Shape | None = None,
        dtype: Any = None,
        trainable: bool = True,
        autocast: bool = True,
        name: str | None = None,
    ) -> None:
        self.name = self.path = name or "variable"
        self.trainable = trainable
        self.autocast = autocast
        self.regularizer: Any = None
        self.constraint: Any = None
        self.storage = Storage(_initial_value(initializer, shape, dtype and dtypes.standardize(dtype)))

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.storage.shape

    @property
    def dtype(self) -> str:
        """The name of the dtype in which the value is stored."""
        return self.storage.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def value(self) -> Tensor:
        """The current value, in the variable's own dtype."""
        trace = current_trace()
        return Tensor(self.shape, self.dtype, self.storage.get()) if trace is None else trace.read(self.storage)

    def __tensor__(self) -> Tensor:
        dtype = _compute_dtype.get()
        return cast(self.value, dtype) if dtype and self.autocast and dtypes.is_float(self.dtype) else self.value

    def numpy(self) -> Array:
        """A copy of the value, as a NumPy array."""
        return self.value.numpy()

    def assign(self, value: Any) -> Self:
        """Set the value, which must have the same shape and is cast. A compiled step does so each time it runs."""
        with autocast(None):
            tensor = cast(value, self.dtype)
        if tensor.shape != self.shape:
            raise ValueError(f"Variable {self.path!r} has shape {self.shape}, but was assigned {tensor.shape}.")
        trace = current_trace()
        if trace is None:
            self.storage.set(tensor.numpy() if tensor.data is None else tensor.data)
        else:
            trace.write(self.storage, tensor, self._revocable)
            if self._revocable and (assigned := _assigned.get()) is not None:
                assigned.add(self.storage)
        return self

    def assign_add(self, value: Any) -> Self:
        """Add `value` to the variable, and return the variable."""
        return self.assign(self.value + value)

    def assign_sub(self, value: Any) -> Self:
        """Subtract `value` from the variable, and return the variable."""
        return self.assign(self.value - value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype=dtype)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)

    def __repr__(self) -> str:
        return f"<Variable path={self.path!r} shape={self.shape} dtype={self.dtype}>"


class NonRevertibleVariable(Variable):
    """State that is kept even when an update is skipped: metric sums, random counters, the loss scale."""

    _revocable = False

    def __init__(self, initializer: Any, shape: Shape | None = None, dtype: Any = None, name: str | None = None):
        super().__init__(initializer, shape, dtype, trainable=False, autocast=False, name=name)


Tally = NonRevertibleVariable  # as release 0.1.0's pickles name it


def finite_statistic(variable: Variable, value: Tensor) -> Tensor:
    """A moving statistic's next value. Outside a step, which would check it, NaN and infinity leave the old one."""
    return value if _assigned.get() is not None else where(apply("isfinite", value), value, variable.value)


def recipe_for_later(initializer: Any, shape: Shape) -> Recipe | None:
    """The initializer's recipe for deferred initialization, if it has one and the variable is large enough."""
    is_large = math.prod(shape) >= _LEAST_DEFERRED_ELEMENTS
    return initializer._recipe_for_later(shape) if is_large and hasattr(initializer, "_recipe_for_later") else None


def _initial_value(initializer: Any, shape: Shape | None, dtype: str | None) -> Array | Deferred:
    if shape is not None and (recipe := recipe_for_later(initializer, shape := tuple(map(int, shape)))):
        return Deferred(shape, dtypes.to_numpy(dtype or "float32"), recipe)
    return _made_now(initializer, shape, dtype)


def _made_now(initializer: Any, shape: Shape | None, dtype: str | None) -> Array:
    with tracing(None), autocast(None):
        if callable(initializer):
            if shape is None:
                raise ValueError("A variable that is made by an initializer needs a shape.")
            dtype = dtype or "float32"
            initializer = initializer(tuple(shape), dtype=dtype)
        if dtype is None and isinstance(initializer, Tensor | Variable):
            dtype = initializer.dtype
        is_ready = isinstance(initializer, Tensor) and initializer.dtype == dtype and initializer.data is not None
        value = initializer if is_ready and initializer.data.flags.owndata else constant(initializer, dtype)
    if shape is not None and value.shape != tuple(shape):
        raise ValueError(f"A variable of shape {tuple(shape)} got an initial value of shape {value.shape}.")
    assert value.data is not None
    return value.data
