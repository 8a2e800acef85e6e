"""One step of each cell that has a fused recurrence, and its gradient. `kernels/cells.cuh` has the same formulas.

A cell's `sums` are what its gates get: the blocks of the input's product plus those of the state's. Its `memory` is the
last of its states, and the only one that a step reads other than through that product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from mirrored.graph.control.scan import Tensors
from mirrored.graph.elementwise import apply, where
from mirrored.graph.tensor import Tensor

ACTIVATIONS = ("tanh", "relu")


@dataclass(frozen=True)
class Cell:
    """A built-in recurrent cell. Its gates are sigmoids, and its `activation` is one of `ACTIVATIONS`."""

    activation: str

    gates: ClassVar[int]
    states: ClassVar[tuple[str, ...]] = ("h",)
    sum_count: ClassVar[int]

    def sums(self, x: Tensors, u: Tensors) -> Tensors:
        """The gates' pre-activations, from the blocks of the input's product, `x`, and of the state's, `u`."""
        return [a + b for a, b in zip(x, u, strict=True)]

    def advance(self, sums: Tensors, memory: Tensor) -> Tensors:
        """The new states."""
        raise NotImplementedError

    def pull_back(self, sums: Tensors, memory: Tensor, d_states: Tensors) -> tuple[Tensors, Sequence[Tensor | None]]:
        """The gradients of the sums, and those of the old states, leaving out the path through the recurrent matmul."""
        raise NotImplementedError

    def _activated(self, x: Tensor) -> Tensor:
        return apply(self.activation, x)

    def _through_activation(self, g: Tensor, y: Tensor) -> Tensor:
        return g * (1 - y * y) if self.activation == "tanh" else where(y > 0, g, 0)


class Simple(Cell):
    gates = sum_count = 1

    def advance(self, sums: Tensors, memory: Tensor) -> Tensors:
        return [self._activated(sums[0])]

    def pull_back(self, sums: Tensors, memory: Tensor, d_states: Tensors) -> tuple[Tensors, Sequence[Tensor | None]]:
        return [self._through_activation(d_states[0], self._activated(sums[0]))], [None]


class Lstm(Cell):
    gates = sum_count = 4
    states = ("h", "c")

    def advance(self, sums: Tensors, memory: Tensor) -> Tensors:
        i, f, g, o = self._gates(sums)
        c = f * memory + i * g
        return [o * self._activated(c), c]

    def pull_back(self, sums: Tensors, memory: Tensor, d_states: Tensors) -> tuple[Tensors, Sequence[Tensor | None]]:
        (i, f, g, o), (dh, dc) = self._gates(sums), d_states
        activated = self._activated(f * memory + i * g)
        dc += self._through_activation(dh * o, activated)
        di, df, do = map(_through_sigmoid, (dc * g, dc * memory, dh * activated), (i, f, o))
        return [di, df, self._through_activation(dc * i, g), do], [None, dc * f]

    def _gates(self, sums: Tensors) -> Tensors:
        return [_sigmoid(sums[0]), _sigmoid(sums[1]), self._activated(sums[2]), _sigmoid(sums[3])]


class Gru(Cell):
    """A GRU with `reset_after`. The candidate's two terms stay apart, since the reset gate scales the second."""

    gates, sum_count = 3, 4

    def sums(self, x: Tensors, u: Tensors) -> Tensors:
        return [*super().sums(x[:2], u[:2]), x[2], u[2]]

    def advance(self, sums: Tensors, memory: Tensor) -> Tensors:
        z, _, candidate = self._gates(sums)
        return [z * memory + (1 - z) * candidate]

    def pull_back(self, sums: Tensors, memory: Tensor, d_states: Tensors) -> tuple[Tensors, Sequence[Tensor | None]]:
        (z, reset, candidate), (dh,) = self._gates(sums), d_states
        d_candidate = self._through_activation(dh * (1 - z), candidate)
        dz, d_reset = map(_through_sigmoid, (dh * (memory - candidate), d_candidate * sums[3]), (z, reset))
        return [dz, d_reset, d_candidate, d_candidate * reset], [dh * z]

    def _gates(self, sums: Tensors) -> Tensors:
        z, reset = map(_sigmoid, sums[:2])
        return [z, reset, self._activated(sums[2] + reset * sums[3])]


def _sigmoid(x: Tensor) -> Tensor:
    return apply("sigmoid", x)


def _through_sigmoid(g: Tensor, y: Tensor) -> Tensor:
    return g * y * (1 - y)
