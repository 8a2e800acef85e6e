"""Splitting text into tokens. As in Keras, only ASCII's capitals, punctuation and white space count as such."""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirrored.layers.text.host import from_utf8, to_utf8

STANDARDIZATIONS = ("lower_and_strip_punctuation", "lower", "strip_punctuation", None)
SPLITS = ("whitespace", "character", None)

_PUNCTUATION = string.punctuation.encode()


@dataclass(frozen=True)
class Tokenizer:
    """Splits UTF-8 `bytes` into tokens. The methods of `bytes` affect only ASCII, which matches Keras."""

    standardize: str | Callable[..., Any] | None
    split: str | Callable[..., Any] | None
    widths: tuple[int, ...]  # of the n-grams

    def __call__(self, rows: Sequence[Sequence[bytes]]) -> list[list[bytes]]:
        """The tokens of each row. A row is one text, or with no `split` the words themselves."""
        texts = self._standardized([text for row in rows for text in row])
        if self.split is None:
            width = len(rows[0])
            return [self._ngrams(texts[index * width : (index + 1) * width]) for index in range(len(rows))]
        return [self._ngrams(words) for words in self._words(texts)]

    def _standardized(self, texts: list[bytes]) -> list[bytes]:
        if callable(self.standardize):
            return _tokens("standardize", _applied("standardize", self.standardize, texts))
        if "lower" in (self.standardize or ""):
            texts = [text.lower() for text in texts]
        if "strip_punctuation" in (self.standardize or ""):
            texts = [text.translate(None, _PUNCTUATION) for text in texts]
        return texts

    def _words(self, texts: list[bytes]) -> list[list[bytes]]:
        if callable(self.split):
            return [_tokens("split", words) for words in _applied("split", self.split, texts)]
        if self.split == "character":
            return [list(map(to_utf8, from_utf8(text))) for text in texts]
        return [text.split() for text in texts]

    def _ngrams(self, words: list[bytes]) -> list[bytes]:
        if self.widths == (1,):
            return words
        return [b" ".join(words[start : start + n]) for n in self.widths for start in range(len(words) - n + 1)]


def _applied(name: str, function: Callable[..., Any], texts: list[bytes]) -> Any:
    """A user's function takes a NumPy array of strings, and gives a result for each."""
    results = function(np.array(list(map(from_utf8, texts)), str))
    if isinstance(results, str | bytes) or not hasattr(results, "__len__") or len(results) != len(texts):
        raise ValueError(f"`{name}` is given an array of {len(texts)} strings, and must give a result for each.")
    return results


def _tokens(name: str, values: Any) -> list[bytes]:
    if isinstance(values, str | bytes) or not all(isinstance(value, str | bytes) for value in values):
        wanted = "a list of strings" if name == "split" else "a string"
        raise ValueError(f"`{name}` must give {wanted} for each text, but gave {values!r:.60}.")
    return list(map(to_utf8, values))
