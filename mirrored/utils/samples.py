"""The data set behind the `*_dataset_from_*` functions."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from mirrored import seeds, tree
from mirrored.graph.tensor import Array
from mirrored.training.arguments import check_counts
from mirrored.training.py_dataset import PyDataset

_OF_TF_DATA = ("batch", "cache", "map", "prefetch", "repeat", "shuffle", "skip", "take", "unbatch")


class Samples(PyDataset):
    """`load(numbers)` makes a batch of these samples. With `shuffle`, each pass takes them in a new order."""

    def __init__(
        self,
        load: Callable[[Array], Any],
        size: int,
        batch_size: int | None,
        shuffle: bool,
        seed: int | None,
        workers: int = 1,
    ) -> None:
        super().__init__(workers)
        check_counts(1, batch_size=batch_size)
        self._load, self._size, self._batch_size = load, size, batch_size
        self._seed = None if not shuffle else seeds.next_seed() if seed is None else seed
        self._iterations = count()
        self._start_pass(None, 0)

    def __len__(self) -> int:
        return -(-self._size // (self._batch_size or 1))

    def __getitem__(self, index: int) -> Any:
        start = range(len(self))[index] * (self._batch_size or 1)
        batch = self._load(self._order[start : start + (self._batch_size or 1)])
        return batch if self._batch_size else tree.map_structure(lambda array: array[0], batch)

    def __iter__(self) -> Iterator[Any]:
        self._start_pass(None, next(self._iterations))
        return super().__iter__()

    def _start_pass(self, seed: int | None, number: int) -> Sequence[int]:
        """The batches stay in order: whether to shuffle was said when the data set was made."""
        self._order = np.arange(self._size)
        if self._seed is not None:
            np.random.default_rng([self._seed, seed or 0, number]).shuffle(self._order)
        return range(len(self))

    def __getattr__(self, name: str) -> Any:
        hint = (
            " It is a `utils.PyDataset`, not a `tf.data.Dataset`: pass it to `fit` as it is, preprocess with layers "
            "in the model, and look at batches by index or with `itertools.islice`."
        )
        raise AttributeError(f"This data set has no attribute {name!r}.{hint if name in _OF_TF_DATA else ''}")


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, but got {value!r}.")
