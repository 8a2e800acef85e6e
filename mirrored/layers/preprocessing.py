"""Scaling features by the statistics of a data set."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored import config, ops
from mirrored.graph import dtypes
from mirrored.graph.shapes import axes_of
from mirrored.graph.tensor import Tensor
from mirrored.layers.adapting import pieces
from mirrored.layers.context import blaming
from mirrored.layers.input_spec import InputSpec, known_size
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.symbolic import PartialShape
from mirrored.serialization import serialize


@catalog.add()
class Normalization(Layer):
    """Standardizes features as `(x - mean) / sqrt(variance)`, or with `invert` undoes that.

    Pass `mean` and `variance`, or call `adapt` to measure them. Each index along `axis` has its own; with `axis=None`,
    one pair serves for all.
    """

    supports_masking = True
    _not_in_config = ("mean", "variance")

    def __init__(
        self,
        axis: int | Sequence[int] | None = -1,
        mean: Any = None,
        variance: Any = None,
        invert: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if (mean is None) != (variance is None):
            raise ValueError("Normalization needs both `mean` and `variance`, or neither and a call to `adapt`.")
        self.autocast = False
        self.axis = () if axis is None else tuple(axis) if isinstance(axis, Sequence) else (axis,)
        self.input_mean, self.input_variance = (None if x is None else np.array(x) for x in (mean, variance))
        self.invert = invert

    def build(self, input_shape: PartialShape) -> None:
        rank = len(input_shape)
        self._sizes = {axis - rank: known_size(input_shape, axis) for axis in axes_of(self.axis, rank)}
        self._spread_shape = tuple(self._sizes.get(axis, 1) for axis in range(-rank, 0))
        shape = tuple(self._sizes.values())
        if self.input_mean is None:
            self.adapt_mean = self.add_weight(shape, "zeros", trainable=False, autocast=False, name="mean")
            self.adapt_variance = self.add_weight(shape, "ones", trainable=False, autocast=False, name="variance")
            self.count = self.add_weight(
                (), "zeros", "int64", trainable=False, name="count"
            )  # unused, but Keras's files have it
        for given in (x.shape for x in (self.input_mean, self.input_variance) if x is not None):
            if len(given) > len(shape) or any(a not in (1, b) for a, b in zip(given[::-1], shape[::-1], strict=False)):
                raise ValueError(f"`mean` and `variance` must broadcast to {shape}, but one has shape {given}.")
        self.input_spec = InputSpec(min_ndim=-min(self._sizes, default=0), axes=dict(self._sizes))

    def _spread(self, values: Any) -> Tensor:
        wide = ops.cast(values, dtypes.widened(self.compute_dtype))
        return ops.reshape(ops.broadcast_to(wide, tuple(self._sizes.values())), self._spread_shape)

    @property
    def mean(self) -> Tensor:
        """The given or adapted mean, shaped to broadcast against the inputs."""
        return self._spread(self.adapt_mean if self.input_mean is None else self.input_mean)

    @property
    def variance(self) -> Tensor:
        """The given or adapted variance, shaped to broadcast against the inputs."""
        return self._spread(self.adapt_variance if self.input_mean is None else self.input_variance)

    @np.errstate(invalid="ignore", over="ignore")
    def adapt(self, data: Any) -> None:
        """Measure the statistics of an array or a table, or of the inputs in an iterable of batches."""
        if self.input_mean is not None:
            raise ValueError(f"Layer {self.name!r} was given `mean` and `variance`. Leave them out to `adapt` it.")
        count, mean, squares = 0, np.zeros(()), np.zeros(())
        for batch in pieces(data, "float64"):
            with blaming(self, batch):
                self.build((None, *batch.shape[1:]))
                self.input_spec.check(batch)
            axes = tuple(axis for axis in range(-batch.ndim, 0) if axis not in self._sizes)
            added, gap = math.prod(batch.shape[axis] for axis in axes), batch.mean(axes) - mean
            squares = squares + added * (batch.var(axes) + gap**2 * count / (count + added))
            count += added
            mean = mean + gap * added / count
        if not count:
            raise ValueError(f"Layer {self.name!r} cannot `adapt` to data with no rows.")
        if not (squares / count <= np.finfo(self.adapt_variance.dtype).max).all():
            raise ValueError(f"Layer {self.name!r} cannot `adapt` to data that hold NaN, infinity or huge numbers.")
        self.adapt_mean.assign(mean)
        self.adapt_variance.assign(squares / count)

    def call(self, inputs: Tensor) -> Tensor:
        x, spread = ops.cast(inputs, self.mean.dtype), ops.maximum(ops.sqrt(self.variance), config.epsilon())
        return ops.cast(x * spread + self.mean if self.invert else (x - self.mean) / spread, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | serialize({"mean": self.input_mean, "variance": self.input_variance})
