"""What happens to gradients before an update rule sees them."""

import warnings
from collections.abc import Sequence
from typing import Any

from mirrored import ops
from mirrored.graph.elementwise import cast
from mirrored.graph.tensor import Tensor
from mirrored.variables import Variable


def usable(gradients: Sequence[Any], weights: Sequence[Variable]) -> tuple[list[Tensor], list[Variable]]:
    """Drop the gradients that are None, check the others, and return them with their weights."""
    if len(gradients) != len(weights):
        raise ValueError(f"An optimizer got {len(gradients)} gradients for {len(weights)} variables.")
    pairs = [(cast(g, w.dtype), w) for g, w in zip(gradients, weights, strict=True) if g is not None]
    missing = ", ".join(w.path for g, w in zip(gradients, weights, strict=True) if g is None)
    if not pairs:
        raise ValueError(
            f"No variable has a gradient ({missing}). The loss must be computed from them, inside the "
            "`GradientTape`, by ops that can be differentiated."
        )
    if missing:
        warnings.warn(f"These variables do not affect the loss, so they will not train: {missing}.", stacklevel=3)
    for gradient, weight in pairs:
        if gradient.shape != weight.shape:
            raise ValueError(
                f"Variable {weight.path!r} has shape {weight.shape}, but its gradient has {gradient.shape}. "
                "Give the gradients in the order of the variables."
            )
    return [gradient for gradient, _ in pairs], [weight for _, weight in pairs]


def clip_together(gradients: Sequence[Tensor], limit: float) -> list[Tensor]:
    """Scale the gradients by one factor, so that their joint norm is at most `limit`."""
    norm = ops.sqrt(sum(ops.sum(ops.square(gradient)) for gradient in gradients))
    factor = limit / ops.maximum(norm, limit)
    return [gradient * factor for gradient in gradients]
