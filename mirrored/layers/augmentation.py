"""Layers that change images at random in training. They are traced like any other, so they run on the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored import ops, random
from mirrored.graph.indexing import take
from mirrored.graph.normalization import widen
from mirrored.graph.tensor import Tensor
from mirrored.layers.images import ImageLayer
from mirrored.layers.layer import catalog
from mirrored.ops.checks import keyword, positive
from mirrored.ops.image.warping import pixel_grid, sample

Factor = float | Sequence[float]


def _bounds(name: str, factor: Any, least: float = -1) -> tuple[float, float]:
    """The lower and upper bound of a random factor. A single number `x` means `(-x, x)`."""
    ends = factor if isinstance(factor, list | tuple) else [factor]
    if len(ends) not in (1, 2) or not all(
        isinstance(x, int | float | np.number) and least <= float(x) <= 1 for x in ends
    ):
        raise ValueError(f"`{name}` must be a number from {least} to 1, or a pair of them, but got {factor!r}.")
    return (min(ends), max(ends)) if len(ends) == 2 else (-abs(ends[0]), abs(ends[0]))


def _value_range(ends: Any) -> tuple[float, float]:
    if not isinstance(ends, list | tuple) or len(ends) != 2:
        raise ValueError(f"`value_range` must be the least and the greatest pixel value, but got {ends!r}.")
    return min(ends), max(ends)


class Augmentation(ImageLayer):
    """Base of the random image layers. As in Keras, they act unless `training` is false, as it is in `predict`."""

    def __init__(self, seed: int | None = None, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.seed, self.generator = seed, random.SeedGenerator(seed)

    def _draw(self, images: Tensor, low: float, high: float, rank: int = 4) -> Tensor:
        """A uniform random number for each image, in a tensor of `rank` axes."""
        return random.uniform((len(images), *[1] * (rank - 1)), low, high, seed=self.generator)

    def _augment(self, images: Tensor) -> Tensor:
        """Transform a channels-last batch."""
        raise NotImplementedError

    def call(self, inputs: Tensor, training: bool = True) -> Tensor:
        if training:
            batch = self._in_format(self._augment, inputs if inputs.ndim == 4 else inputs[None])
            inputs = batch if inputs.ndim == 4 else batch[0]
        return ops.cast(inputs, self.compute_dtype)


@catalog.add()
class RandomFlip(Augmentation):
    """In training, flips each image with probability 0.5 along each axis that `mode` names.

    `mode` is "horizontal", "vertical" or "horizontal_and_vertical".
    """

    def __init__(self, mode: str = "horizontal_and_vertical", *args: Any, **kwargs: Any) -> None:
        """The other arguments are `seed` and `data_format`."""
        super().__init__(*args, **kwargs)
        self.mode = keyword("mode", mode, ("horizontal", "vertical", "horizontal_and_vertical"))

    def _augment(self, images: Tensor) -> Tensor:
        for direction, axis in (("horizontal", 2), ("vertical", 1)):
            if direction in self.mode:
                images = ops.where(self._draw(images, 0, 1) < 0.5, ops.flip(images, axis), images)
        return images


@catalog.add()
class RandomCrop(Augmentation):
    """In training, crops a batch of images to `height` by `width`, all at the same random position.

    Outside training, or if the images are too small, it resizes their largest central crop of that aspect ratio.
    """

    def __init__(self, height: int, width: int, *args: Any, **kwargs: Any) -> None:
        """The other arguments are `seed` and `data_format`."""
        super().__init__(*args, **kwargs)
        self.height, self.width = positive("height", height), positive("width", width)

    def _augment(self, images: Tensor) -> Tensor:
        for axis, size in ((1, self.height), (2, self.width)):
            start = random.randint((), 0, images.shape[axis] - size + 1, seed=self.generator)
            images = take(images, start + ops.arange(size), axis, checked=True)
        return images

    def call(self, inputs: Tensor, training: bool = True) -> Tensor:
        height, width = inputs.shape[-2:] if self.data_format == "channels_first" else inputs.shape[-3:-1]
        if training and height >= self.height and width >= self.width:
            return super().call(inputs)
        y = ops.image.resize(inputs, (self.height, self.width), crop_to_aspect_ratio=True, data_format=self.data_format)
        return ops.cast(y, self.compute_dtype)


class Warp(Augmentation):
    """Base of the geometric transforms, which resample each image. `fill_mode` says what lies beyond the edges."""

    def __init__(
        self,
        fill_mode: str = "reflect",
        interpolation: str = "bilinear",
        seed: int | None = None,
        fill_value: float = 0.0,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, data_format, **kwargs)
        self.fill_mode = keyword("fill_mode", fill_mode, ("reflect", "wrap", "constant", "nearest"))
        self.interpolation = keyword("interpolation", interpolation, ("nearest", "bilinear"))
        self.fill_value = fill_value

    def _sources(self, images: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The input coordinates for the output pixels at `y` and `x`, all relative to the image's centre."""
        raise NotImplementedError

    def _augment(self, images: Tensor) -> Tensor:
        (rows, columns), (down, across) = pixel_grid(images), ((size - 1) / 2 for size in images.shape[1:3])
        y, x = self._sources(images, rows - down, columns - across)
        return sample(images, y + down, x + across, self.interpolation, self.fill_mode, self.fill_value)


