"""Batch normalization with each replica's own statistics, for `sync_batch_norm=False`.

Only here does a step's result depend on the replicas, through two primitives that the partition pass removes.
"own_total" is a replica's term of a sum over the batch, scaled up to stand in for the whole sum. "laid_like" gives a
tensor the layout of another.
"""

import math
from collections.abc import Sequence

from mirrored.graph.custom import with_gradient
from mirrored.graph.elementwise import apply, broadcast, cast, where
from mirrored.graph.normalization import moments, widen
from mirrored.graph.primitive import Kind, Primitive, like_first
from mirrored.graph.reductions import Axes, reduce, sum_to
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import active_trace, current_trace


def keeps_apart() -> bool:
    """Whether the active trace normalizes by each replica's own statistics."""
    trace = current_trace()
    return trace is not None and trace.keeps_apart


def normalize_apart(
    x: Tensor, axes: Sequence[int], scale: Tensor, offset: Tensor, epsilon: float, kept: Tensor | None
) -> Tensor:
    """As `normalize`, for a scale that is the same all along the axes. Only elements that are `kept` count."""
    wide = widen(x)
    scale, offset = cast(scale, wide.dtype), cast(offset, wide.dtype)

    def counted(values: Tensor) -> Tensor:
        return values if kept is None else where(kept, values, 0)

    def total(values: Tensor) -> Tensor:
        return _own_total(_record(LAID_LIKE, values, x), axes)

    if kept is None:
        share: Tensor | float = 1 / max(math.prod(x.shape[a] for a in axes), 1)
        mean, variance = moments(x, axes, _own_total)
    else:
        count = total(broadcast(cast(kept, wide.dtype), x.shape))
        share = 1 / where(count > 0, count, 1)
        mean = total(counted(wide)) * share
        variance = total(counted((wide - mean) ** 2)) * share
    spread = apply("rsqrt", variance + epsilon)
    standard = (wide - mean) * spread

    def gradient(g: Tensor) -> list[Tensor]:
        g = _record(LAID_LIKE, g, x)
        sums, slopes = (reduce("sum", values, axes, keepdims=True) for values in (g, g * standard))
        pull = _record(OWN_TOTAL, sums) * share + standard * (_record(OWN_TOTAL, slopes) * share)
        return [(g - counted(pull)) * spread * scale, sum_to(slopes, scale.shape), sum_to(sums, offset.shape)]

    return cast(with_gradient([standard * scale + offset], [wide, scale, offset], gradient)[0], x.dtype)


def _own_total(x: Tensor, axes: Axes) -> Tensor:
    return _record(OWN_TOTAL, reduce("sum", x, axes, keepdims=True))


def _record(op: Primitive, x: Tensor, *like: Tensor) -> Tensor:
    return active_trace().record(op, [x, *like]).output


def _no_second_derivative(*tensors: Tensor) -> list[Tensor]:
    raise ValueError("A gradient of a gradient through BatchNormalization needs `sync_batch_norm=True`.")


OWN_TOTAL = Primitive("own_total", Kind.LIGHT, like_first, gradient=_no_second_derivative, takes_huge_tensors=True)
LAID_LIKE = Primitive("laid_like", Kind.LIGHT, like_first, gradient=_no_second_derivative, takes_huge_tensors=True)
