"""Getting batches onto the devices, while the devices work on earlier ones."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mirrored import tree
from mirrored.backends.base import Backend, Block, Rows, Transfer
from mirrored.compiler.pipeline import shard_rows
from mirrored.distribute.step import Step
from mirrored.graph.tensor import Array
from mirrored.training.data import Data

_CHUNK_BYTES = 4 << 20  # small batches are uploaded several at a time
_CHUNKS_IN_FLIGHT = 3


class Share(NamedTuple):
    """Where one replica finds its rows of a batch: at `rows` of the blocks, or where `rows` of `order` point."""

    blocks: list[Block]
    rows: range
    order: Block | None = None


class Batch(NamedTuple):
    size: int
    shares: list[Share]


class Feed:
    """Data that are `reused` stay on the devices after the first pass, if they fit. Others are streamed."""

    def __init__(self, data: Data, batch_size: int, backend: Backend, reused: bool) -> None:
        self.data, self.backend, self.reused = data, backend, reused
        self.rows = len(data)
        self.batch_size = min(batch_size, self.rows)
        self.steps = -(-self.rows // self.batch_size)
        self._arrays = data.arrays
        self._row_bytes = [spec.nbytes for spec in tree.flatten(data.specs(1))]
        self._chunk_rows = self.batch_size * max(1, _CHUNK_BYTES // max(1, self.batch_size * sum(self._row_bytes)))
        self._replicas = range(len(backend.devices))
        self._store: list[list[Block]] = []  # for each replica; those on one device share theirs
        self._places: Array | None = None  # where in the store each row is, once all are there
        self._indices: list[Block] = []
        self._ring: deque[tuple[list[list[Block]], Callable[[], None]]] = deque()

    def batches(self, order: Rows) -> Iterator[Batch]:
        """One pass over the rows in this order. Start each batch's step before asking for the next."""
        if self._places is not None:
            yield from self._from_store(self._places if isinstance(order, range) else self._places[order])
        elif self._store or (self.reused and self.rows * sum(self._row_bytes) <= self.backend.room_for_data()):
            yield from self._filling_store(order)
        else:
            yield from self._streaming(order)

    def deliver(self, batch: Batch, step: Step) -> None:
        for replica, share in enumerate(batch.shares):
            if share.rows:
                pairs = enumerate(zip(share.blocks, self._row_bytes, strict=True))
                transfers = [Transfer(block, step.input_block(replica, n), size) for n, (block, size) in pairs]
                self.backend.gather(replica, transfers, share.rows, share.order)

    def _cut(self, span: range) -> Iterator[tuple[int, list[range]]]:
        """The size of each batch in a span of the order, and each replica's part of it."""
        shards = shard_rows(self.batch_size, len(self._replicas))
        for start in span[:: self.batch_size]:
            if (size := min(self.batch_size, span.stop - start)) < self.batch_size:
                shards = shard_rows(size, len(self._replicas))
            yield size, [range(start + shard.start, start + shard.stop) for shard in shards]

    def _chunks(self) -> Iterator[range]:
        return (range(self.rows)[start : start + self._chunk_rows] for start in range(0, self.rows, self._chunk_rows))

    def _allocate(self, replica: int, rows: int) -> list[Block]:
        return [self.backend.allocate(replica, rows * row_bytes) for row_bytes in self._row_bytes]

    def _upload(self, rows: Rows, targets: list[list[Block]], start: int) -> None:
        for number, array in enumerate(self._arrays):
            self.backend.upload(array, rows, self.data.dtype(array), [blocks[number] for blocks in targets], start)

    def _filling_store(self, order: Rows) -> Iterator[Batch]:
        """Rows are stored in the order of the first pass, so that it can start at once."""
        firsts = [self.backend.devices.index(device) for device in self.backend.devices]
        if not self._store:
            stores = {first: self._allocate(first, self.rows) for first in set(firsts)}
            self._store = [stores[first] for first in firsts]
        for chunk in self._chunks():
            self._upload(order[chunk.start : chunk.stop], [self._store[first] for first in set(firsts)], chunk.start)
            for size, parts in self._cut(chunk):
                yield Batch(size, list(map(Share, self._store, parts)))
        self._indices = [self.backend.allocate(replica, 8 * self.rows) for replica in self._replicas]
        self._places = np.empty(self.rows, np.int64)
        self._places[slice(None) if isinstance(order, range) else order] = np.arange(self.rows)

    def _from_store(self, places: Array) -> Iterator[Batch]:
        for replica, index in enumerate(self._indices):
            self.backend.write(replica, index, places)
        for size, parts in self._cut(range(self.rows)):
            yield Batch(size, list(map(Share, self._store, parts, self._indices)))

    def _streaming(self, order: Rows) -> Iterator[Batch]:
        """Each replica is sent only its own rows."""
        for chunk in self._chunks():
            blocks, batches = self._free_blocks(), list(self._cut(chunk))
            for replica in self._replicas:
                parts = [order[own[replica].start : own[replica].stop] for _, own in batches]
                rows = order[chunk.start : chunk.stop] if len(blocks) == 1 else np.concatenate(parts).astype(np.int64)
                self._upload(rows, [blocks[replica]], 0)
            spans = [range(0)] * len(blocks)
            for size, own in batches:
                spans = [range(span.stop, span.stop + len(part)) for span, part in zip(spans, own, strict=True)]
                yield Batch(size, list(map(Share, blocks, spans)))
            self._ring.append((blocks, self.backend.mark()))

    def _free_blocks(self) -> list[list[Block]]:
        if len(self._ring) < _CHUNKS_IN_FLIGHT:
            rows = min(self.steps, self._chunk_rows // self.batch_size) * -(-self.batch_size // len(self._replicas))
            return [self._allocate(replica, rows) for replica in self._replicas]
        blocks, wait = self._ring.popleft()
        wait()
        return blocks
