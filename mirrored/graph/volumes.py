"""Depthwise convolutions of volumes, as a 2-D one for each plane of the filters. cuDNN has no quick kernel for them."""

from collections.abc import Iterable
from functools import reduce
from operator import add

from mirrored.graph import depthwise
from mirrored.graph.elementwise import cast
from mirrored.graph.normalization import widen
from mirrored.graph.shapes import concatenate, pad, replaced, reshape, slice_axis
from mirrored.graph.tensor import Tensor
from mirrored.graph.window import Window


def depthwise_conv(x: Tensor, filters: Tensor, window: Window) -> Tensor:
    pairs = zip(_planes_under_taps(x, window), _taps(filters), strict=True)
    total = _total(depthwise.depthwise_conv(planes, tap, window.plane) for planes, tap in pairs)
    return reshape(cast(total, x.dtype), (len(x), *window.result, len(filters)))


def depthwise_input_grad(dy: Tensor, filters: Tensor, window: Window, channels: int) -> Tensor:
    shape = (len(dy), window.result[0], *window.image[1:], channels)
    parts = (depthwise.depthwise_input_grad(_images(dy), tap, window.plane, channels) for tap in _taps(filters))
    total = _total(_placed(reshape(part, shape), _depths(window, tap), window) for tap, part in enumerate(parts))
    return cast(slice_axis(total, 1, _unpadded(window)), dy.dtype)


def depthwise_filter_grad(x: Tensor, dy: Tensor, window: Window) -> Tensor:
    parts = (
        depthwise.depthwise_filter_grad(planes, _images(dy), window.plane) for planes in _planes_under_taps(x, window)
    )
    return concatenate([reshape(part, (len(part), 1, *part.shape[1:])) for part in parts], 1)


def _total(parts: Iterable[Tensor]) -> Tensor:
    return reduce(add, map(widen, parts))


def _images(x: Tensor) -> Tensor:
    """Every plane of every volume, as one batch."""
    return reshape(x, (len(x) * x.shape[1], *x.shape[2:]))


def _taps(filters: Tensor) -> list[Tensor]:
    return [_images(slice_axis(filters, 1, range(tap, tap + 1))) for tap in range(filters.shape[1])]


def _planes_under_taps(x: Tensor, window: Window) -> list[Tensor]:
    padded = _placed(x, _unpadded(window), window)
    return [_images(slice_axis(padded, 1, _depths(window, tap))) for tap in range(window.size[0])]


def _depths(window: Window, tap: int) -> range:
    """The planes of the padded volume that this plane of the filters passes over."""
    return range(tap * window.dilation[0], window.padded[0], window.strides[0])[: window.result[0]]


def _unpadded(window: Window) -> range:
    return range(window.before[0], window.before[0] + window.image[0])


def _placed(x: Tensor, depths: range, window: Window) -> Tensor:
    """A padded volume of zeros, with the planes of `x` at those depths."""
    return pad(x, replaced(x.shape, 1, window.padded[0]), [range(len(x)), depths, *map(range, x.shape[2:])])
