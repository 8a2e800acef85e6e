"""Convolutions and pools. ONNX has the channels first, and its runtimes cancel the transposes between layers."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from mirrored.exporting.builder import Builder, NoFormulaError
from mirrored.exporting.formulas import Series, is_constant
from mirrored.graph.tensor import Node
from mirrored.graph.window import Window


def _first(b: Builder, node: Node, x: str) -> str:
    """Move the channels from the last axis to axis 1. This also turns filters into ONNX's layout."""
    rank = node.output.ndim
    return b.transposed(x, [0, rank - 1, *range(1, rank - 1)])


def _last(b: Builder, node: Node, y: str) -> str:
    return b.transposed(y, [0, *range(2, node.output.ndim), 1])


def _axes(b: Builder, node: Node) -> Iterator[tuple[Series, int, int, int]]:
    window = node.attrs["window"]
    return zip(b.series(node.inputs[0])[1:-1], window.size, window.strides, window.dilation, strict=True)


def _has_varying_margins(b: Builder, node: Node) -> bool:
    """Whether the padding depends on the input's size, as that of a strided "same" window does."""
    is_fixed = all(is_constant(length) or 1 in (size, stride) for length, size, stride, _ in _axes(b, node))
    return node.attrs["window"].padding == "same" and not is_fixed


def _margins(b: Builder, node: Node) -> str:
    """The `pads` of a Pad node, by the rule of "same"."""
    before, after, zero = [], [], b.constant([0])
    for length, size, stride, dilation in _axes(b, node):
        # The last window starts this far from the last cell, and reaches past it by the rest of its span.
        gap = b.add("Mod", b.add("Sub", b.size(length), b.constant([1])), b.constant([stride]))
        total = b.add("Max", b.add("Sub", b.constant([(size - 1) * dilation]), gap), zero)
        before.append(b.add("Div", total, b.constant([2])))
        after.append(b.add("Sub", total, before[-1]))
    return b.joined([zero, zero, *before, zero, zero, *after])


def _slide(op_type: str, b: Builder, node: Node, x: str, *filters: str, fill: float = 0, **options: Any) -> str:
    window = node.attrs["window"]
    if _has_varying_margins(b, node):
        x = b.add("Pad", x, _margins(b, node), b.constant(fill, node.output.dtype))
    else:
        options["pads"] = [*window.before, *window.after]
    return b.add(op_type, x, *filters, kernel_shape=window.size, strides=window.strides, **options)


def _conv(b: Builder, node: Node, x: str, filters: str) -> str:
    how = {"group": node.attrs["groups"], "dilations": node.attrs["window"].dilation}
    return _last(b, node, _slide("Conv", b, node, _first(b, node, x), _first(b, node, filters), **how))


def _transposed_options(window: Window) -> dict[str, Any]:
    axes = zip(window.padded, window.result, window.size, window.strides, window.dilation, strict=True)
    extra = [
        padded - (count - 1) * stride - (size - 1) * dilation - 1 for padded, count, size, stride, dilation in axes
    ]
    pads = [*window.before, *window.after]
    return {"strides": window.strides, "dilations": window.dilation, "pads": pads, "output_padding": extra}


def _conv_transpose(b: Builder, node: Node, x: str, filters: str) -> str:
    options = list(map(_transposed_options, b.attribute(node, "window")))
    if not is_constant(options):
        raise NoFormulaError("a padding")
    y = b.add("ConvTranspose", _first(b, node, x), _first(b, node, filters), group=node.attrs["groups"], **options[0])
    return _last(b, node, y)


def _max_pool(b: Builder, node: Node, x: str) -> str:
    return _last(b, node, _slide("MaxPool", b, node, _first(b, node, x), fill=-math.inf))


def _average_pool(b: Builder, node: Node, x: str) -> str:
    image = _first(b, node, x)
    y = _slide("AveragePool", b, node, image)
    if _has_varying_margins(b, node):  # the zeros of the Pad node have been counted
        ones = b.add(
            "Expand", b.constant(1, node.output.dtype), b.vector([(1,), (1,), *b.series(node.inputs[0])[1:-1]])
        )
        y = b.add("Div", y, _slide("AveragePool", b, node, ones))
    return _last(b, node, y)


RULES: dict[str, Callable[..., str]] = {
    "conv": _conv,
    "conv_input_grad": _conv_transpose,
    "max_pool": _max_pool,
    "average_pool": _average_pool,
}
