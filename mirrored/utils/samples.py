"""The data set behind the `*_dataset_from_*` functions."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any, Self

import numpy as np

from mirrored import seeds, tree
from mirrored.graph.tensor import Array, Tensor
from mirrored.omitted import omits
from mirrored.training.arguments import check_counts
from mirrored.training.py_dataset import PyDataset, Shard


@omits(
    {
        "unbatch padded_batch rebatch": "Pass `batch_size` to the function that makes the data set.",
        "element_spec": "Look at the arrays of a batch, such as `dataset[0]`.",
        "repeat": "Pass `steps_per_epoch` to `fit`, which repeats the data as needed.",
        "concatenate enumerate filter flat_map interleave reduce shard window zip": (
            "This is a `utils.PyDataset`, not a `tf.data.Dataset`: loop over it, or wrap it in a PyDataset of yours."
        ),
    }
)
class Batches(PyDataset):
    """Batches of NumPy arrays, with those methods of a `tf.data.Dataset` that scripts chain onto one."""

    _is_batched = True  # otherwise each item is a single sample

    def __init__(self, workers: int = 1) -> None:
        super().__init__(workers)
        self._iterations = count()

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        twin = copy.copy(self)  # so that two loops at once do not reorder each other
        return twin._fetch(twin._start_pass(None, next(self._iterations)))

    def as_numpy_iterator(self) -> Iterator[Any]:
        """Iterate over the batches, which are NumPy arrays already."""
        return iter(self)

    def cardinality(self) -> int:
        """The number of batches."""
        return len(self)

    def map(
        self, map_func: Callable[..., Any], num_parallel_calls: int | None = None, deterministic: bool | None = None
    ) -> "Batches":
        """Replace each batch by `map_func(*batch)`. It runs on the host and in order, so random layers repeat."""
        return _Mapped(self, map_func)

    def batch(self, batch_size: int, drop_remainder: bool = False) -> "Batches":
        """Stack single samples, as `split_dataset` and `batch_size=None` give them, into batches."""
        check_counts(1, batch_size=batch_size)
        if self._is_batched:
            raise ValueError("This data set is in batches already. Pass `batch_size` to the function that makes it.")
        return _Batched(self, batch_size, drop_remainder)

    def take(self, count: int) -> "Batches":
        """The first `count` batches of each pass, or with -1 all."""
        check_counts(-1, count=count)
        return _Sliced(self, slice(None if count == -1 else count))

    def skip(self, count: int) -> "Batches":
        """All but the first `count` batches of each pass, or with -1 none."""
        check_counts(-1, count=count)
        return _Sliced(self, slice(len(self) if count == -1 else count, None))

    def shuffle(self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: bool = True) -> "Batches":
        """Whole batches in a random order, whatever `buffer_size` says."""
        return _Shuffled(self, seeds.next_seed() if seed is None else seed, reshuffle_each_iteration)

    def cache(self, filename: str = "") -> "Batches":
        """Keep each batch in memory once it is made, so that every pass gives the same batches."""
        if filename:
            raise ValueError(f"`cache` keeps batches only in memory. Leave out the file name {filename!r}.")
        return _Cached(self)

    def prefetch(self, buffer_size: int) -> Self:
        """Return the data set unchanged, since `fit` reads ahead by itself."""
        return self


class Samples(Batches):
    """A data set with random access to samples: `load(indices)` makes a batch. `shuffle` reorders each pass."""

    # An optional faster `load`, which is also given the rows of the batch that this worker will use.
    _load_rows: Callable[[Array, range], Any] | None = None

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
        self._is_batched = batch_size is not None
        self._seed = None if not shuffle else seeds.next_seed() if seed is None else seed
        self._start_pass(None, 0)

    def __len__(self) -> int:
        return -(-self._size // (self._batch_size or 1))

    def __getitem__(self, index: int) -> Any:
        start = range(len(self))[index] * (self._batch_size or 1)
        numbers = self._order[start : start + (self._batch_size or 1)]
        needed = self.rows_needed(len(numbers))
        batch = (
            self._load_rows(numbers, needed) if self._load_rows and len(needed) < len(numbers) else self._load(numbers)
        )
        return batch if self._batch_size else tree.map_structure(lambda array: array[0], batch)

    def _part(self, positions: Array) -> "Samples":
        """A data set like this one, of the samples at these positions of its present order."""
        numbers, load, shuffle = self._order[positions], self._load, self._seed is not None
        return Samples(
            lambda rows: load(numbers[rows]), len(numbers), self._batch_size, shuffle, self._seed, self.workers
        )

    def _start_pass(self, seed: int | None, number: int) -> Sequence[int]:
        """Reshuffle the samples, if the data set was made with `shuffle`. `fit`'s `shuffle` does not affect that."""
        self._order = np.arange(self._size)
        if self._seed is not None:
            np.random.default_rng([self._seed, seed or 0, number]).shuffle(self._order)
        return range(len(self))


