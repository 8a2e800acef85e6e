"""Copying rows of a host array, on several threads: one alone cannot keep a fast GPU fed."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np

from mirrored.backends.base import Rows
from mirrored.compiler.layouts import even_parts
from mirrored.graph.tensor import Array

_BYTES_A_THREAD = 1 << 20
THREADS = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(THREADS, thread_name_prefix="mirrored-rows")


def copy_rows(out: Array, array: Array, rows: Rows) -> None:
    """out[:] = array[rows], converting the dtype."""
    parts = [slice(p.start, p.stop) for p in even_parts(len(out), min(THREADS, out.nbytes // _BYTES_A_THREAD + 1))]
    if len(parts) == 1:
        _copy(out, array, rows)
    else:
        jobs = [_pool(os.getpid()).submit(_copy, out[part], array, rows[part]) for part in parts]
        wait(jobs)  # all of them, even if one fails: the caller will reuse `out`
        for job in jobs:
            job.result()


@np.errstate(over="ignore")  # a number that is too large becomes infinite, and is reported if it reaches the loss
def _copy(out: Array, array: Array, rows: Rows) -> None:
    if isinstance(rows, range):
        out[...] = array[rows.start : rows.stop]
    elif array.dtype == out.dtype and array.flags.c_contiguous and array.flags.aligned:
        np.take(array, rows, axis=0, out=out, mode="clip")  # the default mode would copy twice
    else:
        out[...] = array[rows]
