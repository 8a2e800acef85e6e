"""What `StringLookup` and `TextVectorization` share: a vocabulary that is given, read from a file or adapted."""

import codecs
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from mirrored.graph.tensor import Array, Tensor, constant
from mirrored.layers.adapting import batches
from mirrored.layers.categories import Lookup
from mirrored.layers.strings import Text, holds_text, to_strings
from mirrored.layers.text.host import HostLayer, from_utf8, to_utf8
from mirrored.ops.checks import positive


class Vocabulary:
    """Maps the ordinary UTF-8 tokens to indices from `start`. It is never mutated, so caches can compare it."""

    def __init__(self, tokens: Iterable[bytes] = (), start: int = 0, idf: Array | None = None) -> None:
        self.numbers = {token: number for number, token in enumerate(tokens, start)}
        self.idf = idf  # the weight of each number, from 0


class VocabularyLayer(HostLayer, Lookup):
    """Base of the lookups on strings: it loads, checks, adapts and saves their vocabulary."""

    _output_modes: ClassVar = (*HostLayer._output_modes, "tf_idf")
    _not_in_config: tuple[str, ...] = ("vocabulary", "idf_weights")
    mask_token: str | None = ""
    oov_token = "[UNK]"
    num_oov_indices = 1

    def _set_up(
        self, max_tokens: int | None, pad_to_max_tokens: bool, encoding: str, vocabulary: Any, idf_weights: Any
    ) -> None:
        self._set_limit(max_tokens, pad_to_max_tokens)
        if self.max_tokens and self.max_tokens <= len(self._special_tokens):
            raise ValueError(f"`max_tokens={max_tokens}` leaves no place beside {self._special_tokens}.")
        try:
            codecs.lookup(encoding)
        except (LookupError, TypeError):
            raise ValueError(f'`encoding` must name an encoding, such as "cp1252", but got {encoding!r}.') from None
        self.encoding = encoding
        self._vocabulary = Vocabulary()
        if vocabulary is not None:
            self.set_vocabulary(vocabulary, idf_weights)
        elif idf_weights is not None:
            raise ValueError("`idf_weights` needs the `vocabulary` that they are for.")

    @property
    def _token_count(self) -> int:
        return len(self._vocabulary.numbers)

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[str]:
        """The token at each index. The special ones are `mask_token`, and `oov_token` for each unknown-token index."""
        return (self._special_tokens if include_special_tokens else []) + list(map(from_utf8, self._vocabulary.numbers))

    def set_vocabulary(self, vocabulary: Any, idf_weights: Any = None) -> None:
        """Use these tokens, or the lines of this file, in order. They may start with the special tokens.

        "tf_idf" needs `idf_weights`, one for each token.
        """
        if isinstance(vocabulary, str | os.PathLike):
            what, given = f"The vocabulary in {vocabulary}", self._tokens_in(vocabulary)
        else:
            what, given = "`vocabulary`", vocabulary if hasattr(vocabulary, "__array__") else list(vocabulary)
        strings = to_strings(what, given)
        if strings.ndim != 1 or not strings.size:
            raise ValueError(f"{what} must be a list of one or more strings, but has shape {strings.shape}.")
        tokens, special = [to_utf8(x, self.encoding) for x in strings], list(map(to_utf8, self._special_tokens))
        ordinary = tokens[len(special) :] if tokens[: len(special)] == special else tokens
        self._check_tokens(what, ordinary)
        self._vocabulary = Vocabulary(ordinary, len(special), self._idf(idf_weights, len(tokens), len(ordinary)))
        self._awaited_size = None

    def _tokens_in(self, path: str | os.PathLike[str]) -> list[str]:
        """Read one token from each whole line, as Keras does. Warn of surrounding spaces, which may be a mistake."""
        lines = _read_lines(path, self.encoding)
        if padded := [number for number, line in enumerate(lines) if len(line) > 1 and line != line.strip(" \t")]:
            warnings.warn(
                f"Line {padded[0] + 1} of {path}, {lines[padded[0]]!r}, starts or ends with white space, which counts "
                "as part of the token. Take it out, or if it is meant, pass the tokens as a list.",
                stacklevel=3,
            )
        return lines

    def _check_tokens(self, what: str, tokens: list[bytes]) -> None:
        if repeated := [from_utf8(token) for token, count in Counter(tokens).items() if count > 1]:
            raise ValueError(f"{what} must not repeat a token, but repeats {repeated[:5]}.")
        if self.mask_token is not None and to_utf8(self.mask_token) in tokens:
            raise ValueError(f"{what} has the mask token {self.mask_token!r} among its words. Take it out.")
        if self.max_tokens and (size := len(self._special_tokens) + len(tokens)) > self.max_tokens:
            raise ValueError(f"{what} has {size} tokens with the special ones, but `max_tokens` is {self.max_tokens}.")

    def _idf(self, weights: Any, given: int, ordinary: int) -> Array | None:
        """The IDF weight of each index. Unknown tokens get the mean, unless they were given a weight."""
        if (weights is None) == (self.output_mode == "tf_idf"):
            raise ValueError('`idf_weights` must come with a vocabulary if `output_mode` is "tf_idf", and only then.')
        if weights is None:
            return None
        idf = np.asarray(weights, "float32")
        if idf.shape != (given,):
            raise ValueError(f"`idf_weights` needs a number for each of {given} tokens, but has shape {idf.shape}.")
        return np.pad(idf, (len(self._special_tokens) + ordinary - given, 0), constant_values=idf.mean())

    def _documents(self, strings: Array) -> Iterator[list[bytes]]:
        """The tokens of each sample."""
        raise NotImplementedError

    def _adapt(self, data: Any, steps: int | None) -> None:
        counts: Counter[bytes] = Counter()
        containing: Counter[bytes] = Counter()
        documents = 0
        for batch in batches(data, steps):
            strings = to_strings(f"The data that layer {self.name!r} adapts to", batch)
            for tokens in self._documents(np.atleast_1d(strings)):
                counts.update(tokens)
                containing.update(set(tokens) if self.output_mode == "tf_idf" else ())
                documents += 1
        reserved = {to_utf8(token) for token in (self.mask_token, self.oov_token) if token is not None}
        start = len(self._special_tokens)
        ranked = sorted(counts.keys() - reserved, key=lambda token: (counts[token], token), reverse=True)
        ranked = ranked[: self.max_tokens and self.max_tokens - start]
        if not ranked:
            raise ValueError(f"Layer {self.name!r} cannot `adapt` to data with no tokens.")
        idf = [np.log1p(documents / (1 + containing[token])) for token in ranked] if containing else None
        self._vocabulary, self._awaited_size = Vocabulary(ranked, start, self._idf(idf, len(ranked), len(ranked))), None

    def _look_up(self, inputs: Text) -> Tensor:
        self._require_vocabulary()
        idf, depth = self._vocabulary.idf, self._depth
        weights = None if idf is None else constant(np.pad(idf, (0, depth - len(idf))))
        return self._encode(self._numbers(inputs), depth, weights)

    def get_config(self) -> dict[str, Any]:
        tokens, idf = self.get_vocabulary() if self._vocabulary.numbers else None, self._vocabulary.idf
        return super().get_config() | {"vocabulary": tokens, "idf_weights": None if idf is None else idf.tolist()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Make a layer from its config. For an adapted vocabulary Keras stores only the size here."""
        vocabulary = config.get("vocabulary")
        if isinstance(vocabulary, dict) and vocabulary.get("class_name") == "__tuple__":
            vocabulary = vocabulary["config"]["value"]
        if isinstance(vocabulary, str) or not (vocabulary is None or holds_text(vocabulary)):
            raise ValueError(
                f"A config's `vocabulary` must list the tokens, and never name a file: {vocabulary!r:.60}."
            )
        kept = {key: value for key, value in config.items() if key not in ("vocabulary_size", "has_input_vocabulary")}
        layer = super().from_config(kept | {"vocabulary": vocabulary})
        if vocabulary is None and (config.get("vocabulary_size") or 0) > len(layer._special_tokens):
            layer._awaited_size = positive("vocabulary_size", config["vocabulary_size"])
        return layer

    def _load_vocabulary(self, text: bytes | None, idf_weights: Any = None) -> None:
        """Load the vocabulary file that Keras saved beside the config, with one token on each line."""
        if (awaited := self._awaited_size) is None:
            return
        if text is None:
            raise ValueError(f"it lacks the vocabulary that Keras adapted for {self.name!r}. Save it as `.keras`.")
        tokens = text.split(b"\r\n" if text.count(b"\r\n") == awaited - 1 else b"\n")  # as on Windows
        if len(tokens) != awaited:
            raise ValueError(f"layer {self.name!r} needs {awaited} tokens, but the file has {len(tokens)} lines.")
        self.set_vocabulary(list(map(from_utf8, tokens)), None if idf_weights is None else idf_weights[:awaited])


def _read_lines(path: str | os.PathLike[str], encoding: str) -> list[str]:
    """Read a file's lines, with any line endings, dropping a byte order mark and blank lines at the end."""
    try:
        text = Path(path).read_text("utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding)
    except UnicodeError as error:
        raise ValueError(f"Cannot read {path} as {encoding}: {error}. Convert it, or pass `encoding`.") from error
    except OSError as error:
        raise ValueError(f"`vocabulary` must be a list of tokens, or a file with one on each line: {error}") from error
    if "\0" in text:
        raise ValueError(f"Cannot read {path} as {encoding}: it has NUL characters. If it is UTF-16, pass `encoding`.")
    return text.rstrip("\n").split("\n") if text.strip("\n") else []
