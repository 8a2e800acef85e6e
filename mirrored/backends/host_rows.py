"""Copying rows of a host array, on several threads: one alone cannot keep a fast GPU fed."""

import math
from concurrent.futures import Future
from functools import partial

import numpy as np

from mirrored.backends.base import Rows
from mirrored.backends.threads import in_parts, start_parts
from mirrored.graph.tensor import Array

_BYTES_A_WAKING = 3 << 18  # what a thread copies in the time that it takes to wake another


def copy_rows(out: Array, array: Array, rows: Rows) -> None:
    """out[:] = array[rows], converting the dtype."""
    in_parts(partial(_copy_part, out, array, rows), len(out), _best_threads(out))


def start_copying_rows(out: Array, array: Array, rows: Rows) -> list[Future[None]]:
    """Start `copy_rows` in the background. A copy that is too small for a thread is done at once."""
    if threads := _best_threads(out):
        return start_parts(partial(_copy_part, out, array, rows), len(out), threads)
    _copy(out, array, rows)
    return []


def _best_threads(out: Array) -> int:
    """The thread count that minimizes the time: n threads cost n wake-ups, plus an n-th of the copy."""
    return math.isqrt(out.nbytes // _BYTES_A_WAKING)


def _copy_part(out: Array, array: Array, rows: Rows, part: slice) -> None:
    _copy(out[part], array, rows[part])


@np.errstate(over="ignore")  # a number that is too large becomes infinite, and is reported if it reaches the loss
def _copy(out: Array, array: Array, rows: Rows) -> None:
    if isinstance(rows, range):
        out[...] = array[rows.start : rows.stop]
    elif array.dtype == out.dtype and array.flags.c_contiguous and array.flags.aligned:
        np.take(array, rows, axis=0, out=out, mode="clip")  # the default mode would copy twice
    else:
        out[...] = array[rows]
