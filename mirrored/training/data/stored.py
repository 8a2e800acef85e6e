"""Arrays whose rows must be fetched before they can be copied: HDF5 datasets and sparse matrices."""

import contextlib
import copy
import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from mirrored.backends.base import Rows
from mirrored.graph.tensor import Array

_LEAST_BLOCK_BYTES = 256 << 10  # smaller reads cost more in calls than in bytes
_PAGE_BYTES = 4096
_WINDOW_BYTES = 512 << 20
_LEAST_BLOCKS_A_WINDOW = 16


@cache
def room_on_host() -> int:
    """The host memory that data may use: a quarter of the total. Free memory would vary, and so change the shuffle."""
    sizes = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            sizes.append(int(Path(limit).read_text()))
    return min(sizes, default=8 << 30) // 4


class Stored(ABC):
    """A span of the rows of `source`."""

    def __init__(self, source: Any) -> None:
        self._source, self._span = source, range(source.shape[0])
        self.dtype: np.dtype[Any] = source.dtype.newbyteorder("=")
        self.shape: tuple[int, ...] = source.shape
        self.row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, rows: slice) -> Self:
        part = copy.copy(self)
        part._span = self._span[rows]
        part.shape = (len(part), *self.shape[1:])
        return part

    @abstractmethod
    def read(self, rows: range) -> Array:
        """Consecutive rows."""

    @abstractmethod
    def locate(self, rows: Rows) -> tuple[Array, Rows]:
        """An array that holds these rows until the next call, and where in it they are."""


class SparseRows(Stored):
    """A SciPy sparse matrix. Only the rows that are being uploaded are made dense."""

    def read(self, rows: range) -> Array:
        return self.locate(rows)[0]

    def locate(self, rows: Rows) -> tuple[Array, Rows]:
        return self._source[np.asarray(rows, np.int64) + self._span.start].toarray(), range(len(rows))


