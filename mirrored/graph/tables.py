"""Constants that NumPy computes while tracing, such as the pixels that a resize reads."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mirrored.graph.tensor import Shape, Tensor, constant
from mirrored.graph.trace import active_trace, current_trace

SHAPES_ONLY = "shapes only"  # in the notes of a trace that will never run
_SMALL = 1 << 12


def table(shape: Shape, dtype: str, compute: Callable[[], Any]) -> Tensor:
    """`compute()` in that shape. A large one is left uncomputed while a model is only being put together.

    The sizes may come from a stranger's file, and loading it must not cost whatever they say.
    """
    if wants_shapes_only() and math.prod(shape) > _SMALL:
        return active_trace().placeholder(shape, dtype)
    return constant(compute().reshape(shape), dtype)


def iota(shape: Shape, dtype: str) -> Tensor:
    """A table of 0, 1, 2 ... in this shape."""
    return table(shape, dtype, lambda: np.arange(math.prod(shape)))


def wants_shapes_only() -> bool:
    """Whether the active trace only infers shapes, and will never run."""
    trace = current_trace()
    return trace is not None and SHAPES_ONLY in trace.notes
