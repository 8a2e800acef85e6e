"""Layers for those of TensorFlow's operations that need a tensor's sizes, which are known only when it runs."""

import operator
from typing import Any

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.layers.layer import Layer, catalog
from mirrored.serialization import KERAS_2

ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floordiv": operator.floordiv,
    "floor_div": operator.floordiv,
}


@catalog.add_variant(KERAS_2)
class DepthToSpace(Layer):
    """Spreads each pixel's channels over a square of `block_size` pixels a side."""

    def __init__(self, block_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.block_size, self.autocast = block_size, False

    def call(self, inputs: Tensor) -> Tensor:
        (batch, height, width, channels), side = inputs.shape, self.block_size
        blocks = ops.reshape(inputs, (batch, height, width, side, side, channels // side**2))
        return ops.reshape(ops.swapaxes(blocks, 2, 3), (batch, height * side, width * side, blocks.shape[-1]))


@catalog.add_variant(KERAS_2)
class ComputedReshape(Layer):
    """Reshapes the first of its inputs. A size is a number, ["size", input, axis], or ["multiply", a, b] and so on."""

    def __init__(self, sizes: list[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sizes, self.autocast = sizes, False

    def call(self, inputs: list[Tensor]) -> Tensor:
        return ops.reshape(inputs[0], [_evaluated(size, inputs) for size in self.sizes])


def _evaluated(size: Any, inputs: list[Tensor]) -> int:
    match size:
        case ["size", index, axis]:
            return inputs[index].shape[axis]
        case [function, a, b]:
            return ARITHMETIC[function](_evaluated(a, inputs), _evaluated(b, inputs))
    return operator.index(size)
