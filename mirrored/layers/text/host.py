"""The base of the layers that map their inputs to indices on the host, and encode those on the device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mirrored import ops
from mirrored.graph.indexing import scatter_add
from mirrored.graph.tensor import Array, Shape, Tensor, as_tensor, constant
from mirrored.graph.trace import active_trace
from mirrored.layers.categories import Categorical
from mirrored.layers.probing import is_probing
from mirrored.layers.strings import STRING, Text, holds_text

# Returns the step input that will hold a layer's indices for a traced input. A step puts one in its trace's notes,
# under the key `HostLayer`.
Supplier = Callable[["HostLayer", Tensor], Tensor]


class HostLayer(Categorical):
    """On values, it computes at once. In a step, the data pipeline has already called `_number` on the batch."""

    _input_dtype: str | None = STRING
    _takes_numbers = False

    def _number(self, values: Array) -> Array:
        """The index of each value, or -1 for none. The result must keep axis 0."""
        raise NotImplementedError

    def _numbered_shape(self, shape: Shape) -> Shape:
        """The shape that `_number` would return, for shape inference."""
        return shape

    def _run(self, /, inputs: Any, **kwargs: Any) -> Any:
        is_text = not isinstance(inputs, Text) and holds_text(inputs)
        return super()._run(Text.of(inputs) if is_text else inputs, **kwargs)

    def _numbers(self, inputs: Any) -> Tensor:
        if not isinstance(inputs, Text) and not self._takes_numbers:
            found = getattr(inputs, "dtype", type(inputs).__name__)
            raise ValueError(
                f'expected strings, but got {found}. If they come from an `Input`, give it dtype="string".'
            )
        x = inputs if isinstance(inputs, Text) else as_tensor(inputs)
        if x.is_known if isinstance(x, Text) else x.data is not None:
            return constant(self._number(x.numpy()), "int64")
        if is_probing():
            return active_trace().placeholder(self._numbered_shape(x.shape), "int64")
        supplier: Supplier | None = active_trace().notes.get(HostLayer)
        if supplier is None:
            raise ValueError("it runs on the host, so call it on the data before they reach this compiled code.")
        return ops.cast(supplier(self, x.places if isinstance(x, Text) else x), "int64")

    def _encode(self, numbers: Tensor, depth: int, weights: Tensor | None = None) -> Tensor:
        if self.output_mode in ("int", "one_hot"):
            return super()._encode(numbers, depth)
        if numbers.ndim > 2:
            raise ValueError(f"`output_mode={self.output_mode!r}` takes at most 2 axes, but got {numbers.shape}.")
        # A scatter-add costs O(tokens), where summing one-hot vectors would cost O(tokens * depth).
        rows = numbers if numbers.ndim == 2 else ops.reshape(numbers, (1, numbers.size))
        counts = scatter_add(ops.cast(rows >= 0, "float32")[..., None], ops.cast(ops.maximum(rows, 0), "int32"), depth)
        counts = ops.reshape(counts, (*numbers.shape[:-1], depth))
        counts = ops.minimum(counts, 1) if self.output_mode == "multi_hot" else counts
        return ops.cast(counts if weights is None else counts * weights, self._integer_dtype or self.compute_dtype)


def to_utf8(value: str | bytes, encoding: str = "utf-8") -> bytes:
    """Tokens are compared, sorted and hashed in UTF-8, as in TensorFlow. Bytes arrive in the given `encoding`."""
    if isinstance(value, bytes):
        try:
            value = value.decode(encoding)
        except UnicodeError as error:
            raise ValueError(f"Cannot read {value!r:.60} as {encoding}: {error}. Set the layer's `encoding`.") from None
    return value.encode("utf-8", "surrogatepass")


def from_utf8(token: bytes) -> str:
    return token.decode("utf-8", "surrogatepass")


def number_each(number: Callable[[Any], int], values: Array, dtype: str = "int32") -> Array:
    """Apply `number` to every value, but only once to each distinct one, since columns repeat a lot."""
    items = values.ravel().tolist()
    numbers = {item: number(item) for item in dict.fromkeys(items)}
    return np.fromiter(map(numbers.__getitem__, items), dtype, len(items)).reshape(values.shape)
