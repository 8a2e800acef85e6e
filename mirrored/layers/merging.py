"""Layers that make one tensor out of a list of them."""

import string
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from mirrored import ops
from mirrored.graph.elementwise import promote
from mirrored.graph.normalization import widen
from mirrored.graph.shapes import axis_of
from mirrored.graph.tensor import Tensor
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.masks import aligned
from mirrored.ops.core import rounded_like
from mirrored.ops.integers import widen_integers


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
        """A step is unmasked if it is unmasked in any input."""
        return None if mask is None or any(m is None for m in mask) else reduce(ops.logical_or, mask)


@catalog.add()
class Add(Merge):
    """The sum of a list of tensors."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        return reduce(ops.add, map(widen_integers, inputs))


@catalog.add()
class Subtract(Merge):
    """The first of two tensors minus the second."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        if len(inputs) != 2:
            raise ValueError(f"expected 2 tensors, but got {len(inputs)}.")
        return widen_integers(inputs[0]) - widen_integers(inputs[1])


@catalog.add()
class Average(Merge):
    """The mean of a list of tensors."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        mean = reduce(ops.add, map(widen, inputs)) / len(inputs)  # the sum alone may overflow
        return rounded_like(mean, promote(*inputs)[0])


@catalog.add()
class Multiply(Merge):
    """The product of a list of tensors. Masked steps are left out, and give 0 if all are masked."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        inputs = [widen_integers(x) for x in inputs]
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
    """The elementwise maximum of a list of tensors, ignoring masked steps."""

    def _merge(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        return _extreme(ops.maximum, inputs, masks)


@catalog.add()
class Minimum(Merge):
    """The elementwise minimum of a list of tensors, ignoring masked steps."""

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


@catalog.add()
class Dot(Layer):
    """The dot product of two tensors for each sample, or with `normalize` their cosine similarity.

    `axes` is the axis to sum over, or one for each input. It cannot be the batch axis.
    """

    def __init__(self, axes: int | Sequence[int], normalize: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(axes, int) and not (isinstance(axes, list | tuple) and len(axes) == 2):
            raise ValueError(f"`axes` must be an axis, or one for each of the two inputs, but got {axes!r}.")
        self.axes, self.normalize = axes, normalize

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        if len(_listed(inputs)) != 2:
            raise ValueError(f"expected 2 tensors, but got {len(inputs)}.")
        (a, b), axes = inputs, (self.axes, self.axes) if isinstance(self.axes, int) else self.axes
        i, j = axis_of(axes[0], a.ndim), axis_of(axes[1], b.ndim)
        if not (i and j) or a.shape[i] != b.shape[j]:
            raise ValueError(f"`axes` must be of equal sizes and not the batch, but got {self.axes}.")
        if self.normalize:
            a, b = ops.normalize(a, i), ops.normalize(b, j)
        left, right = string.ascii_lowercase[: a.ndim - 2], string.ascii_uppercase[: b.ndim - 2]
        y = ops.einsum(f"z{left[: i - 1]}y{left[i - 1 :]},z{right[: j - 1]}y{right[j - 1 :]}->z{left}{right}", a, b)
        return ops.expand_dims(y, 1) if y.ndim == 1 else y


def add(inputs: Sequence[Any], **kwargs: Any) -> Any:
    """Apply a new `Add` layer to a list of tensors. `kwargs` go to the layer."""
    return Add(**kwargs)(inputs)


def subtract(inputs: Sequence[Any], **kwargs: Any) -> Any:
    """Apply a new `Subtract` layer to a list of two tensors. `kwargs` go to the layer."""
    return Subtract(**kwargs)(inputs)


def average(inputs: Sequence[Any], **kwargs: Any) -> Any:
    """Apply a new `Average` layer to a list of tensors. `kwargs` go to the layer."""
    return Average(**kwargs)(inputs)


def multiply(inputs: Sequence[Any], **kwargs: Any) -> Any:
    """Apply a new `Multiply` layer to a list of tensors. `kwargs` go to the layer."""
    return Multiply(**kwargs)(inputs)


def maximum(inputs: Sequence[Any], **kwargs: Any) -> Any:
    """Apply a new `Maximum` layer to a list of tensors. `kwargs` go to the layer."""
    return Maximum(**kwargs)(inputs)


def minimum(inputs: Sequence[Any], **kwargs: Any) -> Any:
    """Apply a new `Minimum` layer to a list of tensors. `kwargs` go to the layer."""
    return Minimum(**kwargs)(inputs)


def concatenate(inputs: Sequence[Any], axis: int = -1, **kwargs: Any) -> Any:
    """Apply a new `Concatenate` layer to a list of tensors. `kwargs` go to the layer."""
    return Concatenate(axis, **kwargs)(inputs)


def dot(inputs: Sequence[Any], axes: int | Sequence[int] = -1, **kwargs: Any) -> Any:
    """Apply a new `Dot` layer to a list of two tensors. `kwargs` go to the layer."""
    return Dot(axes, **kwargs)(inputs)
