"""Writing HDF5, one array at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from mirrored.saving.contents import FORMAT_VERSION, Arrays
from mirrored.saving.file_slice import FileSlice
from mirrored.variables import Variable


class Writer:
    def __init__(self, root: Any, window: FileSlice) -> None:
        self.root, self._window = root, window
        self._written: dict[Variable, str] = {}

    def array(self, group: Any, name: str, item: Any) -> None:
        value = item.storage.peek() if isinstance(item, Variable) else np.asarray(item)
        if value.dtype.name == "bfloat16":  # HDF5 has no name for it
            value = value.astype("float32")
        if value.dtype.kind not in "biuf":
            raise ValueError(f"Only arrays of numbers can be saved, but {name!r} holds {value.dtype}.")
        dataset = group.create_dataset(name, data=value)
        if isinstance(item, Variable):
            self._written[item] = dataset.name
        self._window.check()

    def numbered(self, group: Any, path: str, arrays: Arrays, link: bool = False) -> Any:
        """A group of datasets `0`, `1`... With `link`, a variable that is in the file already gets a second name."""
        made = group.create_group(path)
        for index, item in enumerate(arrays):
            if isinstance(item, Variable) and item in self._written and link:
                made[str(index)] = self.root[self._written[item]]
            else:
                self.array(made, str(index), item)
        return made


@contextmanager
def writing(window: FileSlice) -> Iterator[Writer]:
    try:
        with h5py.File(window, "w") as file:
            file.attrs["mirrored_format_version"] = FORMAT_VERSION
            yield Writer(file, window)
    finally:
        window.check()
