"""The lock that lets one thread at a time run a model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mirrored.training.py_dataset import waiting_threads


class ModelLock:
    """A re-entrant lock that raises in place of deadlocking with a `PyDataset`'s worker."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._owner: int | None = None

    @contextmanager
    def held(self, method: str) -> Iterator[None]:
        """Wait for the lock, to run the model's `method`."""
        if self._owner in waiting_threads.get():
            raise RuntimeError(
                f"A PyDataset's worker called `{method}` on the model that is waiting for its batch. Workers may call "
                "`predict` or `predict_on_batch`. For anything else, set `workers=1` or use a callback."
            )
        with self._lock, self.held_if_free():
            yield

    @contextmanager
    def held_if_free(self) -> Iterator[bool]:
        """Take the lock unless another thread has it, and tell whether that worked."""
        if not self._lock.acquire(blocking=False):
            yield False
            return
        outer, self._owner = self._owner, threading.get_ident()
        try:
            yield True
        finally:
            self._owner = outer
            self._lock.release()
