"""The one way that HDF5 files are read. A file is untrusted: nothing in it may lead out of it."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mirrored.graph.tensor import Array

_BUILT_IN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}
_GREATEST_COMPRESSION = 1100  # a little more than gzip can reach


class Dataset:
    """A numeric array whose bytes are all in the file."""

    def __init__(self, dataset: Any, file_size: int) -> None:
        self._dataset, self.path, self.shape = dataset, dataset.name, dataset.shape
        layout = dataset.id.get_create_plist()
        filters = {layout.get_filter(i)[0] for i in range(layout.get_nfilters())}
        if dataset.is_virtual or layout.get_external_count():
            raise ValueError(f"{self.path} keeps its data in another file.")
        if filters - _BUILT_IN_FILTERS:
            raise ValueError(f"{self.path} needs an HDF5 plug-in filter.")
        if self.shape is None or dataset.dtype.kind not in "biuf":
            raise ValueError(f"{self.path} is not an array of numbers.")
        declared = math.prod(self.shape) * dataset.dtype.itemsize
        stored = min(dataset.id.get_storage_size(), file_size)
        if declared > stored * (_GREATEST_COMPRESSION if filters else 1):
            raise ValueError(f"{self.path} declares {declared} bytes, but the file holds only {stored} for it.")

    def numpy(self) -> Array:
        return np.asarray(self._dataset[()])


class Group:
    """A group whose members are reached by hard links only."""

    def __init__(self, group: Any, file_size: int) -> None:
        self._group, self._file_size = group, file_size

    def __contains__(self, name: str) -> bool:
        return bool(self._group.id.links.exists(name.encode()))

    def group(self, path: str) -> "Group":
        return Group(self._open(path, h5py.Group), self._file_size)

    def dataset(self, path: str) -> Dataset:
        return Dataset(self._open(path, h5py.Dataset), self._file_size)

    def attribute(self, name: str) -> Any:
        """Its value, with bytes as text, or None."""
        return _decoded(self._group.attrs.get(name))

    def names(self, attribute: str) -> list[str]:
        """A list of names, which Keras may have split over `<attribute>0`, `<attribute>1`..."""
        attributes = self._group.attrs
        parts = itertools.takewhile(attributes.__contains__, (f"{attribute}{i}" for i in itertools.count()))
        keys = [attribute] if attribute in attributes else parts
        return [str(_decoded(name)) for key in keys for name in attributes[key]]

    def _open(self, path: str, kind: type) -> Any:
        item = self._group
        for part in path.split("/"):
            if part in ("", ".", ".."):
                raise ValueError(f"{path!r} is not a plain relative name.")
            if not isinstance(item, h5py.Group) or not item.id.links.exists(part.encode()):
                raise ValueError(f"{path!r} is missing from {self._group.name}.")
            if item.id.links.get_info(part.encode()).type != h5py.h5l.TYPE_HARD:
                raise ValueError(f"{path!r} is a link, which could lead out of the file.")
            item = item[part]
        if not isinstance(item, kind):
            raise ValueError(f"{path!r} is not a {kind.__name__.lower()}.")
        return item


def _decoded(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


@contextmanager
def open_root(path: Path) -> Iterator[Group]:
    with h5py.File(path, "r") as file:
        yield Group(file, path.stat().st_size)
