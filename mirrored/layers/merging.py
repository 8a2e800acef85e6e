"""Layers that make one tensor out of a list of them."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.masks import aligned


def _listed(inputs: Any) -> list[Tensor]:
    if not isinstance(inputs, list | tuple) or not inputs or not all(isinstance(x, Tensor) for x in inputs):
        raise ValueError("expected a list of tensors, as in `layer([a, b])`.")
    return list(inputs)


class Merge(Layer):
    """Combines tensors element by element. One of lower rank gains axes just after the batch."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        raise NotImplementedError

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        rank = max(x.ndim for x in _listed(inputs))
        raised = [ops.reshape(x, x.shape[:1] + (1,) * (rank - x.ndim) + x.shape[1:]) for x in inputs]
        return self._merge(raised, [None if x.mask is None else aligned(x.mask, raised[0]) for x in inputs])

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        """A step counts if it does in any input."""
        return None if mask is None or any(m is None for m in mask) else reduce(ops.logical_or, mask)


@catalog.add()
class Add(Merge):
    """The sum of a list of tensors."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        return reduce(ops.add, inputs)


@catalog.add()
class Subtract(Merge):
    """The first of two tensors minus the second."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        if len(inputs) != 2:
            raise ValueError(f"expected 2 tensors, but got {len(inputs)}.")
        return inputs[0] - inputs[1]


@catalog.add()
class Average(Merge):
    """The mean of a list of tensors."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        return reduce(ops.add, inputs) / len(inputs)


@catalog.add()
class Multiply(Merge):
    """The product of a list of tensors. Masked steps are left out, and give 0 if all are masked."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        factors = (x if mask is None else ops.where(mask, x, 1) for x, mask in zip(inputs, masks, strict=True))
        product, kept = reduce(ops.multiply, factors), self.compute_mask(inputs, masks)
        return product if kept is None else ops.where(kept, product, 0)


def _extreme(pick: Callable[..., Tensor], inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
    best, seen = inputs[0], masks[0]
    for x, mask in zip(inputs[1:], masks[1:], strict=True):
        rival = x if mask is None else ops.where(mask, x, best)
        best = pick(best if seen is None else ops.where(seen, best, rival), rival)
        seen = None if seen is None or mask is None else seen | mask
    return best


@catalog.add()
class Maximum(Merge):
    """The greatest of a list of tensors, element by element. Masked steps never win."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        return _extreme(ops.maximum, inputs, masks)


@catalog.add()
class Minimum(Merge):
    """The least of a list of tensors, element by element. Masked steps never win."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        return _extreme(ops.minimum, inputs, masks)


@catalog.add()
class Concatenate(Layer):
    """Joins a list of tensors along `axis`."""

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return ops.concatenate(_listed(inputs), self.axis)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if mask is None:
            return None
        steps = [
            ops.ones(x.shape[:-1], "bool") if m is None else ops.any(ops.broadcast_to(aligned(m, x), x.shape), -1)
            for x, m in zip(inputs, mask, strict=True)
        ]
        axis = self.axis % inputs[0].ndim
        return reduce(ops.logical_or, steps) if axis == inputs[0].ndim - 1 else ops.concatenate(steps, axis)
