"""Multi-head and grouped-query attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar, cast

from mirrored import ops
from mirrored.graph.attention import attention, attention_and_weights
from mirrored.graph.custom import split
from mirrored.graph.shapes import axes_of
from mirrored.graph.tensor import Tensor
from mirrored.layers.dense import Affine
from mirrored.layers.input_spec import InputSpec, known_size
from mirrored.layers.layer import catalog
from mirrored.layers.noise import Dropout
from mirrored.layers.symbolic import PartialShape
from mirrored.ops.checks import fraction, positive
from mirrored.serialization import serialize
from mirrored.variables import recipe_for_later

_WEIGHT_OPTIONS = [f"{w}_{o}" for w in ("kernel", "bias") for o in ("initializer", "regularizer", "constraint")]


@dataclass
class _AsMatrix:
    """Calls an initializer with a kernel's 2-D shape, so that it computes the right fan-in and fan-out."""

    initializer: Any
    matrix: tuple[int, int]

    def __call__(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return ops.reshape(self.initializer(self.matrix, dtype=dtype), shape)

    def _recipe_for_later(self, shape: tuple[int, ...]) -> Any:
        return recipe_for_later(self.initializer, self.matrix)


class Projection(Affine):
    """Maps the trailing axes `source` to `target`, with a kernel of shape `(*source, *target)`."""

    def __init__(self, source: tuple[int, ...], target: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.source, self.target = source, target
        self.input_spec = InputSpec(axes=dict(enumerate(source, -len(source))))
        self.build(None)

    def build(self, input_shape: Any) -> None:
        initializer, matrix = self.kernel_initializer, (math.prod(self.source), math.prod(self.target))
        self.kernel_initializer = _AsMatrix(initializer, matrix)
        self._add_kernel_and_bias(self.source + self.target, self.target)
        self.kernel_initializer = initializer

    def call(self, inputs: Tensor) -> Tensor:
        rows = self._project(inputs, math.prod(self.source))
        return ops.reshape(rows, inputs.shape[: -len(self.source)] + self.target)


@catalog.add()
class MultiHeadAttention(Affine):
    """Multi-head attention: `softmax(q @ k.T / sqrt(key_dim)) @ v` for each head, then an output projection.

    Call it as `layer(query, value, key=None)` on `(batch, *positions, features)` inputs.

    - `key_dim`, `value_dim`: the size of each head's queries and keys, and of its values, which defaults to `key_dim`.
    - `dropout`: the dropout rate of the attention weights.
    - `output_shape`: the size or shape of the output's features. It defaults to the query's.
    - `attention_axes`: the axes to attend over, by default all positions. The others act as batch axes.
    - `sliding_window`: a query sees only keys that are fewer than this many steps away.

    As in Keras, it clears its inputs' masks, so a later `Add()([x, attention(x, x)])` has none.
    """

    _unsupported: ClassVar = {"use_gate": (False,)}
    _ends_masks = True
    sliding_window: int | None = None  # older pickles lack this attribute

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: int | Sequence[int] | None = None,
        attention_axes: int | Sequence[int] | None = None,
        sliding_window: int | None = None,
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
        self.sliding_window = None if sliding_window is None else positive("sliding_window", sliding_window)
        self._dropout = Dropout(dropout, seed=seed, dtype=self.dtype_policy, name="attention_dropout")

    def build(
        self, query_shape: PartialShape, value_shape: PartialShape, key_shape: PartialShape | None = None
    ) -> None:
        rank = len(query_shape)
        if rank < 3 or value_shape is None:
            raise ValueError("expected a query and a value, each of shape (batch, steps, features).")
        if not set(axes_of(self.attention_axes or (), rank)) <= set(range(1, rank - 1)):
            raise ValueError(f"`attention_axes` must lie between batch and features, not {self.attention_axes}.")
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
        """Attend from `query` to `key`, which defaults to `value`.

        `attention_mask` is `(batch, queries, keys)`, and true where a query may attend. It is combined with the inputs'
        own masks and, with `use_causal_mask`, a causal one. With `return_attention_scores`, the result is `(output,
        weights)`, where the weights are `(batch, heads, queries, keys)`.
        """
        key = value if key is None else key
        axes = axes_of(self.attention_axes or range(1, query.ndim - 1), query.ndim)
        rows, columns = _Positions(query.shape[:-1], axes), _Positions(key.shape[:-1], axes)
        if key.shape[:-1] != value.shape[:-1] or query.ndim != key.ndim or rows.stack != columns.stack:
            raise ValueError(
                "query, key and value need one batch size, and key and value the same steps, "
                f"but got shapes {query.shape}, {key.shape} and {value.shape}."
            )
        q, k, v = self._heads(rows, columns, query, key, value)
        drops = bool(training and self.dropout)
        options: dict[str, Any] = {
            "window": self.sliding_window,
            "masks": _masks(rows, columns, query_mask, [value_mask, key_mask], attention_mask),
            # In these cases Keras uses a kernel in which a fully masked query attends to all keys equally.
            "blind_looks_everywhere": not (self.dropout or return_attention_scores or query.ndim > 3),
            "dropout": self._dropout.rate if drops else 0.0,
            "random_key": self._dropout.seed_generator.next() if drops else None,
        }
        if not return_attention_scores:
            return rows.unfold(self.output_dense(attention(q, k, v, self.key_dim**-0.5, use_causal_mask, **options)))
        y, weights = attention_and_weights(q, k, v, self.key_dim**-0.5, use_causal_mask, **options)
        weights = ops.reshape(weights, (*rows.stack, self.num_heads, *rows.steps, *columns.steps))
        return rows.unfold(self.output_dense(y)), weights

    def _heads(
        self, rows: "_Positions", columns: "_Positions", query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, ...]:
        """The three projections, each as (stack, steps, heads, size)."""
        if self._ends_masks:
            query.mask = key.mask = value.mask = None  # Keras's models were trained without them downstream
        if query is key is value and self.key_dim == self.value_dim:
            return self._project_together(rows.fold(query))
        q = self.query_dense(rows.fold(query))
        return q, self.key_dense(columns.fold(key)), self.value_dense(columns.fold(value))

    def _project_together(self, x: Tensor) -> tuple[Tensor, ...]:
        """Project query, key and value in one wide matmul, which is faster than three, forward and backward."""
        projections = self.query_dense, self.key_dense, self.value_dense
        self.query_dense.input_spec.check(x)
        y = x @ ops.reshape(ops.concatenate([p.kernel for p in projections], axis=1), (x.shape[-1], -1))
        if self.use_bias:
            y = y + ops.reshape(ops.concatenate([p.bias for p in projections]), (-1,))
        return split(ops.reshape(y, (*x.shape[:-1], -1, self.key_dim)), [p.target[0] for p in projections], axis=2)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        """The output has the query's mask."""
        return previous_mask


@catalog.add("GroupQueryAttention")
class GroupedQueryAttention(MultiHeadAttention):
    """Attention over `(batch, steps, features)` in which several query heads share each key and value head.

    `head_dim` is the size of a head, and `num_key_value_heads` must divide `num_query_heads`. It is called like
    `MultiHeadAttention`, but does not clear its inputs' masks.
    """

    _ends_masks = False
    _not_in_config = ("num_heads", "key_dim", "value_dim", "output_shape", "attention_axes")
    # Files store weights under attribute names, and Keras's names are private in this layer.
    query_dense, key_dense, value_dense, output_dense = (
        cast(Projection, property(attrgetter(f"_{name}_dense"))) for name in ("query", "key", "value", "output")
    )

    def __init__(
        self,
        head_dim: int,
        num_query_heads: int,
        num_key_value_heads: int,
        dropout: float = 0.0,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        """The other arguments are `sliding_window`, `seed`, and those for the kernels and biases."""
        heads, size = positive("num_query_heads", num_query_heads), positive("head_dim", head_dim)
        super().__init__(heads, size, size, dropout, use_bias, None, None, **kwargs)
        self.head_dim, self.num_query_heads = size, heads
        self.num_key_value_heads = positive("num_key_value_heads", num_key_value_heads)
        if heads % self.num_key_value_heads:
            raise ValueError(f"`num_key_value_heads` must divide {heads} query heads, but got {num_key_value_heads}.")

    def build(
        self, query_shape: PartialShape, value_shape: PartialShape, key_shape: PartialShape | None = None
    ) -> None:
        if len(query_shape) != 3 or value_shape is None:
            raise ValueError("expected a query and a value, each of shape (batch, steps, features).")
        query, key, value = (known_size(s, -1) for s in (query_shape, key_shape or value_shape, value_shape))
        own, shared = (self.num_query_heads, self.head_dim), (self.num_key_value_heads, self.head_dim)
        self._query_dense = self._projection("query", (query,), own)
        self._key_dense = self._projection("key", (key,), shared)
        self._value_dense = self._projection("value", (value,), shared)
        self._output_dense = self._projection("attention_output", own, (query,))


class _Positions:
    """Views the axes before the features as a batch of sequences: `axes` form the steps, and the others the stack."""

    def __init__(self, shape: tuple[int, ...], axes: tuple[int, ...]) -> None:
        self.shape, self.order = shape, sorted(range(len(shape)), key=lambda axis: axis in axes)
        self.stack = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        self.steps = tuple(size for axis, size in enumerate(shape) if axis in axes)

    def fold(self, x: Tensor) -> Tensor:
        """Reshape `x` to (stack, steps, features)."""
        x = ops.transpose(x, [*self.order, -1])
        return ops.reshape(x, (math.prod(self.stack), math.prod(self.steps), x.shape[-1]))

    def fold_mask(self, mask: Tensor) -> Tensor:
        """Reshape `mask` to (stack, 1, steps, 1)."""
        return ops.expand_dims(self.fold(ops.broadcast_to(ops.expand_dims(mask, -1), (*self.shape, 1))), 1)

    def unfold(self, y: Tensor) -> Tensor:
        y = ops.reshape(y, self.stack + self.steps + y.shape[2:])
        return ops.moveaxis(y, list(range(len(self.order))), self.order)


def _masks(
    rows: _Positions, columns: _Positions, queries: Tensor | None, keys: list[Tensor | None], pairs: Tensor | None
) -> tuple[Tensor, ...]:
    """The masks that are not None, each reshaped to broadcast against (stack, heads, queries, keys)."""
    masks = [ops.swapaxes(columns.fold_mask(mask), 2, 3) for mask in keys if mask is not None]
    if queries is not None:
        masks.append(rows.fold_mask(queries))
    if pairs is not None:
        pairs, steps, rank = ops.convert_to_tensor(pairs), rows.steps + columns.steps, len(rows.stack) + 1
        # Axes that the mask lacks are those just before its steps: the heads, then the stack from its end.
        pairs = ops.reshape(pairs, (*pairs.shape[: -len(steps)], *[1] * rank)[:rank] + pairs.shape[-len(steps) :])
        if rank > 2 or len(steps) > 2:
            heads = pairs.shape[rank - 1]
            pairs = ops.broadcast_to(pairs, (*rows.stack, heads, *steps))
            pairs = ops.reshape(pairs, (math.prod(rows.stack), heads, math.prod(rows.steps), math.prod(columns.steps)))
        masks.append(pairs)
    return tuple(ops.cast(mask, "bool") for mask in masks)
