"""The weights of attention, for all its queries or for a block of them.

Queries, keys and values are (batch, heads, time, size) here. Each key and value head may serve a group of query heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce as fold
from operator import and_
from typing import Any

from mirrored.graph import dtypes
from mirrored.graph.elementwise import UNIFORM, apply, cast, where
from mirrored.graph.matmul import stacked_matmul
from mirrored.graph.normalization import softmax, widen
from mirrored.graph.reductions import reduce
from mirrored.graph.shapes import reshape
from mirrored.graph.tables import iota
from mirrored.graph.tensor import Shape, Tensor
from mirrored.graph.trace import emit

_HIDDEN = -1e30  # finite, so that a row with every key hidden has no NaN


@dataclass(frozen=True, eq=False)
class Weighting:
    """How products of queries and keys become weights. Masks and the bias have the axes (batch, heads, queries, keys).

    The masks stay apart until a block needs them, since one for queries and one for keys make a large one together.
    """

    scale: float
    causal: bool = False
    window: int | None = None  # a query sees only keys that are fewer than this many steps away
    masks: tuple[Tensor, ...] = ()  # true where a query may look
    bias: Tensor | None = None
    soft_cap: float | None = None  # scores are squeezed into this range, before the bias
    blind_looks_everywhere: bool = False  # whether a fully masked query weighs all keys equally, or gets 0
    dropout: float = 0.0
    random_key: Tensor | None = None  # given if there is dropout
    # With dropout: a number for each (batch, head, 1, 1). It is an operand, so a replica draws for its own rows.
    matrices: Tensor | None = None
    # For a block: the positions of its queries as a column, and how many queries there are in all.
    block: tuple[Tensor, int] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it has no option but the scale and `causal`."""
        return not self.tensors and self.soft_cap is None and self.window is None

    @property
    def tensors(self) -> list[Tensor]:
        """The options that are tensors, which follow a primitive's own operands."""
        return [x for x in (self.bias, *self.masks, self.random_key, self.matrices) if x is not None]

    @property
    def attrs(self) -> dict[str, Any]:
        """The other options, as a primitive's attributes. A plain weighting has only two."""
        names = ("scale", "causal") + ("soft_cap", "blind_looks_everywhere", "dropout") * (not self.is_plain)
        names += ("window",) * (self.window is not None)
        return {name: getattr(self, name) for name in names} | ({} if self.bias is None else {"has_bias": True})

    @staticmethod
    def of(tensors: Sequence[Tensor], has_bias: bool = False, **attrs: Any) -> "Weighting":
        """The inverse of `tensors` and `attrs`."""
        masks = list(tensors)
        bias = masks.pop(0) if has_bias else None
        matrices, random_key = (masks.pop(), masks.pop()) if attrs.get("dropout") else (None, None)
        return Weighting(masks=tuple(masks), bias=bias, random_key=random_key, matrices=matrices, **attrs)

    def for_block(self, tensors: Sequence[Tensor], positions: Tensor, queries: int) -> "Weighting":
        """The weighting for a block of queries at these `positions`, given the block's slices of `tensors`."""
        return replace(Weighting.of(tensors, **self.attrs), block=(positions, queries))

    def fitted(self, pairs: Shape) -> "Weighting":
        """The weighting for scores of shape (batch, heads, queries, keys). Raises if a mask or bias does not fit."""
        for x in self.masks if self.bias is None else (self.bias, *self.masks):
            if x.ndim != 4 or any(size not in (1, wanted) for size, wanted in zip(x.shape, pairs, strict=True)):
                raise ValueError(
                    f"Attention's {'bias' if x is self.bias else 'mask'} must broadcast to "
                    f"(batch, heads, queries, keys) = {pairs}, but has shape {x.shape}."
                )
        if not self.dropout:
            return replace(self, random_key=None)
        return replace(self, matrices=iota((*pairs[:2], 1, 1), "int64"))

    def products(self, q: Tensor, k: Tensor) -> Tensor:
        """The scaled and soft-capped products of queries and keys, in at least float32."""
        products = by_groups(q, k, flip=True, dtype=dtypes.widened(q.dtype)) * self.scale
        return products if self.soft_cap is None else apply("tanh", products / self.soft_cap) * self.soft_cap

    def scores(self, products: Tensor) -> Tensor:
        """The products plus the bias, with a very low value wherever a key is masked."""
        scores = products if self.bias is None else products + cast(self.bias, products.dtype)
        visible = self._visible(scores.shape)
        return scores if visible is None else where(visible, scores, _HIDDEN)

    def probabilities(self, scores: Tensor, log_total: Tensor | None = None) -> Tensor:
        """The softmax of the scores, with zeros for masked keys. A known `log_total` saves two passes."""
        # A bias such as -1e9 on a whole row leaves too few digits in that logarithm.
        shares = softmax(scores) if log_total is None or self.bias is not None else apply("exp", scores - log_total)
        visible = self._visible(scores.shape) if self._may_blind or self.bias is not None else None
        return shares if visible is None else where(visible, shares, 0)

    def weights(self, probabilities: Tensor, dtype: str) -> Tensor:
        """The weights before dropout, in this dtype."""
        visible = self._visible(probabilities.shape) if self.blind_looks_everywhere and self._may_blind else None
        if visible is not None:
            sees = reduce("sum", visible, -1, keepdims=True) > 0
            probabilities = where(sees, probabilities, 1 / probabilities.shape[3])
        return cast(probabilities, dtype)

    def dropped(self, x: Tensor) -> Tensor:
        """Dropout on this block of the weights or of their gradient, with the draws of `random.dropout`."""
        if self.random_key is None or self.matrices is None:
            return x
        (rows, keys), queries = x.shape[2:], self.block[1] if self.block else x.shape[2]
        index = (self.matrices * queries + cast(self._rows(rows), "int64")) * keys + iota((keys,), "int64")
        gain = 1 / cast(1 - self.dropout, dtypes.widened(x.dtype)) if self.dropout < 1 else 0
        return cast(where(emit(UNIFORM, [self.random_key, index]) >= self.dropout, widen(x) * gain, 0), x.dtype)

    def _rows(self, count: int) -> Tensor:
        return self.block[0] if self.block else iota((count, 1), "int32")

    @property
    def _may_blind(self) -> bool:
        """Whether a query may see no key at all."""
        return bool(self.masks) or self.window is not None

    def _visible(self, shape: Shape) -> Tensor | None:
        masks = list(self.masks)
        if self.causal:
            masks.append(self._rows(shape[2]) >= iota(shape[3:], "int32"))
        if self.window is not None:
            masks.append(abs(self._rows(shape[2]) - iota(shape[3:], "int32")) < self.window)
        return fold(and_, masks) if masks else None


def by_groups(a: Tensor, shared: Tensor, flip: bool = False, dtype: str | None = None) -> Tensor:
    """For each query head, its matrix of `a` times that of its key head, which is transposed first if `flip`."""
    y = stacked_matmul(_grouped(a, shared.shape[1]), shared, (False, flip), dtype)
    return y if a.shape[1] == shared.shape[1] else reshape(y, (*a.shape[:3], y.shape[3]))


def summed_over_queries(a: Tensor, b: Tensor, key_heads: int, dtype: str) -> Tensor:
    """For each key head, a' b over the queries of its whole group."""
    return stacked_matmul(_grouped(a, key_heads), _grouped(b, key_heads), (True, False), dtype)


def _grouped(x: Tensor, key_heads: int) -> Tensor:
    """A group's heads as the rows of one matrix, so that what they share need not be repeated."""
    batch, heads, rows, size = x.shape
    return x if heads == key_heads else reshape(x, (batch, key_heads, heads // key_heads * rows, size))
