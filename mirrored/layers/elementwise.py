"""Layers that keep their input's shape."""

from collections.abc import Sequence
from typing import Any

from mirrored import activations, ops, regularizers
from mirrored.graph import dtypes
from mirrored.graph.normalization import widen
from mirrored.graph.shapes import axes_of
from mirrored.graph.tensor import Tensor
from mirrored.layers.dense import ActivationAttribute
from mirrored.layers.input_spec import InputSpec, known_size
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.masks import aligned
from mirrored.layers.symbolic import PartialShape
from mirrored.ops.checks import non_negative


@catalog.add()
class Activation(Layer):
    """Applies a function, or the one of that name in `mirrored.activations`."""

    activation = ActivationAttribute()
    supports_masking = True

    def __init__(self, activation: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activation

    def call(self, inputs: Tensor) -> Tensor:
        return self.activation(inputs)


@catalog.add()
class ReLU(Layer):
    """`x` above `threshold`, capped at `max_value`, and `negative_slope * (x - threshold)` below."""

    supports_masking = True

    def __init__(
        self,
        max_value: float | None = None,
        negative_slope: float = 0.0,
        threshold: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        options = {"max_value": max_value or 0, "negative_slope": negative_slope, "threshold": threshold}
        for name, value in options.items():
            if value is None or value < 0:
                raise ValueError(f"ReLU's `{name}` must be 0 or more, but got {value!r}.")
        self.max_value, self.negative_slope, self.threshold = max_value, negative_slope, threshold

    def call(self, inputs: Tensor) -> Tensor:
        return activations.relu(inputs, self.negative_slope, self.max_value, self.threshold)


@catalog.add()
class LeakyReLU(Layer):
    """`x` above zero, and `negative_slope * x` below."""

    supports_masking = True

    def __init__(self, negative_slope: float = 0.3, **kwargs: Any) -> None:
        negative_slope = kwargs.pop("alpha", negative_slope)  # its name in Keras 2
        super().__init__(**kwargs)
        self.negative_slope = non_negative("negative_slope", negative_slope)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.leaky_relu(inputs, self.negative_slope)


@catalog.add()
class PReLU(Layer):
    """A leaky ReLU that learns a slope `alpha` for each feature, or one for all along `shared_axes`."""

    supports_masking = True

    def __init__(
        self,
        alpha_initializer: Any = "zeros",
        alpha_regularizer: Any = None,
        alpha_constraint: Any = None,
        shared_axes: int | Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._configure("alpha", alpha_initializer, alpha_regularizer, alpha_constraint)
        self.shared_axes = [shared_axes] if isinstance(shared_axes, int) else shared_axes

    def build(self, input_shape: PartialShape) -> None:
        rank = len(input_shape)
        shared = axes_of(self.shared_axes or (), rank)
        sizes = {axis: known_size(input_shape, axis) for axis in range(1, rank) if axis not in shared}
        self.alpha = self._add_configured("alpha", [sizes.get(axis, 1) for axis in range(1, rank)])
        self.input_spec = InputSpec(ndim=rank, axes=dict(sizes))

    def call(self, inputs: Tensor) -> Tensor:
        return ops.relu(inputs) - self.alpha * ops.relu(-inputs)


@catalog.add()
class ELU(Layer):
    """`x` above zero, and `alpha * (exp(x) - 1)` below."""

    supports_masking = True

    def __init__(self, alpha: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = alpha

    def call(self, inputs: Tensor) -> Tensor:
        return ops.elu(inputs, self.alpha)


@catalog.add()
class Softmax(Layer):
    """Probabilities along `axis`. They are zero wherever `mask` is false."""

    supports_masking = True

    def __init__(self, axis: int | Sequence[int] = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return ops.softmax(inputs, self.axis)
        # The input's own mask covers its leading axes. A mask that was passed in broadcasts from the last axis.
        kept = aligned(mask, inputs) if mask is inputs.mask else ops.cast(mask, "bool")
        probabilities = ops.softmax(ops.where(kept, widen(inputs), -1e30), self.axis)
        return ops.cast(ops.where(kept, probabilities, 0), self.compute_dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return inputs.mask


@catalog.add()
class Rescaling(Layer):
    """`inputs * scale + offset`, computed before any rounding to half precision."""

    supports_masking = True

    def __init__(self, scale: Any, offset: Any = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False
        self.scale, self.offset = scale, offset

    def call(self, inputs: Tensor) -> Tensor:
        wide = dtypes.widened(self.compute_dtype)
        x, scale, offset = (ops.cast(value, wide) for value in (inputs, self.scale, self.offset))
        return ops.cast(x * scale + offset, self.compute_dtype)


@catalog.add()
class Identity(Layer):
    """Returns its inputs unchanged."""

    supports_masking = True

    def call(self, inputs: Any) -> Any:
        return inputs


@catalog.add()
class ActivityRegularization(Identity):
    """Returns its inputs unchanged, and adds `l1 * sum(|x|) + l2 * sum(x ** 2)`, per sample, to the loss."""

    _not_in_config = ("activity_regularizer",)

    def __init__(self, l1: float = 0.0, l2: float = 0.0, **kwargs: Any) -> None:
        super().__init__(activity_regularizer=regularizers.L1L2(l1, l2), **kwargs)
        self.l1, self.l2 = l1, l2


@catalog.add()
class Masking(Layer):
    """Masks, and sets to zero, the steps at which every feature is `mask_value`."""

    def __init__(self, mask_value: Any = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False  # rounding first could make a real step look like padding
        self.mask_value = mask_value

    def call(self, inputs: Tensor) -> Tensor:
        y = ops.where(aligned(self.compute_mask(inputs), inputs), inputs, 0)
        return ops.cast(y, self.compute_dtype) if dtypes.is_float(y.dtype) else y

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return ops.any(ops.not_equal(inputs, self.mask_value), -1)
