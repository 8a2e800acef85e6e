"""Layers that rearrange each sample."""

import math
from collections.abc import Sequence
from typing import Any

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.layers.input_spec import InputSpec
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.symbolic import PartialShape, is_shape
from mirrored.ops import data_formats
from mirrored.ops.checks import positive


@catalog.add()
class Flatten(Layer):
    """Flattens each sample to a vector, in channels-last order whatever the `data_format`."""

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = data_formats.standardize(data_format)
        self.input_spec = InputSpec(min_ndim=1)

    def call(self, inputs: Tensor) -> Tensor:
        x = data_formats.to_channels_last(inputs, self.data_format) if inputs.ndim > 2 else inputs
        return ops.reshape(x, (len(x), math.prod(x.shape[1:])))


@catalog.add()
class Reshape(Layer):
    """Gives each sample `target_shape`, in which one size may be -1."""

    def __init__(self, target_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not is_shape(target_shape) or None in target_shape or list(target_shape).count(-1) > 1:
            raise ValueError(f"`target_shape` must be a tuple of sizes, one -1 at most, but got {target_shape!r}.")
        self.target_shape = tuple(map(int, target_shape))

    def call(self, inputs: Tensor) -> Tensor:
        return ops.reshape(inputs, (len(inputs), *self.target_shape))

    def compute_output_shape(self, input_shape: PartialShape, *other_shapes: Any) -> Any:
        if None not in input_shape[1:]:
            return super().compute_output_shape(input_shape)
        return (input_shape[0], *(None if size == -1 else size for size in self.target_shape))


@catalog.add()
class Permute(Layer):
    """Puts the axes of each sample in the order `dims`, which counts them from 1."""

    def __init__(self, dims: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not is_shape(dims) or set(dims) != set(range(1, len(dims) + 1)):
            raise ValueError(f"`dims` must hold each axis once, counting from 1, like (2, 1), but got {dims!r}.")
        self.dims = tuple(map(int, dims))
        self.input_spec = InputSpec(ndim=len(dims) + 1)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.transpose(inputs, (0, *self.dims))


@catalog.add()
class RepeatVector(Layer):
    """Repeats `(batch, features)` inputs `n` times, giving `(batch, n, features)`."""

    def __init__(self, n: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.n = positive("n", n)
        self.input_spec = InputSpec(ndim=2)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.broadcast_to(ops.expand_dims(inputs, 1), (len(inputs), self.n, inputs.shape[1]))
