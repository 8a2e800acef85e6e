"""Pausing Python's garbage collector. Compiling makes many objects and few cycles, so collecting only wastes time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the collector by its threshold. That leaves `gc.disable` to graph capture, which needs it to be safe."""
    thresholds = gc.get_threshold()
    if not thresholds[0]:  # another thread, or the user, has paused it
        yield
        return
    try:
        gc.set_threshold(0)
        yield
    finally:
        gc.set_threshold(*thresholds)
