"""Feeding the rows of arrays, in order or shuffled, from the host or from a copy on the devices."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from mirrored.backends.base import CHUNK_BYTES, CHUNKS_IN_FLIGHT, Backend, Block, Rows
from mirrored.graph.tensor import Array
from mirrored.training.data.arrays import Data
from mirrored.training.data.feed import Batch, Batches, Chunk, Feed, ShardSource, bytes_a_row
from mirrored.training.data.stored import Hdf5Rows, Stored, shuffled_order

# Chunks for the device cache grow: a small one starts the first step soon, and large ones take less of the host's time.
_GROWING = (1, 2, 4)

_Pass = tuple[int | None, int]  # a seed and a number, which decide the order of the rows


class ArrayFeed(Feed):
    """Feeds arrays. If they are `reused` and fit, they are cached on the devices in the first pass; else streamed."""

    steps: int
    rows: int
    batch_size: int

    def __init__(
        self, data: Data, batch_size: int, backend: Backend, reused: bool, batch_split: Sequence[float] = ()
    ) -> None:
        super().__init__(backend, batch_split)
        self.data, self.reused, self.rows = data, reused, len(data)
        self.batch_size = min(batch_size, self.rows)
        self.steps = -(-self.rows // self.batch_size)
        self.specs = data.specs(self.batch_size)
        self._fields, self._row_bytes = data.fields, bytes_a_row(self.specs)
        self._batch_bytes = self.batch_size * sum(self._row_bytes)
        self._store: list[list[Block]] = []  # each replica's cache, shared by replicas on one device
        self._places: Array | None = None  # each row's position in the cache, once that is full
        self._indices: list[Block] = []  # on each replica, the positions of one pass's rows
        self._indexed: _Pass | None = None  # that pass
        self._order: Rows = range(self.rows)  # and its rows
        for field in self._fields:
            if isinstance(field.values, Hdf5Rows):  # the rest of a block is for the other workers
                field.values.is_sparing = backend.group.size > 1

    def batches(self, seed: int | None = None, number: int = 0, start: int = 0) -> Batches:
        order = self._order if self._indexed == (seed, number) else self._shuffled(seed, number)
        span = range(start * self.batch_size, self.rows)
        if self.steps > CHUNKS_IN_FLIGHT:
            self._expect_batches(self._batch_bytes)
        if self._places is not None:
            yield from self._from_store(order, span, (seed, number))
        elif not start and (self._store or self._fits()):
            yield from self._filling_store(order, span)
        else:
            yield from self._batches_ahead(self._streamed(order, chunk) for chunk in self._chunks(span, [1]))
        if self._places is not None and seed is not None:  # now, while the devices still have steps to run
            self._write_indices(self._shuffled(seed, number + 1), (seed, number + 1))

    def _shuffled(self, seed: int | None, number: int) -> Rows:
        if seed is None:
            return range(self.rows)
        arrays = [field.values for field in self._fields]
        order = shuffled_order(arrays, np.random.default_rng([seed, number]))
        is_stored = any(isinstance(array, Stored) for array in arrays)  # if so, the order depends on the host's memory
        return self.backend.group.from_chief("shuffling", lambda: order) if is_stored else order

    def _fits(self) -> bool:
        if self.backend.group.size > 1:  # a worker would have to read the others' rows too
            return False
        return self.reused and self.rows * (sum(self._row_bytes) + 8) <= self.backend.room_for_data()

    def _cut(self, order: Rows, span: range) -> Iterator[tuple[Any, Rows, list[range]]]:
        """For each batch in a span of the order: its specs, its rows, and each replica's part of the span."""
        specs, shards = self.specs, self._shards(self.batch_size)
        for start in span[:: self.batch_size]:
            if (size := min(self.batch_size, span.stop - start)) < self.batch_size:
                specs, shards = self.data.specs(size), self._shards(size)
            yield specs, order[start : start + size], [range(start + s.start, start + s.stop) for s in shards]

    def _batches_in(self, nbytes: int) -> int:
        return max(1, nbytes // max(1, self._batch_bytes))

    def _chunks(self, span: range, scales: Sequence[int]) -> Iterator[range]:
        """Cut a span into chunks of whole batches, of these multiples of CHUNK_BYTES in turn. The last one repeats."""
        for scale in chain(scales, repeat(scales[-1])):
            if not (chunk := span[: self.batch_size * self._batches_in(scale * CHUNK_BYTES)]):
                return
            yield chunk
            span = span[len(chunk) :]

    def _sizes(self, rows: int) -> list[int]:
        return [rows * row_bytes for row_bytes in self._row_bytes]

    def _filling_store(self, order: Rows, span: range) -> Batches:
        """Run the first pass and fill the device cache. Rows are cached in this pass's order, so nothing waits."""
        firsts = [self.backend.devices.index(device) for device in self.backend.devices]
        if not self._store:
            stores = {first: self._allocate(first, self._sizes(self.rows)) for first in set(firsts)}
            self._store = [stores[first] for first in firsts]
        targets = [self._store[first] for first in set(firsts)]
        yield from self._batches_ahead(self._stored(order, chunk, targets) for chunk in self._chunks(span, _GROWING))
        self._indices = [self.backend.allocate(replica, 8 * self.rows) for replica in self._replicas]
        self._places = np.empty(self.rows, np.int64)
        self._places[slice(None) if isinstance(order, range) else order] = np.arange(self.rows)

    def _stored(self, order: Rows, chunk: range, targets: list[list[Block]]) -> Chunk:
        uploads = self._upload(self._fields, order[chunk.start : chunk.stop], targets, chunk.start)
        batches = [self._batch(specs, rows, self._store, own) for specs, rows, own in self._cut(order, chunk)]
        return Chunk(uploads, batches)

    def _batch(self, specs: Any, rows: Rows, *sources: Sequence[Any]) -> Batch:
        """`sources` has the fields of the replicas' `ShardSource`s, a list for each."""
        return Batch(list(map(ShardSource, *sources)), specs, self._row_bytes, self.data, rows)

    def _write_indices(self, order: Rows, of_pass: _Pass) -> None:
        """Tell the replicas where a pass's rows are. The write is queued behind the gathers of the pass before."""
        assert self._places is not None
        self._indexed, places = None, self._places if isinstance(order, range) else self._places[order]
        for replica, index in enumerate(self._indices):
            self.backend.write(replica, index, places)
        self._indexed, self._order = of_pass, order

    def _from_store(self, order: Rows, span: range, of_pass: _Pass) -> Batches:
        if self._indexed != of_pass:
            self._write_indices(order, of_pass)
        for specs, rows, parts in self._cut(order, span):
            yield self._batch(specs, rows, self._store, parts, self._indices)

    def _streamed(self, order: Rows, chunk: range) -> Chunk:
        """Start uploading a chunk of batches. Each replica is sent only its own rows."""
        shards = self._shards(self.batch_size)
        is_whole = len(shards) == self.backend.group.size == 1
        most = min(self.steps, self._batches_in(CHUNK_BYTES)) * max(1, *map(len, shards))
        blocks, cuts = self._take_blocks(self._sizes(most), held=1), list(self._cut(order, chunk))
        uploads, batches, spans = [], [], [range(0)] * len(blocks)
        for replica in self._replicas:
            parts = [order[own[replica].start : own[replica].stop] for _, _, own in cuts]
            rows = order[chunk.start : chunk.stop] if is_whole else np.concatenate(parts).astype(np.int64)
            uploads += self._upload(self._fields, rows, [blocks[replica]])
        for specs, rows, own in cuts:
            spans = [range(span.stop, span.stop + len(part)) for span, part in zip(spans, own, strict=True)]
            batches.append(self._batch(specs, rows, blocks, spans))
        return Chunk(uploads, batches, blocks)
