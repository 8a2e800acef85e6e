"""Finding the rows of data that made a step fail. This runs on the host, and only after an error."""

from collections.abc import Callable

import numpy as np

from mirrored.graph import dtypes
from mirrored.training.data.arrays import Data, Field
from mirrored.training.data.feed import Batch

_MOST_TRIALS = 256
_MOST_LISTED = 5


def bad_rows(batch: Batch, has_bad_loss: Callable[[Data, int], bool] | None = None) -> str:
    """Sentences that name the batch's rows with NaN or infinity. Empty if there are none.

    The model may mask some on purpose. So of several rows, only those for which `has_bad_loss` is true are named,
    unless it is true for none.
    """
    data, rows = batch.data, np.sort(batch.rows)
    floats = [field for field in data.fields if dtypes.is_float(field.dtype)]
    found = [(field, rows[~np.isfinite(field.take(rows)).reshape(len(rows), -1).all(1)]) for field in floats]
    suspects = sorted({row for _, bad in found for row in bad.tolist()})
    if has_bad_loss and len(suspects) > 1:
        suspects = [row for row in suspects[:_MOST_TRIALS] if has_bad_loss(data, row)] or suspects
    named = [(field, bad[np.isin(bad, suspects)].tolist()) for field, bad in found]
    return " ".join(_sentence(data, field, bad) for field, bad in named if bad)


def _sentence(data: Data, field: Field, rows: list[int]) -> str:
    values = field.take(range(rows[0], rows[0] + 1)).ravel()
    first = int(np.argmin(np.isfinite(values)))
    kind = "NaN" if np.isnan(values[first]) else f"infinity (or a number too large for {field.dtype})"
    text = f"`{field.name}` has {kind} in row {data.first_row + rows[0]}"
    if data.batch is not None:
        text += f" of batch {data.batch}"
    if field.columns:
        text += f", column {field.columns[first * len(field.columns) // len(values)]!r}"
    if others := [f"row {data.first_row + row}" for row in rows[1:_MOST_LISTED]]:
        text += f" (also see {', '.join(others)}{' and more' if len(rows) > _MOST_LISTED else ''})"
    return f"{text}."
