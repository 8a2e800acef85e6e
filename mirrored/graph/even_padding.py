"""Convolutions that pad one side more than the other, as a `pad` and a convolution that does not.

cuDNN accepts uneven padding, but some of its kernels then return a wrong filter gradient, with no error.
"""

from collections.abc import Callable, Sequence

from mirrored.graph.products import conv, conv_filter_grad, conv_input_grad
from mirrored.graph.shapes import pad, slice_
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.window import Window


def is_uneven(node: Node) -> bool:
    return node.attrs["window"].before != node.attrs["window"].after


def _even(window: Window) -> Window:
    """The same window over an image that has the excess padding in it."""
    shared = min(window.before[0], window.after[0]), min(window.before[1], window.after[1])
    image = window.padded[0] - 2 * shared[0], window.padded[1] - 2 * shared[1]
    return Window(image, window.size, window.strides, window.dilation, shared, shared)


def _original(batch: int, channels: int, window: Window) -> list[range]:
    """Where the original image lies in that one."""
    starts = (before - shared for before, shared in zip(window.before, _even(window).before, strict=True))
    rows, columns = (range(start, start + size) for start, size in zip(starts, window.image, strict=True))
    return [range(batch), rows, columns, range(channels)]


def _padded(x: Tensor, window: Window) -> Tensor:
    return pad(x, (len(x), *_even(window).image, x.shape[3]), _original(len(x), x.shape[3], window))


def _input_grad(dy: Tensor, filters: Tensor, window: Window, groups: int) -> Sequence[Tensor]:
    dx = conv_input_grad(dy, filters, _even(window), groups)
    return [slice_(dx, _original(len(dx), dx.shape[3], window))]


EXPANSIONS: dict[str, Callable[..., Sequence[Tensor]]] = {
    "conv": lambda x, filters, window, groups: [conv(_padded(x, window), filters, _even(window), groups)],
    "conv_input_grad": _input_grad,
    "conv_filter_grad": lambda x, dy, window, groups: [conv_filter_grad(_padded(x, window), dy, _even(window), groups)],
}
