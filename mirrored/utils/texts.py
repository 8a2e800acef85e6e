"""Text files in folders, one folder for each class."""

import codecs
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored.ops.checks import one_of
from mirrored.training.arguments import check_counts
from mirrored.utils.file_datasets import FileBatching
from mirrored.utils.folders import FileType, list_samples

_TEXTS = FileType("texts", keras_suffixes=(".txt",), unread_suffixes=(".doc", ".docx", ".odt", ".pdf", ".rtf"))


def text_dataset_from_directory(
    directory: str | os.PathLike[str],
    labels: Any = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    batch_size: int | None = 32,
    max_length: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    follow_links: bool = False,
    format: str = "tf",
    verbose: bool = True,
    *,
    encoding: str = "utf-8-sig",
) -> Any:
    """Make a data set of the `.txt` files in a folder that has a subfolder for each class.

    Returns a `PyDataset` of `(texts, labels)` batches, with the attributes `class_names` and `file_paths`. Texts are
    object arrays of `str`, in which every kind of line ending is a newline.

    `max_length` cuts each text to that many characters. The default `encoding` is UTF-8, with or without a byte order
    mark. The other arguments are those of `image_dataset_from_directory`.
    """
    one_of("format", format, ("tf", "grain"))
    check_counts(0, max_length=max_length)
    try:
        codecs.lookup(encoding)
    except LookupError as error:
        raise ValueError(f'`encoding` must name an encoding, such as "cp1252", but got {encoding!r}.') from error
    batching = FileBatching(label_mode, batch_size, shuffle, seed, validation_split, subset)

    def read(path: str) -> str:
        try:
            with open(path, encoding=encoding) as file:
                return file.read(max_length)
        except UnicodeError as error:
            raise ValueError(f"Cannot read {path} as {encoding}: {error}. Convert it, or pass `encoding`.") from error

    listing = list_samples(directory, _TEXTS, labels, class_names, follow_links)
    return batching.datasets(listing, lambda paths: np.array(list(map(read, paths)), object), _TEXTS.noun, verbose)
