"""Windows over a series."""

from typing import Any

import numpy as np

from mirrored.graph.tensor import Array
from mirrored.ops.checks import one_of
from mirrored.training.arguments import check_counts
from mirrored.training.data.conversion import to_rows
from mirrored.training.data.stored import in_memory
from mirrored.utils.samples import Batches, Samples


def timeseries_dataset_from_array(
    data: Any,
    targets: Any,
    sequence_length: int,
    sequence_stride: int = 1,
    sampling_rate: int = 1,
    batch_size: int | None = 128,
    shuffle: bool = False,
    seed: int | None = None,
    start_index: int | None = None,
    end_index: int | None = None,
    format: str = "tf",
) -> Batches:
    """Make a `PyDataset` of sliding windows over a series, in batches of shape `(batch, sequence_length, ...)`.

    - `data`: the series, with time on axis 0.
    - `targets`: `targets[i]` goes with the window that starts at step `i`. None gives windows alone.
    - `sequence_length`: the number of steps in a window.
    - `sequence_stride`: the distance between the starts of two windows.
    - `sampling_rate`: the distance between the steps inside a window.
    - `shuffle`, `seed`: whether each pass takes the windows in a new order, and its seed.
    - `start_index`, `end_index`: use only `data[start_index:end_index]`.
    - `format`: accepted for Keras scripts. The result is always a `PyDataset`.
    """
    check_counts(1, sequence_length=sequence_length, sequence_stride=sequence_stride, sampling_rate=sampling_rate)
    check_counts(0, start_index=start_index, end_index=end_index)
    one_of("format", format, ("tf", "grain"))
    series = in_memory(to_rows("data", data))
    if end_index is not None and end_index > len(series):
        raise ValueError(f"`end_index` is {end_index}, but `data` has only {len(series)} steps.")
    series = series[start_index:end_index]
    labels = None if targets is None else in_memory(to_rows("targets", targets))[start_index:]
    offsets = np.arange(sequence_length) * sampling_rate
    fitting = len(series) - offsets[-1]
    starts = np.arange(0, fitting if labels is None else min(fitting, len(labels)), sequence_stride)
    if not starts.size:
        raise ValueError(
            f"There is no window with a target: one spans {offsets[-1] + 1} steps, and `data` has {len(series)} "
            "between `start_index` and `end_index`. Shorten `sequence_length`, or check `targets`."
        )

    def load(numbers: Array) -> Any:
        windows = series[starts[numbers, None] + offsets]
        return windows if labels is None else (windows, labels[starts[numbers]])

    return Samples(load, len(starts), batch_size, shuffle, seed)
