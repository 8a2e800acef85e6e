"""All reading of HDF5 goes through here. A file is untrusted, so links and external storage are refused."""

import itertools
import math
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.tensor import Array
from mirrored.saving import vetting
from mirrored.saving.file_slice import FileSlice
from mirrored.saving.heaps import Checked, check_strings

_SIGNATURE = b"\x89HDF"
_BUILT_IN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}
_GREATEST_COMPRESSION = 1100  # a little more than gzip can reach
_GREATEST_REUSE = 4  # limits hard links: all datasets together may be this many times the file's size
IDF_WEIGHTS = "idf_weights"  # of a "tf_idf" layer: the one array that Keras files by name
_GREATEST_DEPTH = 400  # of groups: more than a model can have before calling it exhausts Python's stack
_OPAQUE_BFLOAT16 = np.dtype("V2")  # HDF5 has no name for that type, so Keras stores its two bytes
_PLAIN_TYPES = (h5py.h5t.INTEGER, h5py.h5t.FLOAT, h5py.h5t.STRING)


@dataclass
class _Source:
    window: FileSlice
    claimed: int = 0  # bytes, by all the datasets opened so far


class Dataset:
    """A numeric array whose bytes are all in the file."""

    def __init__(self, dataset: Any, group: str, name: str, source: _Source) -> None:
        path, layout = f"{group}/{name}", dataset.id.get_create_plist()
        if layout.get_layout() == h5py.h5d.VIRTUAL or layout.get_external_count():
            raise ValueError(f"{path} keeps its data in another file.")
        filters = {layout.get_filter(i)[0] for i in range(layout.get_nfilters())}
        if filters - _BUILT_IN_FILTERS:
            raise ValueError(f"{path} needs an HDF5 plug-in filter.")
        self._is_bfloat16 = dataset.dtype == _OPAQUE_BFLOAT16
        if dataset.shape is None or not (dataset.dtype.kind in "biuf" or self._is_bfloat16):
            raise ValueError(f"{path} is not an array of numbers.")
        if dataset.dtype.kind in "iuf" and dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype):
            raise ValueError(f"{path} has numbers of no standard type.")
        self.path, self.shape, self.dtype = path, dataset.shape, dataset.dtype
        self.name = name  # as its group lists it
        self._dataset, self._window = dataset, source.window
        self._nbytes = math.prod(self.shape) * self.dtype.itemsize
        declared = max(self._nbytes, math.prod(dataset.chunks or (0,)) * self.dtype.itemsize)
        stored = min(dataset.id.get_storage_size(), source.window.size)
        if declared > stored * (_GREATEST_COMPRESSION if filters else 1):
            raise ValueError(f"{path} declares {declared} bytes, but the file holds only {stored} for it.")
        source.claimed += stored
        if source.claimed > _GREATEST_REUSE * source.window.size:
            raise ValueError("its arrays declare far more bytes than the file holds.")
        self._offset = dataset.id.get_offset()  # None unless the bytes lie in one piece

    def numpy(self) -> Array:
        if self._offset is None:
            array = np.asarray(self._dataset[()])
        else:
            array = np.empty(self.shape, self.dtype)
            self._window.fill(array.reshape(-1).view("uint8"), self._offset)
        return array.view(dtypes.to_numpy("bfloat16")) if self._is_bfloat16 else array

    def check(self) -> None:
        """Raise any error that reading the array would, without keeping its values."""
        if self._offset is None:
            self.numpy()
        else:
            deque(self._window.pieces(self._offset, self._nbytes), maxlen=0)


