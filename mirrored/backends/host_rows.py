"""Copying rows of a host array, on several threads: one alone cannot keep a fast GPU fed."""

import numpy as np

from mirrored.backends.base import Rows
from mirrored.backends.threads import in_parts
from mirrored.graph.tensor import Array

_BYTES_A_THREAD = 1 << 20


def copy_rows(out: Array, array: Array, rows: Rows) -> None:
    """out[:] = array[rows], converting the dtype."""
    in_parts(lambda part: _copy(out[part], array, rows[part]), len(out), out.nbytes // _BYTES_A_THREAD + 1)


@np.errstate(over="ignore")  # a number that is too large becomes infinite, and is reported if it reaches the loss
def _copy(out: Array, array: Array, rows: Rows) -> None:
    if isinstance(rows, range):
        out[...] = array[rows.start : rows.stop]
    elif array.dtype == out.dtype and array.flags.c_contiguous and array.flags.aligned:
        np.take(array, rows, axis=0, out=out, mode="clip")  # the default mode would copy twice
    else:
        out[...] = array[rows]
