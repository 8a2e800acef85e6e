"""Recurrences with random operands, and their gradients."""

from typing import NamedTuple

import numpy as np
import pytest

from mirrored import GradientTape, ops
from mirrored.backends.cuda.handwritten import targeted
from mirrored.backends.cuda.launches import KernelLaunch, Target
from mirrored.backends.cuda.planning import plan_calls
from mirrored.backends.numpy import backend as numpy_backend
from mirrored.graph import dtypes
from mirrored.graph.cells import Gru, Lstm, Simple
from mirrored.graph.recurrence import recurrence
from tests.helpers import program_of

OPS = {"recurrence", "recurrence_grad"}


class Recurrences(NamedTuple):
    """`count` independent ones, which the compiler pairs."""

    formula: type
    units: int
    dtype: str
    batch: int = 3
    length: int = 4
    count: int = 1
    activation: str = "tanh"
    masked: bool = True
    sequences: bool = True

    def __str__(self):
        return "-".join(map(str, (self.formula.__name__, *self[1:])))

    def operands(self, rng):
        """Each is stacked for all the recurrences."""
        width, steps = self.formula.gates * self.units, (self.length, self.batch)
        shapes = (*steps, width), (self.units, width), (width,), (2, self.batch, self.units), (*steps, self.units)
        x, weights, bias, states, dy = (rng.normal(size=(self.count, *shape)) for shape in shapes)
        floats = x, weights * 0.8 / self.units**0.5, bias, states, dy
        return [*(each.astype(dtypes.to_numpy(self.dtype)) for each in floats), rng.random((self.count, *steps)) < 0.8]

    def forward(self, x, weights, bias, states, dy, mask):
        cell, results = self.formula(self.activation), []
        for n in range(self.count):
            optional = bias[n] if self.formula is Gru else None, mask[n] if self.masked else None
            ys, last = recurrence(cell, x[n], ops.unstack(states[n])[: len(cell.states)], weights[n], *optional)
            results += [*[ys * dy[n]] * self.sequences, ops.cast(ops.stack(last), self.dtype)]
        return results

    def with_gradients(self, *operands):
        with GradientTape() as tape:
            results = self.forward(*operands)
            total = sum(ops.sum(ops.sin(ops.cast(y, "float32") / 4)) for y in results)
        return [*results, *(g for g in tape.gradient(total, operands[:4]) if g is not None)]


def plan_as_on(capability, monkeypatch):
    """The NumPy back end then keeps the recurrences that such a card would."""
    usual = numpy_backend.NumpyBackend.has_kernel

    def has_kernel(backend, node):
        return targeted.has_kernel(node, capability) if node.op.name in OPS else usual(backend, node)

    monkeypatch.setattr(numpy_backend.NumpyBackend, "has_kernel", has_kernel)


def launches_of(case, capability=(9, 0)):
    with pytest.MonkeyPatch.context() as patch:
        plan_as_on(capability, patch)
        program = program_of(case.with_gradients, *case.operands(np.random.default_rng(0)))
    calls = plan_calls(program, lambda buffer: 0, lambda _: None, [Target(capability)])
    return [call for _, call in calls if isinstance(call, KernelLaunch) and call.name in OPS]


# Those with over 64 units take a cluster on a card that has them.
SMALL = [
    Recurrences(Gru, 70, "float16", batch=9, count=2),
    Recurrences(Lstm, 5, "float32", length=9),
]
OTHERS = [
    Recurrences(Lstm, 256, "float16", count=2, masked=False),
    Recurrences(Lstm, 131, "bfloat16", batch=11, sequences=False),
    Recurrences(Lstm, 128, "float32", batch=8),
    Recurrences(Lstm, 64, "float16", batch=17, length=1, count=2),
    Recurrences(Lstm, 500, "float16", length=3),
    Recurrences(Gru, 33, "bfloat16", batch=1, length=8),
    Recurrences(Gru, 301, "float32", length=3, activation="relu", masked=False),
    Recurrences(Simple, 96, "float32", length=8, activation="relu", count=2),
    Recurrences(Simple, 1, "float32", batch=20),
    Recurrences(Simple, 40, "float16"),
]
