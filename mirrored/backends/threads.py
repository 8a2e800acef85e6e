"""Running NumPy's work on several threads. NumPy releases the GIL inside each call."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

from mirrored.compiler.layouts import even_parts

_MOST_THREADS = 8


def core_count() -> int:
    """How many CPU cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    """How many threads to use: one for each core, or OMP_NUM_THREADS if that is set, up to a limit."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(_MOST_THREADS, int(share) if share.isdigit() else core_count()))


@cache
def _pool(process: int) -> tuple[ThreadPoolExecutor, int]:
    """The thread pool and its size. It is cached by process id, as a forked child has none of its parent's threads."""
    count = thread_count()
    return ThreadPoolExecutor(count, thread_name_prefix="mirrored"), count


def start_parts(function: Callable[[slice], None], total: int, most: int) -> list[Future[None]]:
    """As `in_parts`, but return the futures without waiting for them."""
    pool, count = _pool(os.getpid())
    return [pool.submit(function, slice(part.start, part.stop)) for part in even_parts(total, min(most, count))]


def in_parts(function: Callable[[slice], None], total: int, most: int) -> None:
    """Call `function` on up to `most` slices that together cover `total` items, each on its own thread."""
    if most < 2:
        function(slice(0, total))
        return
    pool, count = _pool(os.getpid())
    own, *others = (slice(part.start, part.stop) for part in even_parts(total, min(most, count)))
    jobs = [pool.submit(function, part) for part in others]
    try:
        function(own)
    finally:
        wait(jobs)  # all of them, even after an error: the caller may reuse their memory
    for job in jobs:
        job.result()
