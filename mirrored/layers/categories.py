"""Preprocessing layers that map numbers to category indices, and encode those as features."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from mirrored import ops
from mirrored.graph.indexing import take
from mirrored.graph.reductions import require
from mirrored.graph.tensor import Array, Tensor, constant
from mirrored.layers.adapting import pieces
from mirrored.layers.ids import require_exact
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.probing import is_probing
from mirrored.mixed_precision import policy_name
from mirrored.ops.checks import keyword, positive

_ENCODINGS = ("one_hot", "multi_hot", "count")


class Categorical(Layer):
    """Base of the layers that find each input's category, and encode it as `output_mode` says.

    "int" gives the category's index, and "one_hot" a vector with a 1 there. "multi_hot" and "count" give one vector for
    each sample, with whether or how often each category occurs. Vectors are floats, unless `dtype` is "int32" or
    "int64".
    """

    _unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"sparse": (False,)}
    _output_modes: ClassVar[tuple[str, ...]] = ("int", *_ENCODINGS)

    def __init__(self, output_mode: str, sparse: bool, dtype: Any = None, **kwargs: Any) -> None:
        self._integer_dtype = name if (name := policy_name(dtype)) in ("int32", "int64") else None
        super().__init__(sparse=sparse, dtype=None if self._integer_dtype else dtype, **kwargs)
        self.autocast = False
        mode = {"binary": "multi_hot", "tf-idf": "tf_idf"}.get(output_mode, output_mode)
        self.output_mode, self.sparse = keyword("output_mode", mode, self._output_modes), sparse

    def _encode(self, numbers: Tensor, depth: int, weights: Tensor | None = None) -> Tensor:
        """Encode category indices as vectors of width `depth`. An index of -1 is in no category."""
        if self.output_mode == "int":
            return ops.cast(numbers, self._integer_dtype or numbers.dtype)
        dtype = self._integer_dtype or self.compute_dtype
        if self.output_mode == "one_hot":
            is_column = numbers.ndim > 1 and numbers.shape[-1] == 1
            return ops.one_hot(numbers[..., 0] if is_column else numbers, depth, dtype=dtype)
        hot, axis = ops.one_hot(numbers if numbers.ndim else numbers[None], depth), int(numbers.ndim > 1)
        hot = hot if weights is None else hot * weights[..., None]
        return ops.cast((ops.sum if self.output_mode == "count" else ops.max)(hot, axis), dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"dtype": self._integer_dtype} if self._integer_dtype else {})


@catalog.add()
class CategoryEncoding(Categorical):
    """Encodes integers from 0 to `num_tokens` - 1 as vectors of size `num_tokens`.

    `output_mode="one_hot"` gives a vector for each integer. "multi_hot" and "count" give one for each sample, with
    whether or how often each integer occurs.
    """

    _output_modes = _ENCODINGS

    def __init__(
        self, num_tokens: int | None = None, output_mode: str = "multi_hot", sparse: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(output_mode, sparse, **kwargs)
        self.num_tokens = positive("num_tokens", num_tokens)

    @property
    def _largest_id(self) -> float:  # type: ignore[override]
        return self.num_tokens - 1

    def call(self, inputs: Tensor, count_weights: Any = None) -> Tensor:
        """Encode `inputs`. In "count" mode, `count_weights` gives the amount that each of them adds."""
        if count_weights is not None and self.output_mode != "count":
            raise ValueError(f'`count_weights` needs `output_mode="count"`, but it is {self.output_mode!r}.')
        x, weights = ops.convert_to_tensor(inputs), None if count_weights is None else ops.array(count_weights)
        require_exact(x, self)
        message = f"Layer {self.name!r} takes categories from 0 to {self.num_tokens - 1}, but got {{value}}."
        require((x >= 0) & (x < self.num_tokens), x, message)
        return self._encode(ops.cast(x, "int32"), self.num_tokens, weights)


@catalog.add()
class Discretization(Categorical):
    """Maps each number to the index of its bin. A bin includes its lower boundary; the outer ones are unbounded.

    Pass `bin_boundaries`, or pass `num_bins` and call `adapt`, whose quantiles are exact whatever `epsilon` is.
    `output_mode` is "int", or an encoding as in `CategoryEncoding`.

    Numbers are compared in float32, so subtract an offset first from large ones, such as timestamps.
    """

    def __init__(
        self,
        bin_boundaries: Sequence[float] | None = None,
        num_bins: int | None = None,
        epsilon: float = 0.01,
        output_mode: str = "int",
        sparse: bool = False,
        dtype: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(output_mode, sparse, dtype=dtype, name=name)
        if (bin_boundaries is None) == (num_bins is None):
            raise ValueError("Discretization needs either `bin_boundaries`, or `num_bins` and a call to `adapt`.")
        self.num_bins, self.epsilon = None if num_bins is None else positive("num_bins", num_bins), epsilon
        self._set_boundaries(bin_boundaries)

    def _set_boundaries(self, boundaries: Any) -> None:
        if boundaries is not None and (np.ndim(boundaries) != 1 or not np.all(np.diff(boundaries) >= 0)):
            raise ValueError(f"`bin_boundaries` must be a list of numbers in rising order, but got {boundaries!r}.")
        self.bin_boundaries = None if boundaries is None else np.asarray(boundaries, float).tolist()

    def adapt(self, data: Any, steps: int | None = None) -> None:
        """Set the boundaries to quantiles of `data`: an array, or the first `steps` of an iterable of batches."""
        if self.num_bins is None:
            raise ValueError(f"Layer {self.name!r} was given `bin_boundaries`. Give it `num_bins` to `adapt` it.")
        values = np.concatenate([np.empty(0, "float32"), *(x.ravel() for x in pieces(data, "float32", steps))])
        if not values.size or not np.isfinite(values).all():
            raise ValueError(f"Layer {self.name!r} cannot `adapt` to data that are empty, infinite or NaN.")
        shares = np.arange(1, self.num_bins) / self.num_bins
        self._set_boundaries(np.quantile(values, shares, method="interpolated_inverted_cdf"))

    def call(self, inputs: Tensor) -> Tensor:
        if self.bin_boundaries is None and not is_probing():
            raise ValueError("it has no bins yet. Call its `adapt` first.")
        boundaries = constant(self.bin_boundaries or [], "float32")
        bins = ops.searchsorted(boundaries, ops.cast(inputs, "float32"), "right")
        return self._encode(bins, self.num_bins or len(boundaries) + 1)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Make a layer from its config, which after `adapt` has both `num_bins` and `bin_boundaries`."""
        if config.get("num_bins") is None:
            return super().from_config(config)
        layer = super().from_config(config | {"bin_boundaries": None})
        layer._set_boundaries(config.get("bin_boundaries"))
        return layer


