"""Data sets with a file for each sample: their labels, and their split into training and validation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirrored.backends.threads import thread_count
from mirrored.graph.tensor import Array
from mirrored.ops.checks import one_of
from mirrored.utils.folders import Listing
from mirrored.utils.samples import Samples

ReadFiles = Callable[[list[str]], Array]


@dataclass(frozen=True)
class FileBatching:
    """The arguments that the `*_dataset_from_directory` functions share. They are checked before any folder is read."""

    label_mode: str | None
    batch_size: int | None
    shuffle: bool
    seed: int | None
    validation_split: float | None
    subset: str | None

    def __post_init__(self) -> None:
        split, subset = self.validation_split, self.subset
        one_of("label_mode", self.label_mode, ("int", "categorical", "binary", None))
        one_of("subset", subset, ("training", "validation", "both", None))
        if bool(split) != bool(subset) or not 0 <= (split or 0) < 1:
            raise ValueError(
                f"`validation_split`, between 0 and 1, and `subset` go together, but got {split!r} and {subset!r}."
            )
        if split and self.shuffle and self.seed is None:
            raise ValueError("`validation_split` with `shuffle` needs a `seed`, or the two subsets would overlap.")

    def datasets(self, listing: Listing, read: ReadFiles, noun: str, verbose: bool, is_numeric: bool = False) -> Any:
        """Return the requested `subset`, or a list of both. `read` turns a list of files into an array.

        If `is_numeric`, a worker of a cluster reads only its own files. Text needs all, to pad to the batch's longest.
        """
        paths, labels, names = listing
        targets = _encode(labels, self.label_mode, len(names or ()))
        if verbose:
            print(f"Found {len(paths)} {noun}" + (f" in {len(names)} classes." if names else "."))

        def dataset(chosen: Array, shuffle: bool) -> Samples:
            if not chosen.size:
                raise ValueError(
                    f"`validation_split={self.validation_split}` of {len(paths)} {noun} leaves one part empty."
                )

            def load(rows: Array, needed: range | None = None) -> Any:
                files = [paths[number] for number in chosen[rows]]
                inputs = read(files) if needed is None else _read_only(needed, files, read)
                return inputs if targets is None else (inputs, targets[chosen[rows]])

            samples = Samples(load, len(chosen), self.batch_size, shuffle, self.seed, thread_count())
            samples._load_rows = load if is_numeric else None
            vars(samples).update(class_names=names, file_paths=[paths[number] for number in chosen])
            return samples

        training, validation = self._split(len(paths))
        if self.subset == "both":
            return [dataset(training, self.shuffle), dataset(validation, False)]
        return dataset(validation if self.subset == "validation" else training, self.shuffle)

    def _split(self, count: int) -> list[Array]:
        order = np.arange(count)
        if self.shuffle and self.validation_split:
            np.random.RandomState(self.seed).shuffle(order)  # the generator that gives Keras's split
        return np.split(order, [count - int((self.validation_split or 0) * count)])


def _read_only(needed: range, files: list[str], read: ReadFiles) -> Array:
    """Read the `needed` rows of a batch, and leave the others zero. If none is needed, read one for its shape."""
    rows = slice(needed.start, needed.stop) if needed else slice(1)
    part = read(files[rows])
    batch = np.zeros((len(files), *part.shape[1:]), part.dtype)
    batch[rows] = part
    return batch


def _encode(labels: Array | None, mode: str | None, classes: int) -> Array | None:
    if labels is None or mode is None:
        return None
    try:
        numbers = labels.astype(np.float64)
    except ValueError as error:
        raise ValueError(f"`labels` must be numbers: {error}. Number the classes from 0.") from error
    are_whole = bool((numbers == numbers.round()).all())
    if mode == "int":
        return numbers.astype(np.int32 if are_whole else np.float32)  # fractions are targets for regression
    if mode == "binary":
        if classes != 2:
            raise ValueError(f'`label_mode="binary"` needs 2 classes, but there are {classes}. Use "int".')
        return numbers.astype(np.float32)[:, None]
    if not are_whole or numbers.min() < 0:
        raise ValueError('`label_mode="categorical"` needs `labels` that number the classes from 0.')
    return (numbers[:, None] == np.arange(max(classes, numbers.max() + 1))).astype(np.float32)
