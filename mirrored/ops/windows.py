"""Convolutions and pools over sequences, images and volumes: (batch, 1 to 3 spatial axes, channels).

With `data_format="channels_first"` the channels follow the batch. Kernels have Keras's layouts in either case.
A sequence is treated as an image of one row.
"""

from typing import Any

from mirrored.graph import convolution, pooling
from mirrored.graph.elementwise import promote
from mirrored.graph.shapes import reshape, transpose
from mirrored.graph.tensor import Tensor
from mirrored.graph.window import Sizes, Window
from mirrored.ops.core import to_ints
from mirrored.ops.data_formats import channel_axis, from_channels_last, to_channels_last
from mirrored.ops.dispatch import operation


def _image(x: Tensor, data_format: str | None) -> Tensor:
    """`x` in the primitives' layout: two or three spatial axes, with the channels last."""
    if x.ndim not in (3, 4, 5):
        raise ValueError(
            f"Convolutions and pools take a batch axis, 1 to 3 spatial axes and channels, but got shape {x.shape}."
        )
    x = to_channels_last(x, data_format)
    return x if x.ndim > 3 else reshape(x, (len(x), 1, *x.shape[1:]))


def _like(image: Tensor, x: Tensor, data_format: str | None) -> Tensor:
    return from_channels_last(image if x.ndim > 3 else reshape(image, (len(image), *image.shape[2:])), data_format)


def _extent(image: Tensor) -> Sizes:
    return image.shape[1:-1]


def _sizes(value: Any, x: Tensor, name: str, least: int = 1) -> Sizes:
    """A setting for each spatial axis of `_image(x)`, from one number or one for each spatial axis of `x`."""
    numbers, rank = to_ints(value), x.ndim - 2
    if len(numbers) not in (1, rank) or min(numbers) < least:
        raise ValueError(f"{name} needs {rank} integers of {least} or more, or just one, not {value}.")
    return (least, *numbers) if rank == 1 else numbers * (rank // len(numbers))


def _filters(kernel: Tensor, x: Tensor) -> Tensor:
    """The kernel in the primitives' layout, with its last axis first."""
    if kernel.ndim != x.ndim:
        raise ValueError(f"Inputs of shape {x.shape} need a kernel of as many axes, but got {kernel.shape}.")
    kernel = kernel if kernel.ndim > 3 else reshape(kernel, (1, *kernel.shape))
    return transpose(kernel, (-1, *range(kernel.ndim - 1)))


@operation
def conv(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    """Convolve `(batch, *spatial, in)` inputs with a `(*window, in / groups, out)` kernel, over 1 to 3 axes.

    The kernel's shape sets the number of groups. `padding` is "valid", "same" or "causal".
    """
    x, kernel = promote(inputs, kernel, at_least="float32")
    image, filters = _image(x, data_format), _filters(kernel, x)
    groups, rest = divmod(image.shape[-1], kernel.shape[-2])
    if rest or kernel.shape[-1] % groups:
        raise ValueError(f"A kernel of shape {kernel.shape} does not fit inputs with {image.shape[-1]} channels.")
    steps, dilation = _sizes(strides, x, "strides"), _sizes(dilation_rate, x, "dilation_rate")
    window = Window.over(_extent(image), _extent(filters), steps, padding.lower(), dilation)
    return _like(convolution.conv(image, filters, window, groups), x, data_format)


@operation
def depthwise_conv(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    """Convolve each channel separately with a `(*window, in, multiplier)` kernel, giving `in * multiplier` channels."""
    x, kernel = promote(inputs, kernel)
    if kernel.shape[-2:-1] != (x.shape[channel_axis(data_format)],):
        raise ValueError(f"A depthwise kernel of shape {kernel.shape} does not fit inputs of shape {x.shape}.")
    return conv(x, reshape(kernel, (*kernel.shape[:-2], 1, -1)), strides, padding, data_format, dilation_rate)


@operation
def separable_conv(
    inputs: Any,
    depthwise_kernel: Any,
    pointwise_kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    """`depthwise_conv`, and then a 1x1 `conv` that mixes the channels."""
    spatial = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(spatial, pointwise_kernel, data_format=data_format)


@operation
def conv_transpose(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    output_padding: Any = None,
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    """The transposed convolution, which upsamples by `strides`, with a `(*window, out, in)` kernel.

    It is the gradient of `conv` with respect to its input. `output_padding` lengthens the end of each spatial axis.
    """
    x, kernel = promote(inputs, kernel, at_least="float32")
    image, filters = _image(x, data_format), _filters(kernel, x)
    if kernel.shape[-1] != image.shape[-1]:
        raise ValueError(f"A kernel of shape {kernel.shape} does not fit inputs with {image.shape[-1]} channels.")
    steps, dilation = _sizes(strides, x, "strides"), _sizes(dilation_rate, x, "dilation_rate")
    extra = [None] * len(steps) if output_padding is None else _sizes(output_padding, x, "output_padding", least=0)
    axes = zip(_extent(image), _extent(filters), steps, dilation, extra, strict=True)
    result, before, after = zip(*(_undone(*axis, padding.lower()) for axis in axes), strict=True)
    window = Window(result, _extent(filters), steps, dilation, before, after)
    return _like(convolution.conv_input_grad(image, filters, window), x, data_format)


def _undone(
    length: int, size: int, stride: int, dilation: int, extra: int | None, padding: str
) -> tuple[int, int, int]:
    """Along one axis, the input length and the two paddings of a convolution whose output has `length`."""
    if padding not in ("valid", "same"):
        raise ValueError(f"padding must be 'valid' or 'same', but got {padding!r}.")
    if extra is not None and extra >= stride:
        raise ValueError(f"output_padding must be less than the stride {stride}, but got {extra}.")
    span, last = (size - 1) * dilation + 1, (length - 1) * stride
    if padding == "valid":
        return last + (max(span, stride) if extra is None else span + extra), 0, 0
    result = last + (stride if extra is None else span % 2 + extra)
    cut = max(last + span - result, 0)
    return result, cut // 2, cut - cut // 2


def _pooling(image: Tensor, x: Tensor, pool_size: Any, strides: Any, padding: str) -> Window:
    size = _sizes(pool_size, x, "pool_size")
    steps = size if strides is None else _sizes(strides, x, "strides")
    return Window.over(_extent(image), size, steps, padding.lower())


@operation
def max_pool(
    inputs: Any, pool_size: Any, strides: Any = None, padding: str = "valid", data_format: str | None = None
) -> Tensor:
    """The maximum of each window of `pool_size`, over 1 to 3 spatial axes. `strides` defaults to `pool_size`."""
    (x,) = promote(inputs, at_least="float32")
    image = _image(x, data_format)
    return _like(pooling.max_pool(image, _pooling(image, x, pool_size, strides, padding)), x, data_format)


@operation
def average_pool(
    inputs: Any, pool_size: Any, strides: Any = None, padding: str = "valid", data_format: str | None = None
) -> Tensor:
    """The mean of each window of `pool_size`, not counting padding. `strides` defaults to `pool_size`."""
    (x,) = promote(inputs, at_least="float32")
    image = _image(x, data_format)
    return _like(pooling.average_pool(image, _pooling(image, x, pool_size, strides, padding)), x, data_format)
