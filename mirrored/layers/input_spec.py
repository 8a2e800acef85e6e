"""What a layer asks of its inputs and of its constructor's arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class InputSpec:
    """Assign one to a layer's `input_spec`, or one for each input. `axes` maps an axis to its size."""

    dtype: str | None = None
    shape: Sequence[int | None] | None = None
    ndim: int | None = None
    max_ndim: int | None = None
    min_ndim: int | None = None
    axes: dict[int, int | None] | None = None

    def check(self, x: Any) -> None:
        if not hasattr(x, "shape"):
            raise TypeError(f"expected a tensor, but got {type(x).__name__}.")
        rank, exact = len(x.shape), self.ndim if self.shape is None else len(self.shape)
        if exact is not None and rank != exact:
            raise ValueError(f"expected {exact} axes, counting the batch, but got {rank}.")
        if self.min_ndim is not None and rank < self.min_ndim:
            raise ValueError(f"expected at least {self.min_ndim} axes, counting the batch, but got {rank}.")
        if self.max_ndim is not None and rank > self.max_ndim:
            raise ValueError(f"expected at most {self.max_ndim} axes, counting the batch, but got {rank}.")
        if self.dtype is not None and x.dtype != self.dtype:
            raise ValueError(f"expected dtype {self.dtype}, but got {x.dtype}.")
        for axis, size in (dict(enumerate(self.shape or ())) | (self.axes or {})).items():
            if size is not None and x.shape[axis] not in (size, None):
                raise ValueError(f"expected size {size} along axis {axis}, but got {x.shape[axis]}.")


def known_size(shape: Sequence[int | None], axis: int) -> int:
    """The size of an axis that a weight's shape depends on."""
    if (size := shape[axis]) is None:
        raise ValueError(f"the size of axis {axis} must be known to make the weights, but it is None.")
    return size


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"`{name}` must be a positive integer, but got {value!r}.")
    return int(value)


def positives(name: str, value: Any, count: int) -> tuple[int, ...]:
    """One size for each of `count` axes. A single integer stands for all."""
    values = value if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"`{name}` must be an integer or {count} of them, but got {value!r}.")
    return tuple(positive(name, item) for item in values)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, but got {value!r}.")
    return value.lower()


def fraction(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.number) or not 0 <= float(value) <= 1:
        raise ValueError(f"`{name}` must be a number from 0 to 1, but got {value!r}.")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.number) or not float(value) >= 0:
        raise ValueError(f"`{name}` must be a number of 0 or more, but got {value!r}.")
    return float(value)


def channels_last(data_format: str | None) -> str:
    if data_format not in (None, "channels_last"):
        raise ValueError(
            f"`data_format` must be 'channels_last', but got {data_format!r}. "
            "Move the channels to the last axis first, with `ops.transpose`."
        )
    return "channels_last"
