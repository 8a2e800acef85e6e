"""Getting batches onto the devices, while the devices work on earlier ones."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, count, islice
from typing import Any, NamedTuple

from mirrored import tree
from mirrored.backends.base import CHUNKS_IN_FLIGHT, Backend, Block, Rows, Transfer
from mirrored.compiler.pipeline import shard_rows
from mirrored.runtime.step import Step
from mirrored.training.data.arrays import Data, Field
from mirrored.training.data.stored import Stored


class ShardSource(NamedTuple):
    """Where a replica's shard of a batch is: at `rows` of `blocks`, or at the indices in `rows` of `order`."""

    blocks: list[Block]
    rows: range
    order: Block | None = None


class Batch(NamedTuple):
    sources: list[ShardSource]
    specs: Any  # shapes and dtypes; while this is the same object, the step is reused
    row_bytes: list[int]
    data: Data
    rows: Rows  # its indices in `data`


Batches = Generator[Batch, None, None]
Epochs = Generator[Iterator[Batch], None, None]
Uploads = list[Callable[[], None]]  # for each upload in flight, a function that waits for it


class Chunk(NamedTuple):
    uploads: Uploads
    batches: list[Batch]
    blocks: list[list[Block]] | None = None  # buffers to recycle after these batches


class Feed(ABC):
    """A source of batches. Start each batch's step before asking for the next."""

    steps: int | None = None  # in one pass, if that is known; likewise the next two
    rows: int | None = None
    batch_size: int | None = None
    specs: Any = None  # of a full batch
    is_spent = False  # whether `endless` ran out of data
    source: Any = None  # the user's iterable, if there is one

    def __init__(self, backend: Backend, batch_split: Sequence[float] = ()) -> None:
        """`batch_split` has each replica's share of a batch, unless they are even."""
        self.backend, self._batch_split = backend, batch_split
        self._replicas = range(len(backend.devices))
        self._ring: deque[tuple[list[list[Block]], Callable[[], None]]] = deque()

    @abstractmethod
    def batches(self, seed: int | None = None, number: int = 0, start: int = 0) -> Batches:
        """Yield the batches of pass `number`, from batch `start` on. The order depends only on `number` and `seed`."""

    def endless(self, seed: int | None, done: int) -> Batches:
        """Yield batches pass after pass, skipping the first `done`. It ends only if the data cannot be read again."""
        first, start = divmod(done, self.steps) if self.steps else (0, 0)
        for number in count(first):
            batch = None
            with closing(self.batches(seed, number, start)) as batches:
                for batch in batches:
                    yield batch
            if batch is None and not start:
                self.is_spent = True
                return
            start = 0

    def epochs_across_passes(self, seed: int | None, steps: int, first: int, start: int) -> Epochs:
        """Yield epochs of `steps` batches that repeat the data as needed, from batch `start` of epoch `first` on."""
        with closing(self.endless(seed, first * steps + start)) as endless:
            yield islice(endless, steps - start)
            while True:
                yield islice(endless, steps)

    def epochs_within_passes(self, seed: int | None, steps: int, first: int) -> Epochs:
        """Yield epochs of up to `steps` batches, cut short where a pass ends, as in Keras's own loop."""
        for number in count(first):
            batch = None
            with closing(self.batches(seed, number)) as batches:
                for batch in batches:
                    yield chain([batch], islice(batches, steps - 1))
            if batch is None:
                return

    def catch_up(self, passes: int, batches: int, endless: bool) -> None:  # noqa: B027
        """On resuming, advance a stateful source to where it was after `passes` whole passes and `batches` in all."""

    def deliver(self, batch: Batch, step: Step) -> None:
        """Gather each replica's rows of the batch into the step's inputs."""
        for replica, source in enumerate(batch.sources):
            if source.rows:
                pairs = enumerate(zip(source.blocks, batch.row_bytes, strict=True))
                transfers = [Transfer(block, step.input_block(replica, n), size) for n, (block, size) in pairs]
                self.backend.gather(replica, transfers, source.rows, source.order)

    def _shards(self, rows: int) -> tuple[range, ...]:
        """The rows of a batch that each of this process's replicas gets."""
        group = self.backend.group
        shards = shard_rows(rows, max(group.size, len(self._replicas)), self._batch_split)
        return (shards[group.rank],) if group.size > 1 else shards

    def _expect_batches(self, nbytes: int) -> None:
        """Prepare for many batches of this size, of which two are uploading at a time."""
        self.backend.expect_uploads(2 * nbytes // self.backend.group.size)

    def _upload(self, fields: list[Field], rows: Rows, targets: list[list[Block]], start: int = 0) -> Uploads:
        uploads = []
        for number, field in enumerate(fields if len(rows) else ()):
            finish = self.backend.upload(*field.locate(rows), field.dtype, [own[number] for own in targets], start)
            if isinstance(field.values, Stored):  # its next read may overwrite these rows
                finish()
            else:
                uploads.append(finish)
        return uploads

    def _allocate(self, replica: int, sizes: Sequence[int]) -> list[Block]:
        return [self.backend.allocate(replica, size) for size in sizes]

    def _take_blocks(self, sizes: Sequence[int], held: int = 0) -> list[list[Block]]:
        """Get buffers of at least `sizes` for each replica, reusing an idle set. `held` sets are still in use."""
        if len(self._ring) + held >= CHUNKS_IN_FLIGHT:
            blocks, wait = self._ring.popleft()
            wait()
            if len(blocks[0]) == len(sizes) and all(b.nbytes >= size for b, size in zip(blocks[0], sizes, strict=True)):
                return blocks
        return [self._allocate(replica, sizes) for replica in self._replicas]

    def _return_blocks(self, blocks: list[list[Block]]) -> None:
        self._ring.append((blocks, self.backend.mark()))

    def _batches_of(self, chunks: Iterable[Chunk]) -> Batches:
        for uploads, batches, blocks in chunks:
            _finish(uploads)
            yield from batches
            if blocks:
                self._return_blocks(blocks)

    def _batches_ahead(self, chunks: Iterable[Chunk]) -> Batches:
        with closing(_one_ahead(chunks)) as started:  # a traceback would keep it open
            yield from self._batches_of(started)


def _finish(uploads: Uploads) -> None:
    for finish in uploads:
        finish()


def _one_ahead(chunks: Iterable[Chunk]) -> Generator[Chunk, None, None]:
    """Prefetch one chunk: other threads upload its rows while the current chunk's steps are launched."""
    started: deque[Chunk] = deque()
    try:
        for chunk in chunks:
            started.append(chunk)
            if len(started) > 1:
                yield started.popleft()
        while started:
            yield started.popleft()
    finally:
        for chunk in started:
            _finish(chunk.uploads)


def bytes_a_row(specs: Any) -> list[int]:
    return [spec.nbytes // spec.shape[0] for spec in tree.flatten(specs)]
