"""Data sets that make their batches on demand."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np

# In a data set's worker: the threads that wait for its batches.
waiting_threads: ContextVar[tuple[int, ...]] = ContextVar("waiting_threads", default=())

Shard = Callable[[int], range]  # which rows this process uses, of a batch of so many
# While a worker of a cluster makes a batch for a step: the data set that it has asked, and its shard.
_asked: ContextVar[tuple["PyDataset", Shard] | None] = ContextVar("asked", default=None)


class PyDataset:
    """Define `__getitem__`, which returns a whole batch, and `__len__` or `num_batches` (None for no end).

    With several `workers`, up to `max_queue_size` batches are made ahead, and still arrive in order. Workers
    are threads even with `use_multiprocessing`, since a process that has used CUDA cannot fork.
    """

    # For subclasses that do not call `super().__init__`.
    workers, use_multiprocessing, max_queue_size = 1, False, 10

    def __init__(self, workers: int = 1, use_multiprocessing: bool = False, max_queue_size: int = 10) -> None:
        if workers < 0 or max_queue_size < 1:
            raise ValueError(
                f"`workers` must be at least 0 and `max_queue_size` at least 1, but got {workers} and {max_queue_size}."
            )
        self.workers, self.use_multiprocessing, self.max_queue_size = workers, use_multiprocessing, max_queue_size

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `__getitem__`, which returns one batch.")

    @property
    def num_batches(self) -> int | None:
        return len(self) if hasattr(self, "__len__") else None

    def __iter__(self) -> Iterator[Any]:
        return self._fetch(count() if self.num_batches is None else range(self.num_batches))

    def rows_needed(self, batch_size: int) -> range:
        """For `__getitem__`: which rows of a batch of this size will be used, so that it need load no others.

        That is all of them, except when a worker of a cluster makes the batch for a step. The batch must still have
        its whole size, and the other rows may be zeros.
        """
        dataset, shard = _asked.get() or (None, range)
        return shard(batch_size) if dataset is self else range(batch_size)

    def on_epoch_begin(self) -> None:
        """Called before each pass over the batches."""

    def on_epoch_end(self) -> None:
        """Called after each pass over the batches."""

    def _start_pass(self, seed: int | None, number: int) -> Sequence[int]:
        """The indices of the batches of a pass over a data set that has an end."""
        steps = self.num_batches or 0
        return range(steps) if seed is None else np.random.default_rng([seed, number]).permutation(steps).tolist()

    def _fetch(self, indices: Iterable[int], shard: Shard | None = None) -> Generator[Any, None, None]:
        """These batches, in this order. A worker's exception comes out in the place of its batch."""
        get = partial(self._get_shard, shard) if shard else self.__getitem__
        if self.workers <= 1:
            yield from (get(index) for index in indices)
            return
        waiting = (*waiting_threads.get(), threading.get_ident())
        pool = ThreadPoolExecutor(self.workers, "mirrored-dataset", waiting_threads.set, (waiting,))
        try:
            jobs = (pool.submit(get, index) for index in indices)
            ahead = deque(islice(jobs, self.max_queue_size))
            while ahead:
                batch = ahead.popleft().result()
                ahead.extend(islice(jobs, 1))
                yield batch
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a slow worker

    def _get_shard(self, shard: Shard, index: int) -> Any:
        previous = _asked.set((self, shard))
        try:
            return self[index]
        finally:
            _asked.reset(previous)
