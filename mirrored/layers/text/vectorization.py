"""From raw text to token indices or bags of words."""

import sys
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np

from mirrored import ops
from mirrored.graph.tensor import Array, Shape, Tensor
from mirrored.layers.layer import catalog
from mirrored.layers.probing import sample_length
from mirrored.layers.strings import Text
from mirrored.layers.text.host import to_utf8
from mirrored.layers.text.tokens import SPLITS, STANDARDIZATIONS, Tokenizer
from mirrored.layers.text.vocabulary import VocabularyLayer
from mirrored.ops.checks import one_of, positive
from mirrored.serialization import deserialize_keras_object, serialize_keras_object

_CHUNK = 256  # texts that are split at a time
_CACHE_BYTES, _ENTRY_BYTES = 512 << 20, 200


class _Cache:
    """The token indices of the texts seen so far, so that a dataset is tokenized only in its first epoch.

    Once full, it stops growing. Eviction would miss every time, since each epoch reads the texts in turn.
    """

    def __init__(self, settings: Any = None) -> None:
        self.settings, self._room = settings, _CACHE_BYTES
        self.rows: dict[tuple[Any, ...], Array] = {}

    def add(self, texts: tuple[Any, ...], numbers: Array) -> None:
        if self._room > 0:
            self.rows[texts] = numbers
            self._room -= sum(map(sys.getsizeof, texts)) + numbers.nbytes + _ENTRY_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()