class Lookup(Categorical):
    """Base of the layers that map tokens to their indices in a vocabulary.

    The first indices go to `mask_token`, if there is one, and to `num_oov_indices` out-of-vocabulary buckets.
    """

    mask_token: Any
    oov_token: Any
    num_oov_indices: int
    _awaited_size: int | None = None  # while a Keras file loads: the size of the vocabulary that is still to be read

    @property
    def _token_count(self) -> int:
        """The size of the vocabulary without the special tokens."""
        raise NotImplementedError

    def _set_limit(self, max_tokens: int | None, pad_to_max_tokens: bool) -> None:
        self.max_tokens = None if max_tokens is None and not pad_to_max_tokens else positive("max_tokens", max_tokens)
        self.pad_to_max_tokens = pad_to_max_tokens

    def _set_special_tokens(self, mask_token: Any, oov_token: Any, num_oov_indices: int) -> None:
        self.mask_token, self.oov_token = mask_token, oov_token
        self.num_oov_indices = 0 if num_oov_indices == 0 else positive("num_oov_indices", num_oov_indices)

    def _checked_invert(self, invert: bool) -> bool:
        if invert and self.output_mode != "int":
            raise ValueError(f'`invert` needs `output_mode="int"`, but it is {self.output_mode!r}.')
        return invert

    @property
    def _special_tokens(self) -> list[Any]:
        """The tokens that precede the vocabulary. Only the "int" mode gives the mask token an index."""
        masks = [self.mask_token] if self.mask_token is not None and self.output_mode == "int" else []
        return masks + [self.oov_token] * self.num_oov_indices

    def vocabulary_size(self) -> int:
        """The number of indices, including those of the mask token and the out-of-vocabulary buckets."""
        return self._awaited_size or len(self._special_tokens) + self._token_count

    @property
    def _depth(self) -> int:
        """The width of a one-hot, multi-hot or count vector."""
        return self.max_tokens if self.max_tokens and self.pad_to_max_tokens else self.vocabulary_size()

    def _require_vocabulary(self) -> None:
        """Raise if there is no vocabulary. Shape inference needs none, unless the shape depends on its size."""
        has_shape = self.output_mode == "int" or self.pad_to_max_tokens or self._awaited_size
        if not self._token_count and not (has_shape and is_probing()):
            raise ValueError("it has no vocabulary yet. Pass `vocabulary`, or call its `adapt` first.")


