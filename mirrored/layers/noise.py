"""Dropout and noise layers. They act only in training, and otherwise return their input."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from mirrored import ops, random
from mirrored.graph.normalization import widen
from mirrored.graph.tensor import Tensor
from mirrored.layers.input_spec import InputSpec
from mirrored.layers.layer import Layer, catalog
from mirrored.ops import data_formats
from mirrored.ops.checks import fraction, non_negative

_SELU_FLOOR = -1.7580993408473766


@catalog.add()
class Dropout(Layer):
    """In training, zeroes each element with probability `rate`, and scales the others by `1 / (1 - rate)`.

    The mask is shared along axes where `noise_shape` has a 1. None there stands for the input's size.
    """

    supports_masking = True

    def __init__(
        self,
        rate: float,
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.rate, self.noise_shape, self.seed = fraction("rate", rate), noise_shape, seed
        self.seed_generator = random.SeedGenerator(seed)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not (training and self.rate):
            return inputs
        return random.dropout(inputs, self.rate, self.noise_shape, seed=self.seed_generator)


class SpatialDropout(Dropout):
    """Base of the layers that drop whole channels, with one draw for all `rank` spatial axes."""

    rank: ClassVar[int]
    _not_in_config = ("noise_shape",)

    def __init__(self, rate: float, seed: int | None = None, name: str | None = None, **kwargs: Any) -> None:
        kwargs.pop("noise_shape", None)  # Keras 2 wrote it, and set it by itself too
        super().__init__(rate, (None, *[1] * self.rank, None), seed, name=name, **kwargs)
        self.input_spec = InputSpec(ndim=self.rank + 2)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, without `trainable`, which Keras refuses for this layer."""
        return {key: value for key, value in super().get_config().items() if key != "trainable"}


@catalog.add()
class SpatialDropout1D(SpatialDropout):
    """Drops whole channels of `(batch, steps, channels)`."""

    rank = 1


class ImageDropout(SpatialDropout):
    """A `SpatialDropout` that takes a `data_format`."""

    def __init__(self, rate: float, data_format: str | None = None, *args: Any, **kwargs: Any) -> None:
        """The other arguments are `seed` and `name`."""
        super().__init__(rate, *args, **kwargs)
        self.data_format = data_formats.standardize(data_format)
        if self.data_format == "channels_first":
            self.noise_shape = (None, None, *[1] * self.rank)


@catalog.add()
class SpatialDropout2D(ImageDropout):
    """Drops whole channels of `(batch, height, width, channels)`."""

    rank = 2


@catalog.add()
class SpatialDropout3D(ImageDropout):
    """Drops whole channels of `(batch, depth, height, width, channels)`."""

    rank = 3


@catalog.add()
class AlphaDropout(Dropout):
    """Dropout for networks with "selu" activations: it preserves a mean of 0 and a variance of 1."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not (training and self.rate):
            return inputs
        kept = super().call(ops.ones_like(inputs, "float32"), training) > 0
        gain = ((1 - self.rate) * (1 + self.rate * _SELU_FLOOR**2)) ** -0.5 if self.rate < 1 else 0
        y = (ops.where(kept, widen(inputs), _SELU_FLOOR) - _SELU_FLOOR * self.rate) * gain
        return ops.cast(y, self.compute_dtype)


@catalog.add()
class GaussianNoise(Layer):
    """In training, adds normal noise with a mean of 0 and a standard deviation of `stddev`."""

    supports_masking = True

    def __init__(self, stddev: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stddev, self.seed = non_negative("stddev", stddev), seed
        self.seed_generator = random.SeedGenerator(seed)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not (training and self.stddev):
            return inputs
        return inputs + random.normal(inputs.shape, 0.0, self.stddev, self.compute_dtype, self.seed_generator)


@catalog.add()
class GaussianDropout(Layer):
    """In training, multiplies by normal noise with a mean of 1 and a variance of `rate / (1 - rate)`."""

    supports_masking = True

    def __init__(self, rate: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate, self.seed = fraction("rate", rate), seed
        if self.rate == 1:
            raise ValueError("GaussianDropout's `rate` must be less than 1, where the noise would be infinite.")
        self.seed_generator = random.SeedGenerator(seed)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not (training and self.rate):
            return inputs
        stddev = math.sqrt(self.rate / (1 - self.rate))
        return inputs * random.normal(inputs.shape, 1.0, stddev, self.compute_dtype, self.seed_generator)