@catalog.add()
class TextVectorization(VocabularyLayer):
    """Turns `(batch,)` raw strings into sequences of token indices, or into bags of words.

    - `standardize`: "lower_and_strip_punctuation", "lower", "strip_punctuation", None, or a function that takes a NumPy
      array of strings and returns a string for each.
    - `split`: "whitespace", "character", None, or such a function that returns a list of tokens for each.
    - `ngrams`: `n` for all n-grams up to that width, or a tuple of widths.
    - `output_mode`: "int" gives a sequence in which 0 is padding and 1 any unknown token. "multi_hot", "count" and
      "tf_idf" give a bag of words.
    - `output_sequence_length`: pad or truncate to this length. By default, it is the longest of the texts that arrive
      together.
    - `vocabulary`: a list of tokens, or the path of a file with one on each line. Without it, call `adapt`.
    - `max_tokens`: a limit on the number of indices, including the special ones.
    """

    _unsupported: ClassVar = VocabularyLayer._unsupported | {"ragged": (False,)}

    def __init__(
        self,
        max_tokens: int | None = None,
        standardize: Any = "lower_and_strip_punctuation",
        split: Any = "whitespace",
        ngrams: Any = None,
        output_mode: str = "int",
        output_sequence_length: int | None = None,
        pad_to_max_tokens: bool = False,
        vocabulary: Any = None,
        idf_weights: Any = None,
        sparse: bool = False,
        ragged: bool = False,
        encoding: str = "utf-8",
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_mode, sparse, ragged=ragged, name=name, **kwargs)
        self.standardize = (
            standardize if callable(standardize) else one_of("standardize", standardize, STANDARDIZATIONS)
        )
        self.split = split if callable(split) else one_of("split", split, SPLITS)
        if isinstance(ngrams, list | tuple):
            self.ngrams: Any = tuple(positive("ngrams", width) for width in ngrams)
        else:
            self.ngrams = None if ngrams is None else positive("ngrams", ngrams)
        length, self.ragged = output_sequence_length, ragged
        if length is not None and self.output_mode != "int":
            raise ValueError(f'`output_sequence_length` needs `output_mode="int"`, but it is {output_mode!r}.')
        self.output_sequence_length = None if length is None else positive("output_sequence_length", length)
        self._cache = _Cache()
        self._set_up(max_tokens, pad_to_max_tokens, encoding, vocabulary, idf_weights)

    @property
    def _tokenizer(self) -> Tokenizer:
        widths = self.ngrams if isinstance(self.ngrams, tuple) else tuple(range(1, (self.ngrams or 1) + 1))
        return Tokenizer(self.standardize, self.split, widths)

    def adapt(self, data: Any, batch_size: int | None = None, steps: int | None = None) -> None:
        """Learn the vocabulary, most frequent first, from texts or the first `steps` of an iterable of batches."""
        self._adapt(data, steps)

    def _documents(self, strings: Array) -> Iterator[list[bytes]]:
        return self._tokens_of(self._rows(strings if strings.ndim > 1 else strings[:, None]))

    def _rows(self, strings: Array) -> list[tuple[Any, ...]]:
        """Group the strings into one tuple for each sequence of tokens."""
        samples = self._samples(strings.shape)
        return list(map(tuple, strings.reshape(samples[0] if samples else 1, -1).tolist())) if strings.size else []

    def _samples(self, shape: Shape) -> Shape:
        """The batch part of the inputs' shape, which is () for a single sequence."""
        if len(shape) > 2 or (self.split is not None and shape[1:] not in ((), (1,))):
            wanted = "a row of words" if self.split is None else "one string"
            raise ValueError(f"expected {wanted} for each sample, but got shape {shape}.")
        return shape[:-1] if self.split is None else shape[:1]

    def _tokens_of(self, rows: list[tuple[Any, ...]]) -> Iterator[list[bytes]]:
        tokenize, encoding = self._tokenizer, self.encoding
        for start in range(0, len(rows), _CHUNK):
            yield from tokenize([[to_utf8(text, encoding) for text in row] for row in rows[start : start + _CHUNK]])

    def _sequences(self, rows: list[tuple[Any, ...]]) -> list[Array]:
        length = self.output_sequence_length
        if self._cache.settings != (settings := (self._vocabulary, self._tokenizer, length, self.encoding)):
            self._cache = _Cache(settings)
        cache, place, unknown = self._cache, self._vocabulary.numbers.get, len(self._special_tokens) - 1
        made, new = {}, [row for row in dict.fromkeys(rows) if row not in cache.rows]
        for row, tokens in zip(new, self._tokens_of(new), strict=True):
            made[row] = np.array([place(x, unknown) if x else self._padding for x in tokens[:length]], "int32")
            cache.add(row, made[row])
        return [made[row] if row in made else cache.rows[row] for row in rows]

    @property
    def _padding(self) -> int:
        return 0 if self.output_mode == "int" else -1

    def _number(self, values: Array) -> Array:
        sequences = self._sequences(self._rows(values))
        width = self.output_sequence_length or max([1, *map(len, sequences)])
        if self.output_mode not in ("int", "one_hot") and self.split is not None:
            width = 1 << (width - 1).bit_length()  # padding changes no bag of words, and few widths need few compiles
        numbers = np.full((*self._samples(values.shape), width), self._padding, "int32")
        for row, sequence in zip(numbers.reshape(-1, width), sequences, strict=False):
            row[: len(sequence)] = sequence
        return numbers

    def _numbered_shape(self, shape: Shape) -> Shape:
        samples, width = self._samples(shape), self.output_sequence_length
        if width is None and self.split is None:
            width = sum(max((shape or (1,))[-1] - n + 1, 0) for n in self._tokenizer.widths) or 1
        return (*samples, width or sample_length())

    def call(self, inputs: Text) -> Tensor:
        if self.output_mode != "one_hot" or self.split is None:
            return self._look_up(inputs)
        self._require_vocabulary()  # the axis of the tokens stays, even where the longest text has only one
        return ops.one_hot(self._numbers(inputs), self._depth, dtype=self._integer_dtype or self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {name: serialize_keras_object(getattr(self, name)) for name in _FUNCTIONS}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if isinstance(ngrams := config.get("ngrams"), dict):  # Keras's form of a tuple
            config = config | {"ngrams": ngrams["config"]["value"]}
        return super().from_config(config | {n: deserialize_keras_object(config[n]) for n in _FUNCTIONS if n in config})


_FUNCTIONS = ("standardize", "split")