@catalog.add()
class IntegerLookup(Lookup):
    """Maps arbitrary integers, such as product codes, to their indices in a vocabulary.

    - `vocabulary`: the integers, in order. Without it, call `adapt`.
    - `max_tokens`: a limit on the number of indices, including the special ones.
    - `mask_token`: the padding value, if any, which gets index 0.
    - `num_oov_indices`: how many indices come next, for integers outside the vocabulary. With 0, those raise.
    - `invert`: map indices back to integers, and unknown ones to `oov_token`.
    - `output_mode`: "int", or an encoding as in `CategoryEncoding`, which `pad_to_max_tokens` widens to `max_tokens`.
    """

    _unsupported: ClassVar = Categorical._unsupported | {
        "vocabulary_dtype": ("int64",),
        "idf_weights": (None,),
        "oov_method": ("floormod",),
        "salt": (None,),
    }
    _input_dtype = "int64"
    _not_in_config = ("vocabulary", "vocabulary_dtype", "idf_weights")

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: int | None = None,
        oov_token: int = -1,
        vocabulary: Any = None,
        vocabulary_dtype: str = "int64",
        idf_weights: None = None,
        invert: bool = False,
        output_mode: str = "int",
        sparse: bool = False,
        pad_to_max_tokens: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_mode, sparse, vocabulary_dtype=vocabulary_dtype, idf_weights=idf_weights, **kwargs)
        self.invert = self._checked_invert(invert)
        self._set_limit(max_tokens, pad_to_max_tokens)
        self._set_special_tokens(mask_token, oov_token, num_oov_indices)
        self._tokens: Array = np.empty(0, "int64")
        if vocabulary is not None:
            self.set_vocabulary(vocabulary)

    @property
    def _largest_id(self) -> float:  # type: ignore[override]
        return max(-int(self._tokens.min(initial=0)), int(self._tokens.max(initial=0)))

    @property
    def _token_count(self) -> int:
        return len(self._tokens)

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[int]:
        """The token at each index. The special ones are `mask_token`, and `oov_token` for each unknown-token index."""
        return (self._special_tokens if include_special_tokens else []) + self._tokens.tolist()

    def set_vocabulary(self, vocabulary: Any) -> None:
        """Use these integers, in order. They may start with the special tokens, as `get_vocabulary` does."""
        tokens, special = np.asarray(vocabulary), self._special_tokens
        if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "biuf" or np.any(tokens % 1):
            raise ValueError(f"`vocabulary` must be a list of one or more integers, but got {vocabulary!r:.60}.")
        tokens = tokens[len(special) if tokens[: len(special)].tolist() == special else 0 :].astype("int64")
        counts = Counter([*tokens.tolist(), self.mask_token])
        if repeated := [token for token, count in counts.items() if count > 1]:
            raise ValueError(f"`vocabulary` must not repeat a token or hold `mask_token`, but has {repeated[:5]}.")
        if self.max_tokens and len(special) + len(tokens) > self.max_tokens:
            raise ValueError(f"`max_tokens` is {self.max_tokens}, but there are {len(special) + len(tokens)} tokens.")
        self._tokens, self._awaited_size = tokens, None

    def adapt(self, data: Any, steps: int | None = None) -> None:
        """Learn the vocabulary from an array, or the first `steps` of an iterable of batches.

        The most frequent integers come first, and among equally frequent ones the largest.
        """
        if self.max_tokens and self.max_tokens <= len(self._special_tokens):
            raise ValueError(f"`max_tokens={self.max_tokens}` leaves no place beside the mask's and the buckets.")
        counts: Counter[Any] = Counter()
        for piece in pieces(data, "int64", steps):
            counts.update(dict(zip(*(x.tolist() for x in np.unique(piece, return_counts=True)), strict=True)))
        ranked = sorted(counts.keys() - {self.mask_token, self.oov_token}, key=lambda token: (-counts[token], -token))
        if not ranked:
            raise ValueError(f"Layer {self.name!r} cannot `adapt` to data with no tokens.")
        self.set_vocabulary((self._special_tokens + ranked)[: self.max_tokens])

    def call(self, inputs: Tensor) -> Tensor:
        self._require_vocabulary()
        require_exact(ops.convert_to_tensor(inputs), self)
        x = ops.cast(inputs, "int64")
        if self.invert:
            table = constant([*self.get_vocabulary(), self.oov_token], "int64")
            return take(table, ops.where((x >= 0) & (x < len(table)), x, len(table) - 1), checked=True)
        return self._encode(self._places(x), self._depth)

    def _places(self, x: Tensor) -> Tensor:
        order, start = np.argsort(self._tokens), len(self._special_tokens)
        rank = ops.searchsorted(constant(self._tokens[order], "int64"), x, "right")
        # A value below every token has rank 0, so both tables start with a dummy entry.
        nearest, place = (
            take(constant(np.append(0, table), "int64"), rank, checked=True)
            for table in (self._tokens[order], start + order)
        )
        is_known = (rank > 0) & (nearest == x)
        if self.mask_token is not None:
            is_mask = x == self.mask_token
            place, is_known = ops.where(is_mask, 0 if self.output_mode == "int" else -1, place), is_known | is_mask
        if not self.num_oov_indices:
            require(is_known, x, f"Layer {self.name!r} has no {{value}} in its vocabulary, and `num_oov_indices=0`.")
            return place
        return ops.where(is_known, place, start - self.num_oov_indices + x % self.num_oov_indices)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"vocabulary": self._tokens.tolist() or None}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Make a layer from its config. For an adapted vocabulary Keras stores only the size here."""
        layer = super().from_config({key: value for key, value in config.items() if key != "vocabulary_size"})
        if config.get("vocabulary") is None and (size := config.get("vocabulary_size")):
            layer._awaited_size = positive("vocabulary_size", size)
        return layer

    def _load_vocabulary(self, text: bytes | None) -> None:
        """Load the vocabulary file that Keras saved beside the config, if any, with one token on each line."""
        if text is not None:
            awaited = self._awaited_size
            self.set_vocabulary([int(token) for token in text.split()])
            if awaited not in (None, size := self.vocabulary_size()):
                raise ValueError(f"layer {self.name!r} needs {awaited} tokens, but the file has {size}.")
        elif self._awaited_size:
            raise ValueError(f"it lacks the vocabulary that Keras adapted for {self.name!r}. Save it as `.keras`.")
