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

# Set in a data set's worker threads: the threads that wait for their batches. It is used to detect deadlocks.
waiting_threads: ContextVar[tuple[int, ...]] = ContextVar("waiting_threads", default=())

Shard = Callable[[int], range]  # from a batch's size to the rows that this process uses
# Set while a worker of a cluster fetches a batch for a step: the data set, and this worker's shard.
_asked: ContextVar[tuple["PyDataset", Shard] | None] = ContextVar("asked", default=None)


class PyDataset:
    """The base class for data sets that load or make one batch at a time. Pass an instance as `x` to `fit`.

    Define `__getitem__(index)`, which returns a whole batch as `(x, y)` or `(x, y, sample_weight)`, and `__len__` or
    `num_batches`.

    - `workers`: the number of threads that make batches in the background. They still arrive in order. With 0 or 1,
      each is made when it is needed.
    - `use_multiprocessing`: ignored. Workers are always threads, since CUDA does not work in a forked process.
    - `max_queue_size`: the most batches that workers make ahead.

    ```pycon
    >>> class Squares(mirrored.utils.PyDataset):
    ...     def __len__(self):
    ...         return 3
    ...
    ...     def __getitem__(self, index):
    ...         x = np.arange(4 * index, 4 * index + 4.0)[:, None]
    ...         return x, x**2
    >>> [x.shape for x, y in Squares(workers=2)]
    [(4, 1), (4, 1), (4, 1)]

    ```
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
        """The number of batches in one pass, or None if there is no end. By default it is `len(self)`, if defined."""
        return len(self) if hasattr(self, "__len__") else None

    def __iter__(self) -> Iterator[Any]:
        return self._fetch(count() if self.num_batches is None else range(self.num_batches))

    def rows_needed(self, batch_size: int) -> range:
        """Return the rows of a batch of this size that will be used, so that `__getitem__` can skip loading others.

        That is all of them, except under `MultiWorkerMirroredStrategy`, where each worker trains on its own shard. The
        batch must still have its whole size, but the other rows may be zeros.
        """
        dataset, shard = _asked.get() or (None, range)
        return shard(batch_size) if dataset is self else range(batch_size)

    def on_epoch_begin(self) -> None:
        """Called before each pass over the batches."""

    def on_epoch_end(self) -> None:
        """Called after each pass over the batches. Override it to reshuffle your samples, for example."""

    def _start_pass(self, seed: int | None, number: int) -> Sequence[int]:
        """Return the order of the batch indices in pass `number`. The data set must be finite."""
        steps = self.num_batches or 0
        return range(steps) if seed is None else np.random.default_rng([seed, number]).permutation(steps).tolist()

    def _fetch(self, indices: Iterable[int], shard: Shard | None = None) -> Generator[Any, None, None]:
        """Yield the batches at `indices`, in order. A worker's exception is raised when its batch is due."""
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
