"""Weights that Keras 2 stored in another layout: those of cuDNN's recurrent layers, and Theano's kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mirrored.graph.tensor import Array, Shape
from mirrored.layers import Conv1D, Conv2D, Conv2DTranspose, Conv3D, GRUCell, Layer, LSTMCell
from mirrored.saving.contents import Arrays
from mirrored.variables import Variable


@dataclass(frozen=True)
class Converted:
    """An array of a file, which is brought into our layout as it is read."""

    source: Any
    shape: Shape
    convert: Callable[[Array], Array]
    convert_slot: Callable[[Array], Array] | None = None  # for an optimizer's state, if that differs

    @property
    def name(self) -> str:
        return self.source.name

    def numpy(self) -> Array:
        return np.ascontiguousarray(self.convert(self.source.numpy()))

    def check(self) -> None:
        self.source.check()


def slot_like(weight: Any, slot: Any) -> Any:
    """An optimizer's array for this weight's array, converted in the same way."""
    if not isinstance(weight, Converted) or slot.shape != weight.source.shape:
        return slot
    return replace(weight, source=slot, convert=weight.convert_slot or weight.convert)


def stored_shapes(layer: Layer) -> dict[Variable, set[Shape]]:
    """The shapes that each weight may have in a file."""
    shapes = {weight: {weight.shape} for weight in layer.weights}
    for cell, gates in _cudnn_cells(layer):
        shapes[cell.bias].add((2 * gates * cell.units,))
    return shapes


def converted(layer: Layer, variables: Sequence[Variable], arrays: Arrays, backend: str | None) -> Arrays:
    """The arrays that are paired with the weights of `layer`, in our layout."""
    if len(variables) != len(arrays):
        return arrays
    found = dict(zip(variables, arrays, strict=True))
    for cell, gates in _cudnn_cells(layer):
        found |= _from_cudnn(cell, gates, found)
    for part in layer._flatten_layers() if backend == "theano" else ():
        if isinstance(part, Conv1D | Conv2D | Conv2DTranspose | Conv3D) and part.built:
            found[part.kernel] = Converted(found[part.kernel], found[part.kernel].shape, _flipped)
    return list(found.values())


def _flipped(kernel: Array) -> Array:
    """Theano computes a true convolution, and every other back end a cross-correlation."""
    return np.flip(kernel, tuple(range(kernel.ndim - 2)))


def _cudnn_cells(layer: Layer) -> list[tuple[Any, int]]:
    """The cells that can take cuDNN's weights, each with its number of gates."""
    return [
        (cell, 4 if isinstance(cell, LSTMCell) else 3)
        for cell in layer._flatten_layers()
        if isinstance(cell, LSTMCell) or (isinstance(cell, GRUCell) and cell.reset_after)
        if getattr(cell, "bias", None) is not None
    ]


def _from_cudnn(cell: Any, gates: int, found: dict[Variable, Any]) -> dict[Variable, Converted]:
    """Convert a cell's weights if they are cuDNN's, which shows in a bias of twice the size: input, then recurrent."""
    bias, shape = found[cell.bias], cell.bias.shape
    if bias.shape != (2 * gates * cell.units,):
        return {}
    kernels = {
        kernel: Converted(found[kernel], found[kernel].shape, partial(_transposed_gates, gates=gates))
        for kernel in (cell.kernel, cell.recurrent_kernel)
    }
    if len(shape) == 2:  # a GRU keeps the two apart
        return kernels | {cell.bias: Converted(bias, shape, lambda b: b.reshape(shape))}
    # An LSTM needs only their sum. Both had the same gradient, so they share an optimizer's state.
    summed = Converted(bias, shape, lambda b: b.reshape(2, -1).sum(0), lambda b: b.reshape(2, -1).mean(0))
    return kernels | {cell.bias: summed}


def _transposed_gates(kernel: Array, gates: int) -> Array:
    """Each gate's block has the shape (inputs, units), but holds the numbers of a (units, inputs) matrix."""
    return np.hstack([block.reshape(block.shape[::-1]).T for block in np.hsplit(kernel, gates)])
