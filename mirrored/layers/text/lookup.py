"""Mapping strings to indices."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from mirrored.graph.tensor import Array, as_tensor
from mirrored.layers.layer import catalog
from mirrored.layers.probing import is_probing
from mirrored.layers.strings import Text
from mirrored.layers.text.hashing import bucket, checked_salt
from mirrored.layers.text.host import number_each, to_utf8
from mirrored.layers.text.vocabulary import VocabularyLayer


@catalog.add()
class StringLookup(VocabularyLayer):
    """Maps strings to their indices in a vocabulary.

    - `vocabulary`: a list of strings, or the path of a file in `encoding` with one on each line. Without it, call
      `adapt`.
    - `max_tokens`: a limit on the number of indices, including the special ones.
    - `mask_token`: the padding string, if any, which gets index 0.
    - `num_oov_indices`: how many indices come next, for strings outside the vocabulary. With 0, those raise.
    - `invert`: map indices back to an array of strings, and unknown ones to `oov_token`.
    - `output_mode`: "int", "tf_idf", or an encoding as in `CategoryEncoding`. `pad_to_max_tokens` widens the vectors to
      `max_tokens`.
    """

    _unsupported: ClassVar = VocabularyLayer._unsupported | {"oov_method": ("floormod", "farmhash")}

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: str | None = None,
        oov_token: str = "[UNK]",
        vocabulary: Any = None,
        idf_weights: Any = None,
        invert: bool = False,
        output_mode: str = "int",
        pad_to_max_tokens: bool = False,
        sparse: bool = False,
        encoding: str = "utf-8",
        name: str | None = None,
        salt: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_mode, sparse, name=name, **kwargs)
        self.invert = self._checked_invert(invert)
        if not isinstance(mask_token, str | None) or not isinstance(oov_token, str):
            raise ValueError(f"`mask_token` and `oov_token` must be strings, but got {mask_token!r} and {oov_token!r}.")
        self._set_special_tokens(mask_token, oov_token, num_oov_indices)
        self.salt = checked_salt(salt)
        if invert:
            self._input_dtype = "int64"
        self._set_up(max_tokens, pad_to_max_tokens, encoding, vocabulary, idf_weights)

    def adapt(self, data: Any, steps: int | None = None) -> None:
        """Learn the vocabulary from an array, or the first `steps` of an iterable of batches.

        The most frequent strings come first, and equally frequent ones are in reverse order of their bytes.
        """
        self._adapt(data, steps)

    def _documents(self, strings: Array) -> Iterator[list[bytes]]:
        for row in strings.reshape(len(strings), -1).tolist() if strings.size else ():
            yield [to_utf8(value, self.encoding) for value in row]

    def _number(self, values: Array) -> Array:
        return number_each(self._place, values)

    def _place(self, value: str | bytes) -> int:
        token, buckets = to_utf8(value, self.encoding), self.num_oov_indices
        if (place := self._vocabulary.numbers.get(token)) is not None:
            return place
        if self.mask_token is not None and token == to_utf8(self.mask_token):
            return 0 if self.output_mode == "int" else -1
        if not buckets:
            raise ValueError(f"Layer {self.name!r} has no {value!r:.60} in its vocabulary, and `num_oov_indices=0`.")
        return len(self._special_tokens) - buckets + (bucket(token, buckets, self.salt) if buckets > 1 else 0)

    def call(self, inputs: Any) -> Any:
        return self._inverted(inputs) if self.invert else self._look_up(inputs)

    def _inverted(self, inputs: Any) -> Any:
        self._require_vocabulary()
        x = as_tensor(inputs)
        if is_probing():
            return Text(x)
        if x.data is None:
            raise ValueError("a step cannot give strings. Call this layer on the numbers that `predict` returns.")
        places, tokens = x.data.astype("int64"), np.array([*self.get_vocabulary(), self.oov_token], object)
        return np.asarray(tokens[np.where((places >= 0) & (places < len(tokens)), places, -1)], object)
