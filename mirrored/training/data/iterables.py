"""Feeding batches from an iterable: a generator, a data loader or a `PyDataset`."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

from mirrored.backends.base import CHUNKS_IN_FLIGHT, Backend
from mirrored.training.data.arrays import Data, is_plain
from mirrored.training.data.conversion import is_array
from mirrored.training.data.feed import Batch, Batches, Chunk, Feed, ShardSource, bytes_a_row
from mirrored.training.py_dataset import PyDataset


def is_iterable_of_batches(value: Any) -> bool:
    """A list counts only if it holds tuples of arrays. Any other list is one array, or one for each input."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, tuple) and not is_plain(item) for item in value)
    return isinstance(value, Iterable) and not (
        is_array(value) or isinstance(value, tuple | range | Mapping | str | bytes)
    )


class IterableFeed(Feed):
    """`convert(x, y, sample_weight)` makes Data of a batch. `name` is the argument that `source` came in."""

    def __init__(
        self,
        source: Any,
        name: str,
        convert: Callable[..., Data],
        backend: Backend,
        steps_per_epoch: int | None,
        batch_split: Sequence[float] = (),
    ) -> None:
        super().__init__(backend, batch_split)
        self.source, self._name, self._convert = source, name, convert
        self._behind = 0  # batches that the next pass must first read and drop
        self._is_endless = isinstance(source, PyDataset) and source.num_batches is None
        if self._is_endless and not steps_per_epoch:
            raise ValueError(
                f"`{name}` is a PyDataset with no end. Give it a `__len__`, or say how many batches to take with "
                "`steps_per_epoch`, `validation_steps` or `steps`."
            )
        self.steps = steps_per_epoch if self._is_endless else _length(source)

    def batches(self, seed: int | None = None, number: int = 0, start: int = 0) -> Batches:
        """Only a PyDataset is shuffled, and by whole batches."""
        is_dataset = isinstance(self.source, PyDataset)
        with contextlib.closing(self._dataset_pass(seed, number, start) if is_dataset else self._pass(start)) as items:
            for seen, (index, item) in enumerate(items):
                data = self._data(index, item)
                specs, shards = data.specs(len(data)), self._shards(len(data))
                row_bytes = bytes_a_row(specs)
                if seen >= CHUNKS_IN_FLIGHT:
                    self._expect_batches(len(data) * sum(row_bytes))
                blocks = self._take_blocks([max(map(len, shards)) * size for size in row_bytes])
                pairs = list(zip(blocks, shards, strict=True))
                uploads = [finish for own, rows in pairs for finish in self._upload(data.fields, rows, [own])]
                sources = [ShardSource(own, range(len(rows))) for own, rows in pairs]
                batch = Batch(sources, specs, row_bytes, data, range(len(data)))
                yield from self._batches_of([Chunk(uploads, [batch], blocks)])

    def _pass(self, start: int) -> Generator[tuple[int, Any], None, None]:
        """Yield numbered items. An iterator continues from where it is, and is not closed, since the user owns it."""
        start = 0 if isinstance(self.source, Iterator) else start
        yield from zip(count(start), islice(self._caught_up() if self._behind else self.source, start, None))

    def catch_up(self, passes: int, batches: int, endless: bool) -> None:
        if isinstance(self.source, PyDataset):
            for _ in range(passes):  # this is where such data sets shuffle themselves
                self.source.on_epoch_begin()
                self.source.on_epoch_end()
        elif isinstance(self.source, Iterator) or (endless and not self.steps):
            self._behind = batches

    def _caught_up(self) -> Iterator[Any]:
        """Skip the batches that were used before the backup, and return the rest of that pass."""
        behind, self._behind = self._behind, 0
        while True:
            items, before = iter(self.source), behind
            for item in items:
                if not behind:
                    return chain([item], items)
                behind -= 1
            if behind == before:
                return iter(())

    def _dataset_pass(self, seed: int | None, number: int, start: int) -> Generator[tuple[int, Any], None, None]:
        dataset = self.source
        dataset.on_epoch_begin()
        steps = self.steps or 0
        order = range(number * steps, (number + 1) * steps) if self._is_endless else dataset._start_pass(seed, number)
        left = len(order) - start
        shard = (lambda rows: self._shards(rows)[0]) if self.backend.group.size > 1 else None
        try:
            with contextlib.closing(dataset._fetch(order[start:], shard)) as items:
                for pair in zip(order[start:], items, strict=True):
                    left -= 1
                    yield pair
        finally:  # a caller that counts steps closes this generator without exhausting it
            if not left:
                dataset.on_epoch_end()

    def _data(self, index: int, item: Any) -> Data:
        is_text = isinstance(item, list) and item and isinstance(item[0], str | bytes)
        parts = item if isinstance(item, list | tuple) and not is_text else (item,)
        try:
            if not 1 <= len(parts) <= 3:
                raise ValueError(f"A batch must be x, (x, y) or (x, y, sample_weight), but has {len(parts)} parts.")
            return replace(self._convert(*parts), batch=index)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In batch {index} of `{self._name}`: {error}") from None


def _length(source: Any) -> int | None:
    if isinstance(source, PyDataset):
        return source.num_batches
    with contextlib.suppress(TypeError, NotImplementedError):  # how loaders say that they do not know
        return len(source) if isinstance(source, Sized) else None
    return None
