"""3-D convolutions, decomposed into 2-D ones. Volumes are NDHWC, and filters (out, depth, height, width, in).

Each plane of the input is convolved with all the planes of the filters (the taps) in one call, and the results are
then shifted along the depth and added. The gradients run this backwards. So the wide tensors are short-lived, and the
backward pass keeps only the input itself, where unfolding the input would keep a copy for each tap.

With a stride along the depth, a plane meets only some of the taps, so the planes are dealt into phases first.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from operator import add
from typing import NamedTuple

from mirrored.graph import convolution
from mirrored.graph.elementwise import cast, full
from mirrored.graph.normalization import widen
from mirrored.graph.primitive import Primitive
from mirrored.graph.shapes import concatenate, pad, replaced, reshape, slice_axis, transpose
from mirrored.graph.tensor import Tensor
from mirrored.graph.window import Window


class _Phase(NamedTuple):
    """The input's planes that are a stride apart, and the taps that meet them."""

    planes: range
    taps: range
    shifts: list[int]  # for each tap: output plane `o` reads `planes[o + shift]`


def _phases(window: Window) -> list[_Phase]:
    """One for each offset within the stride. A tap that only ever covers padding is in none."""
    stride, outputs, phases = window.strides[0], window.result[0], []
    places = [divmod(tap * window.dilation[0] - window.before[0], stride) for tap in range(window.size[0])]
    for offset in range(min(stride, window.image[0])):
        planes = range(offset, window.image[0], stride)
        met = {tap: shift for tap, (shift, at) in enumerate(places) if at == offset and -outputs < shift < len(planes)}
        taps = range(min(met, default=0), max(met, default=-1) + 1, stride // math.gcd(stride, window.dilation[0]))
        phases.append(_Phase(planes, taps, list(met.values())))
    return phases


def _images(x: Tensor, phase: _Phase) -> Tensor:
    """The phase's planes as one batch of images."""
    return reshape(slice_axis(x, 1, phase.planes), (len(x) * len(phase.planes), *x.shape[2:]))


def _stacked(filters: Tensor, phase: _Phase, groups: int) -> Tensor:
    """2-D filters, in the order (group, tap, filter)."""
    count, depth, *plane = filters.shape
    grouped = reshape(filters, (groups, count // groups, depth, math.prod(plane)))
    return reshape(transpose(slice_axis(grouped, 2, phase.taps), (0, 2, 1, 3)), (count * len(phase.taps), *plane))


def _extended(x: Tensor, before: int, after: int) -> Tensor:
    """With planes of zeros at the ends."""
    shape = replaced(x.shape, 1, before + x.shape[1] + after)
    return pad(x, shape, [range(len(x)), range(before, before + x.shape[1]), *map(range, x.shape[2:])])


def _unfolded(dy: Tensor, phase: _Phase, groups: int) -> Tensor:
    """For each of the phase's planes, the output planes that read it, side by side in the order of `_stacked`."""
    (batch, depth, height, width, count), planes = dy.shape, len(phase.planes)
    before, after = max(*phase.shifts, 0), max(planes - min(phase.shifts) - depth, 0)
    rows = _extended(reshape(dy, (batch, depth, height * width * groups, count // groups)), before, after)
    parts = [slice_axis(rows, 1, range(before - shift, before - shift + planes)) for shift in phase.shifts]
    return reshape(concatenate(parts, 3), (batch * planes, height, width, count * len(parts)))


def _shifted_sum(terms: Sequence[tuple[Tensor, int]], like: Tensor) -> Tensor:
    """`result[:, o]` is the sum of `term[:, o + shift]` wherever that exists.

    The borders are summed apart from the interior, so that no term needs a padded copy.
    """
    depth, segments = like.shape[1], []
    edges = {min(max(edge - shift, 0), depth) for term, shift in terms for edge in (0, term.shape[1])}
    for start, stop in pairwise(sorted(edges | {0, depth})):
        inside = [(term, shift) for term, shift in terms if 0 <= start + shift < term.shape[1]]
        parts = [widen(slice_axis(term, 1, range(start + shift, stop + shift))) for term, shift in inside]
        total = reduce(add, parts) if parts else full(replaced(like.shape, 1, stop - start), 0, like.dtype)
        segments.append(cast(total, like.dtype))
    return concatenate(segments, 1)


def _conv(x: Tensor, filters: Tensor, window: Window, groups: int) -> list[Tensor]:
    rows, width, terms = math.prod(window.result[1:]) * groups, len(filters) // groups, []
    for phase in _phases(window):
        if phase.taps:
            wide = convolution.conv(_images(x, phase), _stacked(filters, phase, groups), window.plane, groups)
            wide = reshape(wide, (len(x), len(phase.planes), rows, len(phase.taps) * width))
            terms += [(slice_axis(wide, 3, range(i * width, (i + 1) * width)), s) for i, s in enumerate(phase.shifts)]
    y = _shifted_sum(terms, Tensor((len(x), window.result[0], rows, width), x.dtype))
    return [reshape(y, (len(x), *window.result, len(filters)))]


def _conv_input_grad(dy: Tensor, filters: Tensor, window: Window, groups: int) -> list[Tensor]:
    phases, plane = _phases(window), (*window.image[1:], filters.shape[-1] * groups)
    longest, parts = len(phases[0].planes), []
    for phase in phases:
        shape = (len(dy), len(phase.planes), math.prod(plane))
        if phase.taps:
            operands = _unfolded(dy, phase, groups), _stacked(filters, phase, groups)
            part = reshape(convolution.conv_input_grad(*operands, window.plane, groups), shape)
        else:
            part = full(shape, 0, dy.dtype)
        parts.append(_extended(part, 0, longest - len(phase.planes)))
    interleaved = reshape(concatenate(parts, 2), (len(dy), longest * len(phases), *plane))
    return [slice_axis(interleaved, 1, range(window.image[0]))]


def _conv_filter_grad(x: Tensor, dy: Tensor, window: Window, groups: int) -> list[Tensor]:
    count, channels = dy.shape[-1], x.shape[-1] // groups
    shape = (groups, window.size[0], count // groups, math.prod(window.size[1:]) * channels)
    parts = []
    for phase in _phases(window):
        if phase.taps:
            part = convolution.conv_filter_grad(_images(x, phase), _unfolded(dy, phase, groups), window.plane, groups)
            part = reshape(part, replaced(shape, 1, len(phase.taps)))
            parts.append(pad(part, shape, [range(groups), phase.taps, *map(range, shape[2:])]))
    total = reduce(add, parts) if parts else full(shape, 0, x.dtype)
    return [reshape(transpose(total, (0, 2, 1, 3)), (count, *window.size, channels))]


def _define(planar: Primitive, decomposition: Callable[..., list[Tensor]]) -> Primitive:
    """The rules for shapes, gradients and costs hold in any rank."""
    name = f"{planar.name}_3d"
    return replace(planar, name=name, evaluate=None, axes=None, rewrite=None, decomposition=decomposition)


CONV_3D = _define(convolution.CONV, _conv)
CONV_INPUT_GRAD_3D = _define(convolution.CONV_INPUT_GRAD, _conv_input_grad)
CONV_FILTER_GRAD_3D = _define(convolution.CONV_FILTER_GRAD, _conv_filter_grad)
