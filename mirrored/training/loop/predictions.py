"""Collecting each batch's outputs into arrays for the whole data."""

import math
import tempfile
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Shape
from mirrored.runtime.step import Step
from mirrored.training.data import stored

_SEGMENT_BYTES = 64 << 20


class Predictions:
    """If the number of `rows` is known, outputs are copied straight into the result. Otherwise segments are joined."""

    def __init__(self, rows: int | None) -> None:
        self._rows = rows
        self._full: list[list[Array]] = []  # earlier segments
        self._arrays: list[Array] = []  # (rows, outputs a row, ...)
        self._done = 0
        self._step: Step | None = None

    def add(self, step: Step, rows: int) -> None:
        """Start copying the results of a step that has just been started."""
        for output in step.outputs:
            if not output.shape or output.shape[0] % rows:
                raise ValueError(
                    f"`predict` needs an output row for each of {rows} samples, but got shape {output.shape}."
                )
        shapes = [(output.shape[0] // rows, *output.shape[1:]) for output in step.outputs]
        if self._step and shapes != (known := [array.shape[1:] for array in self._arrays]):
            raise ValueError(
                f"`predict` cannot join outputs whose shape for one sample changes, from {known} to {shapes}. "
                "Pad the batches alike, or call `predict_on_batch` on each."
            )
        if not self._arrays or self._done + rows > len(self._arrays[0]):
            self._start_segment(step, rows, shapes)
        parts = [array[self._done : self._done + rows] for array in self._arrays]
        step.download([part.reshape(output.shape) for part, output in zip(parts, step.outputs, strict=True)])
        self._step, self._done = step, self._done + rows

    def _start_segment(self, step: Step, rows: int, shapes: list[Shape]) -> None:
        if self._arrays:
            self._full.append([array[: self._done] for array in self._arrays])
        room = self._rows or rows * max(1, _SEGMENT_BYTES // max(1, sum(y.nbytes for y in step.outputs)))
        self._arrays = [_empty((room, *s), dtypes.to_numpy(y.dtype)) for s, y in zip(shapes, step.outputs, strict=True)]
        self._done = 0

    def result(self) -> Any:
        assert self._step is not None
        self._step.backend.synchronize()
        segments = zip(*self._full, [array[: self._done] for array in self._arrays], strict=True)
        return self._step.pack([self._join(parts) for parts in segments])

    def _join(self, parts: tuple[Array, ...]) -> Array:
        # NumPy has no bfloat16 of its own, so other libraries would not know what to do with one.
        dtype = np.dtype(np.float32) if parts[0].dtype.name == "bfloat16" else parts[0].dtype
        whole = parts[0]
        if not self._rows or dtype != whole.dtype:
            whole = np.concatenate(parts, out=_empty((sum(map(len, parts)), *whole.shape[1:]), dtype), casting="unsafe")
        return whole.reshape(len(whole) * whole.shape[1], *whole.shape[2:])


def _empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Allocate an array. One that would take over half of the host's memory is backed by a temporary file."""
    if math.prod(shape) * dtype.itemsize <= 2 * stored.room_on_host():
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)
