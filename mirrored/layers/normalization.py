"""Normalization layers. They compute their statistics in at least float32."""

from collections.abc import Sequence
from typing import Any, ClassVar

from mirrored import initializers, ops
from mirrored.graph import dtypes
from mirrored.graph.apart import keeps_apart, normalize_apart
from mirrored.graph.normalization import moments, normalize, widen
from mirrored.graph.shapes import axes_of
from mirrored.graph.tensor import Tensor, constant
from mirrored.layers.input_spec import InputSpec, known_size
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.masks import aligned
from mirrored.layers.symbolic import PartialShape
from mirrored.ops.checks import fraction, positive
from mirrored.variables import Variable, finite_statistic


def _unrounded(x: Tensor, layer: Layer) -> Tensor:
    """Skip the autocast to half precision, which could overflow the inputs or erase their differences."""
    return x if x.dtype == layer.compute_dtype else ops.cast(x, dtypes.widened(layer.compute_dtype))


class Normalizer(Layer):
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`. The optional `gamma` and `beta` span `axis`."""

    supports_masking = True

    def __init__(
        self,
        axis: int | Sequence[int] = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.autocast = False
        self.axis, self.epsilon, self.center, self.scale = axis, epsilon, center, scale
        self._configure("beta", beta_initializer, beta_regularizer, beta_constraint)
        self._configure("gamma", gamma_initializer, gamma_regularizer, gamma_constraint)

    def build(self, input_shape: PartialShape) -> None:
        rank = len(input_shape)
        sizes = {axis - rank: known_size(input_shape, axis) for axis in axes_of(self.axis, rank)}
        self._weight_shape = tuple(sizes.values())
        self._spread_shape = tuple(sizes.get(axis, 1) for axis in range(min(sizes), 0))
        self.gamma = self._add_configured("gamma", self._weight_shape, autocast=False) if self.scale else None
        self.beta = self._add_configured("beta", self._weight_shape, autocast=False) if self.center else None
        self.input_spec = InputSpec(min_ndim=-min(sizes), axes=dict(sizes))

    def _spread(self, weight: Variable | None, default: float = 0.0) -> Tensor:
        """Reshape a weight to broadcast against the inputs. None gives `default`."""
        return constant(default) if weight is None else ops.reshape(weight, self._spread_shape)

    def _normalize(self, x: Tensor, axes: int | Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        y, mean, variance = normalize(x, axes, self._spread(self.gamma, 1.0), self._spread(self.beta), self.epsilon)
        return ops.cast(y, self.compute_dtype), mean, variance


@catalog.add()
class LayerNormalization(Normalizer):
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, by each sample's own statistics over `axis`.

    `gamma` and `beta` span `axis`. `scale=False` and `center=False` leave them out.
    """

    _unsupported: ClassVar = {"rms_scaling": (False,)}

    def call(self, inputs: Tensor) -> Tensor:
        return self._normalize(_unrounded(inputs, self), self.axis)[0]


@catalog.add()
class GroupNormalization(Normalizer):
    """Normalizes each sample within each of `groups` groups of the channels on `axis`.

    The statistics also cover the spatial axes. `groups=-1` gives each channel its own, which is instance normalization.
    """

    def __init__(self, groups: int = 32, *args: Any, **kwargs: Any) -> None:
        """The other arguments are those of `LayerNormalization`."""
        super().__init__(*args, **kwargs)
        self.groups = -1 if groups == -1 else positive("groups", groups)

    def build(self, input_shape: PartialShape) -> None:
        axes = axes_of(self.axis, len(input_shape))
        if len(axes) != 1 or axes == (0,):
            raise ValueError(f"`axis` must be the one axis of the channels, but got {self.axis}.")
        self._axis, channels = axes[0], known_size(input_shape, axes[0])
        if channels % self.groups:
            raise ValueError(f"`groups` must divide the input's channels, but got {self.groups} and {channels}.")
        super().build(input_shape)
        groups = channels if self.groups == -1 else self.groups
        self._spread_shape = (groups, channels // groups, *self._spread_shape[1:])
        self.input_spec = InputSpec(ndim=len(input_shape), axes={self._axis: channels})

    def call(self, inputs: Tensor) -> Tensor:
        shape = inputs.shape[: self._axis] + self._spread_shape[:2] + inputs.shape[self._axis + 1 :]
        grouped = ops.reshape(_unrounded(inputs, self), shape)
        y = self._normalize(grouped, [axis for axis in range(1, grouped.ndim) if axis != self._axis])[0]
        return ops.reshape(y, inputs.shape)


@catalog.add()
class BatchNormalization(Normalizer):
    """Normalizes each channel on `axis`, by the batch's statistics in training and by moving averages otherwise.

    The result is `(x - mean) / sqrt(variance + epsilon) * gamma + beta`. Each training step updates the averages as
    `moving * momentum + batch * (1 - momentum)`. A frozen layer always uses them.

    `synchronized` is ignored. The statistics cover the global batch, unless the strategy has `sync_batch_norm=False`.
    """

    _unsupported: ClassVar = {"renorm": (False,), "renorm_clipping": (None,), "renorm_momentum": (0.99,)}

    def __init__(
        self,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        moving_mean_initializer: Any = "zeros",
        moving_variance_initializer: Any = "ones",
        *args: Any,
        synchronized: bool = False,
        **kwargs: Any,
    ) -> None:
        """The other arguments are the regularizers and constraints of beta and gamma."""
        super().__init__(axis, epsilon, center, scale, beta_initializer, gamma_initializer, *args, **kwargs)
        self.momentum, self.synchronized = fraction("momentum", momentum), synchronized
        self.moving_mean_initializer = initializers.get(moving_mean_initializer)
        self.moving_variance_initializer = initializers.get(moving_variance_initializer)

    def build(self, input_shape: PartialShape) -> None:
        super().build(input_shape)
        self.moving_mean, self.moving_variance = (
            self._add_configured(name, self._weight_shape, trainable=False, autocast=False)
            for name in ("moving_mean", "moving_variance")
        )

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None) -> Tensor:
        x = _unrounded(inputs, self)
        if not (training and self.trainable):
            return self._apply(x, self._spread(self.moving_mean), self._spread(self.moving_variance))
        axes = [axis for axis in range(x.ndim) if axis not in axes_of(self.axis, x.ndim)]
        if keeps_apart():  # the moving statistics are still those of the whole batch, so that the replicas stay equal
            kept = None if mask is None else aligned(mask, x)
            y = normalize_apart(x, axes, self._spread(self.gamma, 1.0), self._spread(self.beta), self.epsilon, kept)
            mean, variance = moments(x, axes) if kept is None else _masked_moments(widen(x), kept, axes)
        elif mask is None:
            y, mean, variance = self._normalize(x, axes)
        else:
            mean, variance = _masked_moments(widen(x), aligned(mask, x), axes)
            y = self._apply(x, mean, variance)
        for moving, batch in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moved = moving * self.momentum + ops.reshape(batch, moving.shape) * (1 - self.momentum)
            moving.assign(finite_statistic(moving, moved))
        return ops.cast(y, self.compute_dtype)

    def _apply(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        gain = ops.rsqrt(variance + self.epsilon) * self._spread(self.gamma, 1.0)
        return ops.cast((widen(x) - mean) * gain + self._spread(self.beta), self.compute_dtype)


def _masked_moments(x: Tensor, kept: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    def total(values: Tensor) -> Tensor:
        return ops.sum(ops.where(kept, values, 0), axes, keepdims=True)

    count = ops.maximum(total(ops.ones_like(x)), 1)
    mean = total(x) / count
    return mean, total((x - mean) ** 2) / count


@catalog.add()
class RMSNormalization(Layer):
    """`x / sqrt(mean(x ** 2) + epsilon) * scale` over `axis`."""

    def __init__(self, axis: int | Sequence[int] = -1, epsilon: float = 1e-6, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False
        self.axis, self.epsilon = axis, epsilon

    def build(self, input_shape: PartialShape) -> None:
        shape = [known_size(input_shape, axis) for axis in axes_of(self.axis, len(input_shape))]
        self.scale = self.add_weight(shape, "ones", autocast=False, name="scale")

    def call(self, inputs: Tensor) -> Tensor:
        y = ops.rms_normalization(_unrounded(inputs, self), self.scale, self.axis, self.epsilon)
        return ops.cast(y, self.compute_dtype)


@catalog.add()
class UnitNormalization(Layer):
    """Scales each sample to a Euclidean norm of 1 over `axis`."""

    supports_masking = True

    def __init__(self, axis: int | Sequence[int] = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False
        self.axis = axis

    def call(self, inputs: Tensor) -> Tensor:
        return ops.cast(ops.normalize(_unrounded(inputs, self), self.axis, epsilon=1e-12), self.compute_dtype)
