"""Splitting a data set in two."""

import random
from numbers import Integral, Real
from typing import Any

import numpy as np

from mirrored import seeds, tree
from mirrored.graph.tensor import Array
from mirrored.training.py_dataset import PyDataset
from mirrored.utils.samples import Batches, Samples, stacked


def split_dataset(
    dataset: Any,
    left_size: float | None = None,
    right_size: float | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    preferred_backend: str | None = None,
) -> tuple[Batches, Batches]:
    """Split a data set into two `PyDataset`s: its first `left_size` samples and its last `right_size`.

    A size is a count or a fraction, and one that is left out means the rest. With `shuffle`, the samples are shuffled
    first, by `seed`. `preferred_backend` is ignored.

    A data set of batches gives two data sets of batches. An array, a list, tuple or dict of arrays, or an indexable
    data set such as PyTorch's gives single samples: call `batch` on those before `fit`.
    """
    whole = _as_samples(dataset)
    left, right = _counts(left_size, right_size, whole._size)
    order = list(range(whole._size))
    if shuffle:
        random.Random(seeds.next_seed() if seed is None else int(seed)).shuffle(order)  # the generator that Keras uses
    parts = whole._part(np.array(order[:left])), whole._part(np.array(order[-right:]))
    for part in parts if hasattr(dataset, "class_names") else ():
        vars(part).update(class_names=dataset.class_names)
    return parts


def _counts(left_size: Any, right_size: Any, total: int) -> tuple[int, int]:
    if left_size is None and right_size is None:
        raise ValueError("`split_dataset` needs `left_size`, `right_size` or both.")
    left, right = _count("left_size", left_size, total), _count("right_size", right_size, total)
    left, right = total - right if left_size is None else left, total - left if right_size is None else right
    if min(left, right) < 1 or left + right > total:
        raise ValueError(
            f"`left_size={left_size}` and `right_size={right_size}` ask for {left} and {right} of {total} samples. "
            "Neither part may be empty, and they may not overlap."
        )
    return left, right


def _count(name: str, size: Any, total: int) -> int:
    if size is None or (isinstance(size, Integral) and not isinstance(size, bool)):
        return int(size or 0)
    if not isinstance(size, Real) or not 0 < float(size) < 1:
        raise ValueError(f"`{name}` must be a number of samples or a fraction between 0 and 1, but got {size!r}.")
    return round(float(size) * total)


def _as_samples(dataset: Any) -> Samples:
    """Give `dataset` random access to single samples. A general `PyDataset` has none, so it is read into memory."""
    if isinstance(dataset, Samples):
        return dataset
    if isinstance(dataset, PyDataset):
        return _read_whole(dataset)
    if isinstance(dataset, list | tuple):
        return _from_arrays(tuple(dataset), None)
    if isinstance(dataset, dict) or hasattr(dataset, "__array__"):
        return _from_arrays(dataset, None)
    if isinstance(dataset, str) or not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"`dataset` must be arrays or a data set with a length, but got a {type(dataset).__name__}.")
    return Samples(lambda rows: stacked([dataset[int(row)] for row in rows]), len(dataset), None, False, None)


def _read_whole(dataset: PyDataset) -> Samples:
    if not dataset.num_batches:
        raise ValueError("`dataset` must have batches, and an end, to be split.")
    items = list(dataset)
    if isinstance(dataset, Batches) and not dataset._is_batched:
        return _from_arrays(stacked(items), None)
    arrays = tree.map_structure(lambda *leaves: np.concatenate(leaves), *items)
    return _from_arrays(arrays, len(tree.flatten(items[0])[0]))


def _from_arrays(nest: Any, batch_size: int | None) -> Samples:
    arrays = tree.map_structure(np.asarray, nest)
    sizes = {array.shape[:1] for array in tree.flatten(arrays)}
    if len(sizes) != 1 or sizes == {()}:
        raise ValueError(
            f"`dataset` must hold arrays of one length, but their first axes are {sorted(sizes)}. "
            "Make a list of samples into an array first."
        )

    def load(rows: Array) -> Any:
        return tree.map_structure(lambda array: array[rows], arrays)

    return Samples(load, sizes.pop()[0], batch_size, False, None)