class Group:
    """A group whose members are reached by hard links only."""

    def __init__(self, group: Any, path: str, source: _Source) -> None:
        self._group, self.path, self._source = group, path, source
        self._strings_checked = False

    def __contains__(self, name: str) -> bool:
        return bool(self._group.id.links.exists(name.encode()))

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._group))

    def group(self, path: str) -> "Group":
        return Group(self._open(path, h5py.Group), f"{self.path}/{path}", self._source)

    def dataset(self, path: str) -> Dataset:
        return Dataset(self._open(path, h5py.Dataset), self.path, path, self._source)

    def numbered(self, path: str) -> list[Dataset]:
        """The datasets `0`, `1`... of a group."""
        group = self.group(path)
        return [group.dataset(str(index)) for index in range(len(set(group) - {IDF_WEIGHTS}))]

    def listed(self, path: str) -> list[Dataset]:
        """The datasets that a group names in its attribute `weight_names`."""
        group = self.group(path)
        return [group.dataset(name) for name in group.names("weight_names")]

    def walk(self) -> Iterator["Group"]:
        """Yield this group and every group below it, except those named `vars`."""
        pending, seen = [self], set()
        while pending:
            group = pending.pop()
            if group._group.id in seen:
                raise ValueError(f"{group.path} is linked twice, as in a cycle.")
            if group.path.count("/") > _GREATEST_DEPTH:
                raise ValueError(f"its groups are nested more than {_GREATEST_DEPTH} deep.")
            seen.add(group._group.id)
            yield group
            members = {name: group._open(name, h5py.HLObject) for name in group if name != "vars"}
            pending += [
                Group(member, f"{group.path}/{name}", self._source)
                for name, member in members.items()
                if isinstance(member, h5py.Group)
            ]

    def has_attribute(self, name: str) -> bool:
        return name in self._group.attrs

    def attribute(self, name: str) -> Any:
        """Its value, with bytes as text, or None."""
        if not self.has_attribute(name):
            return None
        if self._group.attrs.get_id(name).get_type().get_class() not in _PLAIN_TYPES:
            raise ValueError(f"the attribute {name!r} is neither text nor numbers.")
        if not self._strings_checked:
            check_strings(self._source.window, h5py.h5o.get_info(self._group.id).addr)
            self._strings_checked = True
        return _decoded(self._group.attrs[name])

    def json(self, name: str) -> Any:
        return vetting.parse(self.attribute(name) or "null")

    def names(self, attribute: str) -> list[str]:
        """A list of names, which Keras may have split over `<attribute>0`, `<attribute>1`..."""
        parts = itertools.takewhile(self.has_attribute, (f"{attribute}{i}" for i in itertools.count()))
        keys = [attribute] if self.has_attribute(attribute) else parts
        names = [str(_decoded(name)) for key in keys for name in self.attribute(key)]
        if len(set(names)) < len(names):
            raise ValueError(f"{self.path or '/'} lists a name twice in {attribute!r}.")
        return names

    def _open(self, path: str, kind: type) -> Any:
        item = self._group
        for part in re.split("/+", path.rstrip("/")):  # as HDF5 reads a name such as "block//dense/"
            if part in ("", ".", "..") or "\0" in part:
                raise ValueError(f"{path!r} is not a plain relative name.")
            if not isinstance(item, h5py.Group) or not item.id.links.exists(part.encode()):
                raise ValueError(f"{path!r} is missing from {self.path or '/'}.")
            if item.id.links.get_info(part.encode()).type != h5py.h5l.TYPE_HARD:
                raise ValueError(f"{path!r} is a link, which could lead out of the file.")
            item = item[part]
        if not isinstance(item, kind):
            raise ValueError(f"{path!r} is not a {kind.__name__.lower()}.")
        return item


def _decoded(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


def has_signature(window: FileSlice) -> bool:
    """Whether this is HDF5. Its signature comes first, or after a user block of 512 bytes times a power of two."""
    for offset in (0, *(1 << bits for bits in range(9, window.size.bit_length()))):
        window.seek(offset)
        if window.read(len(_SIGNATURE)) == _SIGNATURE:
            return True
    return False


@contextmanager
def open_root(window: FileSlice) -> Iterator[Group]:
    """Open the file and yield its root group. Datasets can be read until the block ends."""
    with h5py.File(Checked(window), "r") as file:
        if file.id.get_create_plist().get_sizes() != (8, 8) or file.userblock_size:
            raise ValueError("it has a user block or short addresses, which Keras never writes.")
        yield Group(file["/"], "", _Source(window))
