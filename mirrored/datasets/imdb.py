"""IMDB: 50,000 film reviews, each for or against, collected by Andrew Maas and colleagues. Words are ranks."""

import json
import os

import numpy as np

from mirrored.datasets.sources import checked_file
from mirrored.graph.tensor import Array

__all__ = ["get_word_index", "load_data"]

_SHA256 = "69664113be75683a8fe16e3ed0ab59fda8886cb3cd7ada244f7d9544e4676b9f"
_INDEX_MD5 = "bfafd718b763782e994055a2d397834f"

_Reviews = list[list[int]]


def load_data(
    path: str | os.PathLike[str] = "imdb.npz",
    num_words: int | None = None,
    skip_top: int = 0,
    maxlen: int | None = None,
    seed: int = 113,
    start_char: int | None = 1,
    oov_char: int | None = 2,
    index_from: int = 3,
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Load the reviews as `(x_train, y_train), (x_test, y_test)`. A review is a list of tokens, and a label is 0 or 1.

    - `path`: the file's name in the folder that `MIRRORED_DATA` names, or else in the cache.
    - `num_words`, `skip_top`: keep only the tokens from `skip_top` up to, but not including, `num_words`.
    - `maxlen`: keep only the reviews that are shorter than this.
    - `seed`: for the order of the reviews.
    - `start_char`: the token that starts each review, or None for none.
    - `oov_char`: the token that replaces those that are not kept, or None to drop them.
    - `index_from`: a word's token is this plus its rank in `get_word_index()`.

    Reviews differ in length, so use `utils.pad_sequences` before `fit`.
    """
    generator, start = np.random.RandomState(seed), [] if start_char is None else [start_char]  # for Keras's order
    halves: list[tuple[_Reviews, Array]] = []
    # Unpickling is safe here, because the file's hash has been checked.
    with np.load(checked_file("imdb.npz", _SHA256, path), allow_pickle=True) as file:
        for half in ("train", "test"):
            reviews = [start + [rank + index_from for rank in ranks] for ranks in file[f"x_{half}"]]
            rows = [row for row in generator.permutation(len(reviews)) if not maxlen or len(reviews[row]) < maxlen]
            if not rows:
                raise ValueError(f"No review is shorter than `maxlen={maxlen}`. To cut them, use `pad_sequences`.")
            halves.append(([reviews[row] for row in rows], file[f"y_{half}"][rows]))
    known = range(skip_top, num_words or max(max(review) for reviews, _ in halves for review in reviews))
    train, test = ((_restricted(reviews, known, oov_char), labels) for reviews, labels in halves)
    return train, test


def _restricted(reviews: _Reviews, known: range, oov_char: int | None) -> Array:
    low, high = known.start, known.stop
    if oov_char is None:
        lists = ([token for token in review if low <= token < high] for review in reviews)
    else:
        lists = ([token if low <= token < high else oov_char for token in review] for review in reviews)
    return np.fromiter(lists, object, len(reviews))


def get_word_index(path: str | os.PathLike[str] = "imdb_word_index.json") -> dict[str, int]:
    """Return a dict from each word to its rank by frequency, from 1 for the commonest."""
    return json.loads(checked_file("imdb_word_index.json", _INDEX_MD5, path, "md5").read_bytes())
