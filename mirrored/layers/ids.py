"""Keeping tokens and other ids exact, where they reach a layer as floats."""

from typing import Any

from mirrored.graph.reductions import require
from mirrored.graph.tensor import Tensor

# Up to these, a float holds every integer.
EXACT_UP_TO = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}


def largest_id(layer: Any) -> float:
    """The largest integer that this layer, or one inside it, looks up, and that must therefore not be rounded."""
    return max(inner._largest_id for inner in layer._flatten_layers())


def require_exact(ids: Tensor, layer: Any) -> None:
    """Refuse float ids so large that they may have been rounded to another id."""
    limit = EXACT_UP_TO.get(ids.dtype)
    if limit is not None and layer._largest_id > limit:
        message = (
            f"Layer {layer.name!r} got {{value}} as {ids.dtype}, which rounds integers from {limit} on. "
            'Keep them integers all the way: give the data and the `Input` the dtype "int64".'
        )
        require(~(abs(ids) >= limit), ids, message)
