"""Multi-head attention."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, ClassVar

from mirrored import ops
from mirrored.graph.attention import attention, attention_weights, weighted_values
from mirrored.graph.tensor import Tensor
from mirrored.layers.dense import Affine
from mirrored.layers.elementwise import Dropout
from mirrored.layers.input_spec import InputSpec, fraction, known_size, positive
from mirrored.layers.layer import catalog
from mirrored.layers.symbolic import PartialShape
from mirrored.serialization import serialize

_WEIGHT_OPTIONS = [f"{w}_{o}" for w in ("kernel", "bias") for o in ("initializer", "regularizer", "constraint")]


class Projection(Affine):
    """Maps the trailing axes `source` to `target`, with a kernel of shape `(*source, *target)`."""

    def __init__(self, source: tuple[int, ...], target: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.source, self.target = source, target
        self.input_spec = InputSpec(axes=dict(enumerate(source, -len(source))))
        self.build(None)

    def build(self, input_shape: Any) -> None:
        initializer, matrix = self.kernel_initializer, (math.prod(self.source), math.prod(self.target))
        # An initializer takes its fans from the shape, so it must see the kernel as the matrix that it is.
        self.kernel_initializer = lambda shape, dtype: ops.reshape(initializer(matrix, dtype=dtype), shape)
        self._add_kernel_and_bias(self.source + self.target, self.target)
        self.kernel_initializer = initializer

    def call(self, inputs: Tensor) -> Tensor:
        rows = self._project(inputs, math.prod(self.source))
        return ops.reshape(rows, inputs.shape[: -len(self.source)] + self.target)


@catalog.add()
class MultiHeadAttention(Affine):
    """For each head, `softmax(q k' / sqrt(key_dim)) v` of projected inputs; then a projection of all heads.

    Inputs are `(batch, *positions, features)`. `attention_mask` is `(batch, queries, keys)`, and true where
    a query may look. It is combined with the inputs' own masks and the causal one.
    """

    _unsupported: ClassVar = {"sliding_window": (None,), "use_gate": (False,)}

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: int | Sequence[int] | None = None,
        attention_axes: int | Sequence[int] | None = None,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        """The other arguments are the kernels' and biases' initializers, regularizers and constraints."""
        kwargs.pop("flash_attention", None)  # a hint: the compiler picks the kernel
        super().__init__(use_bias, **kwargs)
        self.num_heads, self.key_dim = positive("num_heads", num_heads), positive("key_dim", key_dim)
        self.value_dim = self.key_dim if value_dim is None else positive("value_dim", value_dim)
        self.dropout, self.seed = fraction("dropout", dropout), seed
        self.output_shape = (output_shape,) if isinstance(output_shape, int) else output_shape
        self.attention_axes = (attention_axes,) if isinstance(attention_axes, int) else attention_axes
        self._dropout = Dropout(dropout, seed=seed, dtype=self.dtype_policy, name="attention_dropout")

    def build(
        self, query_shape: PartialShape, value_shape: PartialShape, key_shape: PartialShape | None = None
    ) -> None:
        rank = len(query_shape)
        if rank < 3 or value_shape is None:
            raise ValueError("expected a query and a value, each of shape (batch, steps, features).")
        if self.attention_axes and sorted(a % rank for a in self.attention_axes) != list(range(1, rank - 1)):
            raise ValueError(
                f"`attention_axes` must be all between batch and features, not {self.attention_axes}. "
                "Reshape the others into the batch."
            )
        query, key, value = (known_size(s, -1) for s in (query_shape, key_shape or value_shape, value_shape))
        keys, values = (self.num_heads, self.key_dim), (self.num_heads, self.value_dim)
        self.query_dense = self._projection("query", (query,), keys)
        self.key_dense = self._projection("key", (key,), keys)
        self.value_dense = self._projection("value", (value,), values)
        self.output_dense = self._projection("attention_output", values, tuple(self.output_shape or (query,)))

    def _projection(self, name: str, source: tuple[int, ...], target: tuple[int, ...]) -> Projection:
        options = {option: getattr(self, option) for option in _WEIGHT_OPTIONS}
        if hasattr(self.kernel_initializer, "get_config"):  # a fresh copy draws other numbers
            initializer = self.kernel_initializer
            options["kernel_initializer"] = type(initializer).from_config(serialize(initializer.get_config()))
        options |= {"use_bias": self.use_bias, "dtype": self.dtype_policy, "trainable": self.trainable}
        projection = Projection(source, target, name=name, **options)
        for weight in projection.weights:
            weight.path = f"{self.name}/{weight.path}"
        return projection

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        key = value if key is None else key
        if key.shape[:-1] != value.shape[:-1] or len(query) != len(value):
            raise ValueError(
                "query, key and value need one batch size, and key and value the same steps, "
                f"but got shapes {query.shape}, {key.shape} and {value.shape}."
            )
        q = self.query_dense(_as_sequence(query))
        k, v = self.key_dense(_as_sequence(key)), self.value_dense(_as_sequence(value))
        mask = _joint_mask(query, key, query_mask, [value_mask, key_mask], attention_mask)
        scale = self.key_dim**-0.5
        if mask is None and not (training and self.dropout) and not return_attention_scores:
            return self._combine(attention(q, k, v, scale, use_causal_mask), query)
        weights = ops.cast(attention_weights(q, k, scale, use_causal_mask, mask), v.dtype)
        y = self._combine(weighted_values(self._dropout(weights, training=training), v), query)
        if not return_attention_scores:
            return y
        return y, ops.reshape(weights, weights.shape[:2] + query.shape[1:-1] + key.shape[1:-1])

    def _combine(self, heads: Tensor, query: Tensor) -> Tensor:
        return ops.reshape(self.output_dense(heads), query.shape[:-1] + self.output_dense.target)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        """That of the query."""
        return previous_mask


def _as_sequence(x: Tensor) -> Tensor:
    return ops.reshape(x, (len(x), math.prod(x.shape[1:-1]), x.shape[-1]))


def _joint_mask(
    query: Tensor, key: Tensor, rows: Tensor | None, columns: list[Tensor | None], pairs: Tensor | None
) -> Tensor | None:
    """All the masks in one, which broadcasts against (batch, heads, queries, keys)."""
    queries, keys = (math.prod(x.shape[1:-1]) for x in (query, key))
    masks = [ops.reshape(mask, (len(mask), 1, 1, keys)) for mask in columns if mask is not None]
    if rows is not None:
        masks.append(ops.reshape(rows, (len(rows), 1, queries, 1)))
    if pairs is not None:
        pairs = ops.convert_to_tensor(pairs)
        if query.ndim > 3:
            leading = pairs.shape[: -(query.ndim + key.ndim - 4)]
            pairs = ops.broadcast_to(pairs, leading + query.shape[1:-1] + key.shape[1:-1])
            pairs = ops.reshape(pairs, (*leading, queries, keys))
        masks.append(ops.expand_dims(pairs, 1) if pairs.ndim == 3 else pairs)
    return reduce(ops.logical_and, masks) if masks else None
