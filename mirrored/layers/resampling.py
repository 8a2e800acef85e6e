"""Layers that make sequences, images and volumes longer or shorter: by repeating, padding or cropping."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.layers.input_spec import InputSpec
from mirrored.layers.layer import Layer, catalog
from mirrored.ops import data_formats
from mirrored.ops.checks import keyword, positive, positives
from mirrored.ops.image.resizing import INTERPOLATIONS

Margin = tuple[int, int]  # before and after


def _pair(value: Any) -> Sequence[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return value if isinstance(value, list | tuple) else (value, value)


def _margin(name: str, value: Any) -> Margin:
    ends = _pair(value)
    if len(ends) != 2 or not all(isinstance(end, int | np.integer) and end >= 0 for end in ends):
        raise ValueError(f"`{name}` needs one or two integers of 0 or more for an axis, but got {value!r}.")
    return int(ends[0]), int(ends[1])


def _margins(name: str, value: Any, rank: int) -> tuple[Margin, ...]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    axes = value if isinstance(value, list | tuple) else [value] * rank
    if len(axes) != rank:
        raise ValueError(f"`{name}` must be n, or n or (before, after) for each of {rank} axes, but got {value!r}.")
    return tuple(_margin(name, axis) for axis in axes)


def _repeated(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Repeat each element `sizes` times along the spatial axes."""
    batch, *lengths, channels = x.shape
    pairs = list(zip(lengths, sizes, strict=True))
    spaced = ops.expand_dims(x, tuple(range(2, 2 * len(sizes) + 1, 2)))
    copies = ops.broadcast_to(spaced, (batch, *chain(*pairs), channels))
    return ops.reshape(copies, (batch, *(length * size for length, size in pairs), channels))


def _padded(x: Tensor, margins: Sequence[Margin]) -> Tensor:
    return ops.pad(x, [(0, 0), *margins, (0, 0)])


def _cropped(x: Tensor, margins: Sequence[Margin]) -> Tensor:
    kept = [slice(before, size - after) for size, (before, after) in zip(x.shape[1:-1], margins, strict=True)]
    if any(part.start >= part.stop for part in kept):
        raise ValueError(f"`cropping` must leave something of each axis, but takes off {list(margins)}.")
    return x[:, *kept]


class Resampling(Layer):
    """Changes the sizes of the `rank` spatial axes, in either `data_format`."""

    rank: ClassVar[int]

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = data_formats.standardize(data_format)
        self.input_spec = InputSpec(ndim=self.rank + 2)

    def _resample(self, x: Tensor) -> Tensor:
        """Transform a channels-last batch."""
        raise NotImplementedError

    def call(self, inputs: Tensor) -> Tensor:
        y = self._resample(data_formats.to_channels_last(inputs, self.data_format))
        return data_formats.from_channels_last(y, self.data_format)


@catalog.add()
class UpSampling1D(Layer):
    """Repeats each step of `(batch, steps, channels)` `size` times."""

    def __init__(self, size: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = positive("size", size)
        self.input_spec = InputSpec(ndim=3)

    def call(self, inputs: Tensor) -> Tensor:
        return _repeated(inputs, [self.size])


@catalog.add()
class UpSampling2D(Resampling):
    """Enlarges `(batch, height, width, channels)` by the factors `size`, with an `ops.image.resize` interpolation."""

    rank = 2

    def __init__(
        self,
        size: int | Sequence[int] = (2, 2),
        data_format: str | None = None,
        interpolation: str = "nearest",
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, **kwargs)
        self.size = positives("size", size, 2)
        self.interpolation = keyword("interpolation", interpolation, INTERPOLATIONS)

    def _resample(self, x: Tensor) -> Tensor:
        if self.interpolation == "nearest":
            return _repeated(x, self.size)
        size = x.shape[1] * self.size[0], x.shape[2] * self.size[1]
        return ops.image.resize(x, size, self.interpolation, data_format="channels_last")


@catalog.add()
class UpSampling3D(Resampling):
    """Repeats each voxel `size` times along the depth, the height and the width."""

    rank = 3

    def __init__(self, size: int | Sequence[int] = (2, 2, 2), data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.size = positives("size", size, 3)

    def _resample(self, x: Tensor) -> Tensor:
        return _repeated(x, self.size)


@catalog.add()
class ZeroPadding1D(Resampling):
    """Adds steps of zeros: `padding` at both ends, or (before, after)."""

    rank = 1

    def __init__(self, padding: int | Sequence[int] = 1, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.padding = _margin("padding", padding)

    def _resample(self, x: Tensor) -> Tensor:
        return _padded(x, [self.padding])


class ZeroPadding(Resampling):
    """`padding` is one number for all sides, one for each axis, or (before, after) for each axis."""

    def __init__(self, padding: Any = 1, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.padding = _margins("padding", padding, self.rank)

    def _resample(self, x: Tensor) -> Tensor:
        return _padded(x, self.padding)


@catalog.add()
class ZeroPadding2D(ZeroPadding):
    """Adds a border of zeros: `padding` all round, (rows, columns), or ((top, bottom), (left, right))."""

    rank = 2

    def __init__(self, padding: Any = (1, 1), data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(padding, data_format, **kwargs)


@catalog.add()
class ZeroPadding3D(ZeroPadding):
    """Surrounds a volume with zeros: `padding` all round, or for each axis a number or (before, after)."""

    rank = 3


@catalog.add()
class Cropping1D(Layer):
    """Removes steps: `cropping` at both ends, or (before, after)."""

    def __init__(self, cropping: int | Sequence[int] = (1, 1), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cropping = _margin("cropping", cropping)
        self.input_spec = InputSpec(ndim=3)

    def call(self, inputs: Tensor) -> Tensor:
        return _cropped(inputs, [self.cropping])


class Cropping(Resampling):
    """`cropping` is one number for all sides, one for each axis, or (before, after) for each axis."""

    def __init__(self, cropping: Any = 1, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.cropping = _margins("cropping", cropping, self.rank)

    def _resample(self, x: Tensor) -> Tensor:
        return _cropped(x, self.cropping)


@catalog.add()
class Cropping2D(Cropping):
    """Removes a border: `cropping` all round, (rows, columns), or ((top, bottom), (left, right))."""

    rank = 2

    def __init__(self, cropping: Any = ((0, 0), (0, 0)), data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(cropping, data_format, **kwargs)


@catalog.add()
class Cropping3D(Cropping):
    """Removes the outside of a volume: `cropping` all round, or for each axis a number or (before, after)."""

    rank = 3