@catalog.add()
class RandomTranslation(Warp):
    """In training, shifts each image down and to the right by random fractions of its height and width.

    Each factor is a range `(low, high)`, or a number `x` for `(-x, x)`. `fill_mode` is "reflect", "wrap", "nearest" or
    "constant" (`fill_value`), and `interpolation` is "bilinear" or "nearest".
    """

    def __init__(self, height_factor: Factor, width_factor: Factor, *args: Any, **kwargs: Any) -> None:
        """The other arguments are `fill_mode`, `interpolation`, `seed`, `fill_value` and `data_format`."""
        super().__init__(*args, **kwargs)
        self.height_factor, self.width_factor = height_factor, width_factor
        self._down, self._across = _bounds("height_factor", height_factor), _bounds("width_factor", width_factor)

    def _sources(self, images: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        down, across = self._draw(images, *self._down, rank=3), self._draw(images, *self._across, rank=3)
        return y - down * images.shape[1], x - across * images.shape[2]


@catalog.add()
class RandomRotation(Warp):
    """In training, rotates each image anticlockwise by a random fraction of a full turn.

    `factor` is a range `(low, high)`, or a number `x` for `(-x, x)`. The other arguments are as in `RandomTranslation`.
    """

    def __init__(self, factor: Factor, *args: Any, **kwargs: Any) -> None:
        """The other arguments are `fill_mode`, `interpolation`, `seed`, `fill_value` and `data_format`."""
        super().__init__(*args, **kwargs)
        self.factor = _bounds("factor", factor)

    def _sources(self, images: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        angle = self._draw(images, *self.factor, rank=3) * (2 * math.pi)
        return ops.sin(angle) * x + ops.cos(angle) * y, ops.cos(angle) * x - ops.sin(angle) * y


@catalog.add()
class RandomZoom(Warp):
    """In training, zooms each image out by a random fraction, or in if that is negative.

    Without `width_factor`, the aspect ratio is kept. The factors and other arguments are as in `RandomTranslation`.
    """

    def __init__(self, height_factor: Factor, width_factor: Factor | None = None, *args: Any, **kwargs: Any) -> None:
        """The other arguments are `fill_mode`, `interpolation`, `seed`, `fill_value` and `data_format`."""
        super().__init__(*args, **kwargs)
        self.height_factor, self.width_factor = height_factor, width_factor
        self._down = _bounds("height_factor", height_factor)
        self._across = None if width_factor is None else _bounds("width_factor", width_factor)

    def _sources(self, images: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        down = self._draw(images, *self._down, rank=3)
        across = down if self._across is None else self._draw(images, *self._across, rank=3)
        return y * (1 + down), x * (1 + across)


@catalog.add()
class RandomContrast(Augmentation):
    """In training, scales each channel about its mean by a random gain from 1 - `factor` to 1 + `factor`.

    A pair `(a, b)` means from 1 - a to 1 + b. The result is clipped to `value_range`.
    """

    def __init__(
        self, factor: Factor, value_range: Sequence[float] = (0, 255), seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(seed, **kwargs)
        less, more = _bounds("factor", factor, least=0)
        self.factor, self.value_range = (abs(less), more), _value_range(value_range)

    def _augment(self, images: Tensor) -> Tensor:
        mean = ops.mean(widen(images), (1, 2), keepdims=True)
        gain = self._draw(images, 1 - self.factor[0], 1 + self.factor[1])
        return ops.clip((widen(images) - mean) * gain + mean, *self.value_range)


@catalog.add()
class RandomBrightness(Augmentation):
    """In training, adds a random fraction of `value_range` to each image, and clips the result to that range.

    `factor` is a range `(low, high)`, or a number `x` for `(-x, x)`.
    """

    def __init__(
        self, factor: Factor, value_range: Sequence[float] = (0, 255), seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(seed, **kwargs)
        self.factor, self.value_range = _bounds("factor", factor), _value_range(value_range)

    def _augment(self, images: Tensor) -> Tensor:
        low, high = self.value_range
        return ops.clip(widen(images) + self._draw(images, *self.factor) * (high - low), low, high)
