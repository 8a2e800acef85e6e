"""Layers that bring images to one size."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from mirrored import ops
from mirrored.graph import dtypes
from mirrored.graph.tensor import Tensor
from mirrored.layers.arguments import Arguments
from mirrored.layers.input_spec import InputSpec
from mirrored.layers.layer import Layer, catalog
from mirrored.ops import data_formats
from mirrored.ops.checks import keyword, positive
from mirrored.ops.image.resizing import INTERPOLATIONS, crop_center


class ImageLayer(Layer):
    """Base of the layers that take `(batch, height, width, channels)` or one image, in either `data_format`.

    Inputs are not autocast, so only the result is rounded to half precision.
    """

    _unsupported: ClassVar = {"bounding_box_format": (None,)}

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False
        self.data_format = data_formats.standardize(data_format)
        self.input_spec = InputSpec(min_ndim=3, max_ndim=4)

    def _prepare(self, arguments: Arguments) -> None:
        if isinstance(arguments.first, dict):
            raise ValueError("expected images, not a dict. To move masks with them, concatenate them as channels.")
        super()._prepare(arguments)

    def _in_format(self, transform: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Apply a function that takes the channels last."""
        y = transform(data_formats.to_channels_last(images, self.data_format, images.ndim - 3))
        return data_formats.from_channels_last(y, self.data_format, images.ndim - 3)


@catalog.add()
class Resizing(ImageLayer):
    """Resizes images to `height` by `width`, with the options of `ops.image.resize`. Integers stay integers."""

    def __init__(
        self,
        height: int,
        width: int,
        interpolation: str = "bilinear",
        crop_to_aspect_ratio: bool = False,
        pad_to_aspect_ratio: bool = False,
        fill_mode: str = "constant",
        fill_value: float = 0.0,
        antialias: bool = False,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, **kwargs)
        self.height, self.width = positive("height", height), positive("width", width)
        self.interpolation, self.antialias = keyword("interpolation", interpolation, INTERPOLATIONS), antialias
        self.crop_to_aspect_ratio, self.pad_to_aspect_ratio = crop_to_aspect_ratio, pad_to_aspect_ratio
        self.fill_mode, self.fill_value = keyword("fill_mode", fill_mode, ["constant"]), fill_value

    def call(self, inputs: Tensor) -> Tensor:
        fitting = self.crop_to_aspect_ratio, self.pad_to_aspect_ratio, self.fill_mode, self.fill_value
        size = self.height, self.width
        y = ops.image.resize(inputs, size, self.interpolation, self.antialias, *fitting, self.data_format)
        if dtypes.is_float(inputs.dtype) or inputs.dtype == "bool":
            return ops.cast(y, self.compute_dtype)
        return ops.cast(ops.clip(ops.round(y), np.iinfo(inputs.dtype).min, np.iinfo(inputs.dtype).max), inputs.dtype)


@catalog.add()
class CenterCrop(ImageLayer):
    """Crops the central `height` by `width` of each image.

    If an image is too small, it enlarges the largest central crop of that aspect ratio.
    """

    def __init__(self, height: int, width: int, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.height, self.width = positive("height", height), positive("width", width)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.cast(self._in_format(self._crop, inputs), self.compute_dtype)

    def _crop(self, images: Tensor) -> Tensor:
        if images.shape[-3] >= self.height and images.shape[-2] >= self.width:
            return crop_center(images, self.height, self.width)
        return ops.image.resize(
            images, (self.height, self.width), crop_to_aspect_ratio=True, data_format="channels_last"
        )
