"""Pools over windows and over whole sequences, images or volumes."""

from collections.abc import Sequence
from typing import Any, ClassVar

from mirrored import ops
from mirrored.graph.normalization import widen
from mirrored.graph.tensor import Tensor
from mirrored.layers.input_spec import InputSpec
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.masks import aligned
from mirrored.ops import data_formats
from mirrored.ops.checks import keyword, positives


class Pooling(Layer):
    """Base of the pools over windows of `rank` spatial axes."""

    rank: ClassVar[int]
    _takes_maximum: ClassVar[bool]

    def __init__(
        self,
        pool_size: int | Sequence[int] = 2,
        strides: int | Sequence[int] | None = None,
        padding: str = "valid",
        data_format: str | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.pool_size = positives("pool_size", pool_size, self.rank)
        self.strides = positives("strides", pool_size if strides is None else strides, self.rank)
        self.padding = keyword("padding", padding, ("valid", "same"))
        self.data_format = data_formats.standardize(data_format)
        self.input_spec = InputSpec(ndim=self.rank + 2)

    def call(self, inputs: Tensor) -> Tensor:
        pool = ops.max_pool if self._takes_maximum else ops.average_pool
        return pool(inputs, self.pool_size, self.strides, self.padding, self.data_format)


@catalog.add()
class MaxPooling1D(Pooling):
    """The maximum of each window of `(batch, steps, channels)`, with the arguments of `MaxPooling2D`."""

    rank, _takes_maximum = 1, True


@catalog.add()
class MaxPooling2D(Pooling):
    """The maximum of each window of `(batch, height, width, channels)`.

    `pool_size` and `strides` are an integer, or one for each spatial axis, and `strides` defaults to `pool_size`.
    `padding` is "valid" or "same". Padding never affects a value.
    """

    rank, _takes_maximum = 2, True


@catalog.add()
class MaxPooling3D(Pooling):
    """The maximum of each window of `(batch, depth, height, width, channels)`, as in `MaxPooling2D`."""

    rank, _takes_maximum = 3, True


@catalog.add()
class AveragePooling1D(Pooling):
    """The mean of each window of `(batch, steps, channels)`, with the arguments of `MaxPooling2D`."""

    rank, _takes_maximum = 1, False


@catalog.add()
class AveragePooling2D(Pooling):
    """The mean of each window of `(batch, height, width, channels)`, with the arguments of `MaxPooling2D`."""

    rank, _takes_maximum = 2, False


@catalog.add()
class AveragePooling3D(Pooling):
    """The mean of each window of `(batch, depth, height, width, channels)`, as in `MaxPooling2D`."""

    rank, _takes_maximum = 3, False


class GlobalPooling(Layer):
    """A pool over all of the `rank` axes that are neither the batch nor the channels."""

    rank: ClassVar[int]
    _takes_maximum: ClassVar[bool]

    def __init__(self, data_format: str | None = None, keepdims: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = data_formats.standardize(data_format)
        self.keepdims = keepdims
        self.input_spec = InputSpec(ndim=self.rank + 2)

    def call(self, inputs: Tensor) -> Tensor:
        pool = ops.max if self._takes_maximum else ops.mean
        return pool(inputs, self._axes, keepdims=self.keepdims)

    @property
    def _axes(self) -> tuple[int, ...]:
        first = 2 if self.data_format == "channels_first" else 1
        return tuple(range(first, first + self.rank))


@catalog.add()
class GlobalAveragePooling1D(GlobalPooling):
    """Averages `(batch, steps, channels)` over the unmasked steps, giving `(batch, channels)`, or 0 if none are."""

    rank, _takes_maximum = 1, False

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return super().call(inputs)
        kept = ops.expand_dims(mask, 1) if self.data_format == "channels_first" else aligned(mask, inputs)
        total = ops.sum(ops.where(kept, widen(inputs), 0), self._axes, keepdims=self.keepdims)
        count = ops.sum(ops.cast(kept, total.dtype), self._axes, keepdims=self.keepdims)
        return ops.cast(total / ops.maximum(count, 1), self.compute_dtype)


@catalog.add()
class GlobalAveragePooling2D(GlobalPooling):
    """Averages `(batch, height, width, channels)` over all pixels, giving `(batch, channels)`."""

    rank, _takes_maximum = 2, False


@catalog.add()
class GlobalAveragePooling3D(GlobalPooling):
    """Averages `(batch, depth, height, width, channels)` over all voxels, giving `(batch, channels)`."""

    rank, _takes_maximum = 3, False


@catalog.add()
class GlobalMaxPooling1D(GlobalPooling):
    """The maximum of `(batch, steps, channels)` over all steps, giving `(batch, channels)`."""

    rank, _takes_maximum = 1, True


@catalog.add()
class GlobalMaxPooling2D(GlobalPooling):
    """The maximum of `(batch, height, width, channels)` over all pixels, giving `(batch, channels)`."""

    rank, _takes_maximum = 2, True


@catalog.add()
class GlobalMaxPooling3D(GlobalPooling):
    """The maximum of `(batch, depth, height, width, channels)` over all voxels, giving `(batch, channels)`."""

    rank, _takes_maximum = 3, True
