"""Layers that make sequences and images longer or shorter: by repeating, padding or cropping."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.layers.input_spec import InputSpec
from mirrored.layers.layer import Layer, catalog
from mirrored.ops.checks import channels_last, keyword, positive, positives
from mirrored.ops.image import INTERPOLATIONS

Margin = tuple[int, int]  # before and after


def _pair(value: Any) -> Sequence[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return value if isinstance(value, list | tuple) else (value, value)


def _margin(name: str, value: Any) -> Margin:
    ends = _pair(value)
    if len(ends) != 2 or not all(isinstance(end, int | np.integer) and end >= 0 for end in ends):
        raise ValueError(f"`{name}` needs one or two integers of 0 or more for an axis, but got {value!r}.")
    return int(ends[0]), int(ends[1])


def _margins(name: str, value: Any) -> tuple[Margin, Margin]:
    axes = _pair(value)
    if len(axes) != 2:
        raise ValueError(f"`{name}` must be n, (rows, columns) or ((top, bottom), (left, right)), but got {value!r}.")
    return _margin(name, axes[0]), _margin(name, axes[1])


def _cropped(x: Tensor, margins: Sequence[Margin]) -> Tensor:
    kept = [slice(before, size - after) for size, (before, after) in zip(x.shape[1:-1], margins, strict=True)]
    if any(part.start >= part.stop for part in kept):
        raise ValueError(f"`cropping` must leave something of each axis, but takes off {list(margins)}.")
    return x[:, *kept]


@catalog.add()
class UpSampling1D(Layer):
    """Repeats each step `size` times."""

    def __init__(self, size: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = positive("size", size)
        self.input_spec = InputSpec(ndim=3)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.repeat(inputs, self.size, axis=1)


@catalog.add()
class UpSampling2D(Layer):
    """Makes images `size` times as high and as wide."""

    def __init__(
        self,
        size: int | Sequence[int] = (2, 2),
        data_format: str | None = None,
        interpolation: str = "nearest",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size, self.data_format = positives("size", size, 2), channels_last(data_format)
        self.interpolation = keyword("interpolation", interpolation, INTERPOLATIONS)
        self.input_spec = InputSpec(ndim=4)

    def call(self, inputs: Tensor) -> Tensor:
        (batch, height, width, channels), (down, across) = inputs.shape, self.size
        if self.interpolation != "nearest":
            return ops.image.resize(inputs, (height * down, width * across), self.interpolation)
        copies = ops.broadcast_to(ops.expand_dims(inputs, (2, 4)), (batch, height, down, width, across, channels))
        return ops.reshape(copies, (batch, height * down, width * across, channels))


@catalog.add()
class ZeroPadding1D(Layer):
    """Adds steps of zeros: `padding` at both ends, or (before, after)."""

    def __init__(self, padding: int | Sequence[int] = 1, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.padding, self.data_format = _margin("padding", padding), channels_last(data_format)
        self.input_spec = InputSpec(ndim=3)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.pad(inputs, [(0, 0), self.padding, (0, 0)])


@catalog.add()
class ZeroPadding2D(Layer):
    """Adds a border of zeros: `padding` all round, (rows, columns), or ((top, bottom), (left, right))."""

    def __init__(self, padding: Any = (1, 1), data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.padding, self.data_format = _margins("padding", padding), channels_last(data_format)
        self.input_spec = InputSpec(ndim=4)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.pad(inputs, [(0, 0), *self.padding, (0, 0)])


@catalog.add()
class Cropping1D(Layer):
    """Removes steps: `cropping` at both ends, or (before, after)."""

    def __init__(self, cropping: int | Sequence[int] = (1, 1), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cropping = _margin("cropping", cropping)
        self.input_spec = InputSpec(ndim=3)

    def call(self, inputs: Tensor) -> Tensor:
        return _cropped(inputs, [self.cropping])


@catalog.add()
class Cropping2D(Layer):
    """Removes a border: `cropping` all round, (rows, columns), or ((top, bottom), (left, right))."""

    def __init__(self, cropping: Any = ((0, 0), (0, 0)), data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cropping, self.data_format = _margins("cropping", cropping), channels_last(data_format)
        self.input_spec = InputSpec(ndim=4)

    def call(self, inputs: Tensor) -> Tensor:
        return _cropped(inputs, self.cropping)
