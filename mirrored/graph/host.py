"""Primitives that the host runs in the middle of a step, on the whole batch's values. Each waits for the devices."""

from typing import Any

import numpy as np

from mirrored.cluster.joining import joined
from mirrored.graph.primitive import Kind, Primitive
from mirrored.graph.tensor import Array, Tensor
from mirrored.graph.trace import emit_many


def on_host(op: Primitive, *operands: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
    """A primitive's results by its NumPy rule, or by a library that the host must call between two graphs."""
    return emit_many(HOST_CALL, operands, call=op, options=tuple(attrs.items()))


def _print(*arrays: Array, template: str) -> float:
    if joined().is_chief:
        print(template.format(*(array[()] for array in arrays)), flush=True)
    return -np.inf


HOST_CALL = Primitive(
    "host_call",
    Kind.HOST,
    infer=lambda *operands, call, options: call.result_specs(operands, dict(options)),
    evaluate=lambda *arrays, call, options: call.evaluate(*arrays, **dict(options)),
)
# Its result is that of a `require` that holds. As a check, it is carried out of loops and never dropped as unused.
PRINT = Primitive(
    "print", Kind.HOST, lambda *operands, template: ((), "float64"), _print, differentiable=False, has_effects=True
)
