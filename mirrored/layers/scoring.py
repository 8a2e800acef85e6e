"""Attention with one head and no projections."""

from collections.abc import Sequence
from typing import Any

from mirrored import ops, random
from mirrored.graph.normalization import widen
from mirrored.graph.tensor import Tensor
from mirrored.layers.input_spec import known_size
from mirrored.layers.layer import Layer, catalog
from mirrored.ops.checks import fraction, keyword


@catalog.add()
class Attention(Layer):
    """Single-head attention, `softmax(scores) @ value`, with no projections.

    Call it on `[query, value]` or `[query, value, key]`, each `(batch, steps, features)`. A score is the dot product of
    a query and a key or, with `score_mode="concat"`, the sum of `tanh(query + key)`. `use_scale` adds a learned scale,
    and `dropout` applies to the attention weights.
    """

    def __init__(
        self,
        use_scale: bool = False,
        score_mode: str = "dot",
        dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.use_scale, self.score_mode = use_scale, keyword("score_mode", score_mode, ("dot", "concat"))
        self.dropout, self.seed = fraction("dropout", dropout), seed
        self.seed_generator = random.SeedGenerator(seed)

    def build(self, input_shape: Any) -> None:
        self.scale = self.add_weight((), "ones", name="scale") if self.use_scale else None
        if self.score_mode == "concat":
            self.concat_score_weight = self.add_weight((), "ones", name="concat_score_weight")

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.scale is None else x * self.scale

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        if self.score_mode == "dot":
            return self._scaled(ops.einsum("...qd,...kd->...qk", query, key))
        return self.concat_score_weight * ops.sum(ops.tanh(self._scaled(_pair_sums(query, key))), -1)

    def call(
        self,
        inputs: Sequence[Tensor],
        mask: Sequence[Tensor | None] | None = None,
        training: bool = False,
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attend over `inputs`. With `return_attention_scores`, also return the `(batch, queries, keys)` weights."""
        query, value, key = _listed(inputs)
        query_mask, value_mask = (None, None) if mask is None else mask[:2]
        scores = widen(self._scores(query, key))
        visible = ops.cast(True if value_mask is None else ops.expand_dims(value_mask, -2), "bool")
        if use_causal_mask:
            visible = visible & ops.tri(query.shape[-2], key.shape[-2], dtype="bool")
        weights = ops.cast(ops.where(visible, ops.softmax(ops.where(visible, scores, -1e30)), 0), value.dtype)
        if training and self.dropout:
            weights = random.dropout(weights, self.dropout, seed=self.seed_generator)
        y = ops.matmul(weights, value)
        y = y if query_mask is None else ops.where(ops.expand_dims(query_mask, -1), y, 0)
        return (y, weights) if return_attention_scores else y

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        """The output has the query's mask."""
        return None if mask is None else mask[0]


@catalog.add()
class AdditiveAttention(Attention):
    """Bahdanau-style `Attention`: a score is the sum of `scale * tanh(query + key)`, with a scale for each feature."""

    _not_in_config = ("score_mode",)

    def __init__(self, use_scale: bool = True, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(use_scale, "dot", dropout, **kwargs)

    def build(self, input_shape: Any) -> None:
        width = known_size(_listed(input_shape, tuple)[0], -1)
        self.scale = self.add_weight((width,), name="scale") if self.use_scale else None

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        return ops.sum(self._scaled(ops.tanh(_pair_sums(query, key))), -1)


def _listed(inputs: Any, kind: type = Tensor) -> tuple[Any, Any, Any]:
    if not isinstance(inputs, list | tuple) or len(inputs) not in (2, 3) or not isinstance(inputs[0], kind):
        raise ValueError("expected a list, `[query, value]` or `[query, value, key]`.")
    return inputs[0], inputs[1], inputs[-1]


def _pair_sums(query: Tensor, key: Tensor) -> Tensor:
    return ops.expand_dims(query, -2) + ops.expand_dims(key, -3)