def stacked(samples: list[Any]) -> Any:
    """One batch of these samples, which may be nests. Text goes into arrays of objects, which pad nothing."""

    def stack(*leaves: Any) -> Array:
        return np.array(leaves, object) if isinstance(leaves[0], str) else np.stack(leaves)

    return tree.map_structure(stack, *samples)


class _Derived(Batches):
    """A transformation of another data set. Its batch `i` comes from the source's batch `_chosen[i]`.

    It holds a copy of the source, so that starting a pass does not reorder the original.
    """

    def __init__(self, source: Batches) -> None:
        super().__init__()
        self._source, self._is_batched = copy.copy(source), source._is_batched
        self._chosen = self._choose(self._source._start_pass(None, 0), None, 0)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _source=copy.copy(self._source))
        return twin

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> Any:
        return self._finish(self._source[self._chosen[index]])

    def _fetch(self, indices: Iterable[int], shard: Shard | None = None) -> Generator[Any, None, None]:
        return (self._finish(each) for each in self._source._fetch((self._chosen[index] for index in indices), shard))

    def _start_pass(self, seed: int | None, number: int) -> Sequence[int]:
        self._chosen = self._choose(self._source._start_pass(seed, number), seed, number)
        return range(len(self))

    def _choose(self, indices: Sequence[int], seed: int | None, number: int) -> Sequence[int]:
        return indices

    def _finish(self, batch: Any) -> Any:
        return batch


class _Mapped(_Derived):
    def __init__(self, source: Batches, function: Callable[..., Any]) -> None:
        self._function = function
        super().__init__(source)

    def _fetch(self, indices: Iterable[int], shard: Shard | None = None) -> Generator[Any, None, None]:
        return super()._fetch(indices)  # whole batches, since the function may mix their rows

    def _finish(self, batch: Any) -> Any:
        result = self._function(*batch) if isinstance(batch, tuple) else self._function(batch)
        arrays = tree.map_structure(lambda leaf: leaf.numpy() if isinstance(leaf, Tensor) else leaf, result)
        return tuple(arrays) if isinstance(arrays, list) else arrays


class _Batched(_Derived):
    def __init__(self, source: Batches, size: int, drop_remainder: bool) -> None:
        super().__init__(source)
        self._size, self._drop_remainder, self._is_batched = size, drop_remainder, True

    def __len__(self) -> int:
        whole, remainder = divmod(len(self._chosen), self._size)
        return whole + bool(remainder and not self._drop_remainder)

    def __getitem__(self, index: int) -> Any:
        return next(self._fetch([range(len(self))[index]]))

    def _fetch(self, indices: Iterable[int], shard: Shard | None = None) -> Generator[Any, None, None]:
        groups = [self._chosen[index * self._size : (index + 1) * self._size] for index in indices]
        samples = self._source._fetch(chain.from_iterable(groups))
        return (stacked(list(islice(samples, len(group)))) for group in groups)


class _Sliced(_Derived):
    def __init__(self, source: Batches, part: slice) -> None:
        self._part = part
        super().__init__(source)

    def _choose(self, indices: Sequence[int], seed: int | None, number: int) -> Sequence[int]:
        return indices[self._part]


class _Shuffled(_Derived):
    def __init__(self, source: Batches, seed: int, each_pass: bool) -> None:
        self._seed, self._each_pass = seed, each_pass
        super().__init__(source)

    def _choose(self, indices: Sequence[int], seed: int | None, number: int) -> Sequence[int]:
        key = [self._seed, seed or 0, number] if self._each_pass else [self._seed]
        return np.random.default_rng(key).permutation(indices).tolist()


class _Cached(_Derived):
    """Keeps batches in memory. It yields copies, since a later `map` may change them in place."""

    def __init__(self, source: Batches) -> None:
        self._kept: dict[int, Any] = {}
        super().__init__(source)

    def __getitem__(self, index: int) -> Any:
        return next(self._fetch([range(len(self))[index]]))

    def _fetch(self, indices: Iterable[int], shard: Shard | None = None) -> Generator[Any, None, None]:
        wanted = list(indices)
        missing = dict.fromkeys(index for index in wanted if index not in self._kept)
        fresh = super()._fetch(list(missing))
        for index in wanted:
            if index in missing:
                del missing[index]
                self._kept.setdefault(index, next(fresh))
            yield copy.deepcopy(self._kept[index])

    def _start_pass(self, seed: int | None, number: int) -> Sequence[int]:
        return range(len(self))