class Hdf5Rows(Stored):
    """An HDF5 dataset. A chunk is decompressed whole, so this reads blocks of whole chunks into an LRU cache."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        chunk_rows = dataset.chunks[0] if dataset.chunks else 1
        whole = chunk_rows * math.ceil(_LEAST_BLOCK_BYTES / (chunk_rows * self.row_bytes))
        most = room_on_host() // (2 * _LEAST_BLOCKS_A_WINDOW * self.row_bytes)
        self.block_rows = max(1, min(whole, most, len(self)))
        self._chunk_rows = chunk_rows if dataset.chunks else max(1, _PAGE_BYTES // self.row_bytes)
        self.is_sparing = False  # whether to read only the chunks of a block that are asked for
        self._buffer: Array | None = None

    def __getitem__(self, rows: slice) -> Self:
        part = super().__getitem__(rows)
        part._buffer = None
        return part

    @property
    def blocks(self) -> int:
        return math.ceil(len(self) / self.block_rows)

    def keep(self, blocks: int, block_rows: int) -> None:
        """Size the cache for `blocks` blocks of `block_rows` rows each."""
        if self._buffer is None or block_rows != self.block_rows or min(blocks, self.blocks) > len(self._holds):
            self.block_rows = block_rows
            slots = min(blocks, self.blocks)
            self._buffer = np.empty((slots * block_rows, *self.shape[1:]), self.dtype)
            self._slot_of = np.full(self.blocks + 1, -1)  # the extra entry is for block -1, which empty slots hold
            self._holds: Array = np.full(slots, -1)
            self._is_read = np.zeros((slots, block_rows), bool)
            self._used, self._clock = np.zeros(slots, np.int64), 0

    def read(self, rows: range) -> Array:
        span = self._span[rows.start : rows.stop]
        return self._source[span.start : span.stop]

    def locate(self, rows: Rows) -> tuple[Array, Rows]:
        blocks, within = np.divmod(
            np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows, self.block_rows
        )
        wanted = np.unique(blocks)
        self.keep(len(wanted) + 1, self.block_rows)
        assert self._buffer is not None
        self._clock += 1
        slots = self._slot_of[wanted]
        self._used[slots[slots >= 0]] = self._clock
        if (missing := wanted[slots < 0]).size:
            for block, slot in zip(missing.tolist(), np.argsort(self._used, kind="stable").tolist(), strict=False):
                self._is_read[slot] = False
                self._slot_of[self._holds[slot]], self._slot_of[block] = -1, slot
                self._holds[slot], self._used[slot] = block, self._clock
        for block, run in self._unread(blocks, within):
            self._fill(block, run)
        return self._buffer, self._slot_of[blocks] * self.block_rows + within

    def _unread(self, blocks: Array, within: Array) -> Iterator[tuple[int, range]]:
        """The blocks that lack some of these rows, each with a run of its rows to read."""
        lacking = ~self._is_read[self._slot_of[blocks], within]
        if not self.is_sparing:
            yield from ((block, range(self.block_rows)) for block in np.unique(blocks[lacking]).tolist())
            return
        for block in np.unique(blocks[lacking]).tolist():
            first = self._span.start + block * self.block_rows  # in the file, where chunks are counted from
            chunks = np.unique((first + within[lacking & (blocks == block)]) // self._chunk_rows)
            for run in np.split(chunks, np.flatnonzero(np.diff(chunks) > 1) + 1):
                start, stop = (int(end) * self._chunk_rows - first for end in (run[0], run[-1] + 1))
                yield block, range(max(start, 0), min(stop, self.block_rows))

    def _fill(self, block: int, rows: range) -> None:
        assert self._buffer is not None
        slot, first = self._slot_of[block], block * self.block_rows
        values = self.read(range(first + rows.start, first + rows.stop))
        self._buffer[slot * self.block_rows + rows.start :][: len(values)] = values
        self._is_read[slot, rows.start : rows.stop] = True


def in_memory(values: Array | Stored) -> Array:
    """All the rows as one NumPy array."""
    return values.read(range(len(values))) if isinstance(values, Stored) else values


def open_hdf5(dataset: Any) -> Array | Stored:
    """Memory-map a dataset that is contiguous and uncompressed. Any other is read in blocks."""
    if not dataset.shape or not dataset.size:
        return np.empty(dataset.shape or (), dataset.dtype)
    file, offset = dataset.file, dataset.id.get_offset()
    if offset is None or file.driver != "sec2" or dataset.id.get_storage_size() != dataset.nbytes:
        return Hdf5Rows(dataset)
    if file.mode != "r":
        file.flush()
    mapped = mmap.mmap(file.id.get_vfd_handle(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(mapped, dataset.dtype, dataset.size, offset).reshape(dataset.shape)


def shuffled_order(arrays: Sequence[Array | Stored], rng: np.random.Generator) -> Array:
    """A random order for the rows of these arrays, in which no block of a file is read more than once.

    If the files fit in memory, that is a full shuffle. Otherwise rows are shuffled within windows of random blocks.
    """
    files = [array for array in arrays if isinstance(array, Hdf5Rows)]
    too_large = sum(len(file) * file.row_bytes for file in files) > room_on_host()
    large = [file for file in files if too_large and len(file) * file.row_bytes > room_on_host() / len(files)]
    for file in files:
        if file not in large:
            file.keep(file.blocks, file.block_rows)
    if not large:
        return rng.permutation(len(arrays[0]))
    block_rows = max(large, key=lambda file: file.row_bytes).block_rows
    block_bytes = block_rows * sum(file.row_bytes for file in large)
    window = max(_LEAST_BLOCKS_A_WINDOW, min(_WINDOW_BYTES, room_on_host() // 2) // block_bytes)
    for file in large:
        file.keep(2 * window, block_rows)  # a batch can straddle two windows
    blocks = rng.permutation(large[0].blocks)
    windows = (
        part[:, None] * block_rows + np.arange(block_rows)
        for part in np.array_split(blocks, math.ceil(len(blocks) / window))
    )
    return np.concatenate([rng.permutation(rows[rows < len(large[0])]) for rows in windows])
