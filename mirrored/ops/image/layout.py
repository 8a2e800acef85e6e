"""What the ops on images share. Inside them, the channels come last."""

from collections.abc import Callable, Sequence
from typing import Any

from mirrored.graph import indexing
from mirrored.graph.tables import table
from mirrored.graph.tensor import Array, Tensor
from mirrored.graph.window import Sizes
from mirrored.ops.core import to_ints, to_tensor
from mirrored.ops.data_formats import from_channels_last, to_channels_last
from mirrored.ops.shapes import pad


def as_images(images: Any, data_format: str | None) -> Tensor:
    x = to_tensor(images)
    if x.ndim not in (3, 4):
        raise ValueError(f"Images are (height, width, channels), with or without a batch, but got shape {x.shape}.")
    return to_channels_last(x, data_format, x.ndim - 3)


def in_format(images: Tensor, data_format: str | None) -> Tensor:
    return from_channels_last(images, data_format, images.ndim - 3)


def pair(name: str, value: Any) -> Sizes:
    numbers = to_ints(value)
    if len(numbers) not in (1, 2) or min(numbers) < 1:
        raise ValueError(f"`{name}` must be a positive height and width, but got {value!r}.")
    return numbers[0], numbers[-1]


def pick(x: Tensor, axis: int, shape: Sizes, indices: Callable[[], Array]) -> Tensor:
    return indexing.take(x, table(shape, "int32", indices), axis, checked=True)


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    return pad(x, [*[(0, 0)] * (x.ndim - 3), *zip(before, after, strict=True), (0, 0)], constant_values=value)
