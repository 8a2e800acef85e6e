"""Collecting each batch's outputs into arrays for the whole data."""

from typing import Any

import numpy as np

from mirrored.distribute.step import Step
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array


class Predictions:
    def __init__(self, rows: int) -> None:
        self._rows, self._done = rows, 0
        self._arrays: list[Array] = []  # (rows, outputs a row, ...)
        self._step: Step | None = None

    def add(self, step: Step, rows: int) -> None:
        """Start copying the results of a step that has just been started."""
        for output in step.outputs:
            if not output.shape or output.shape[0] % rows:
                raise ValueError(
                    f"`predict` needs an output row for each of {rows} samples, but got shape {output.shape}."
                )
        shapes = [(self._rows, output.shape[0] // rows, *output.shape[1:]) for output in step.outputs]
        if self._step is None:
            self._arrays = [np.empty(s, dtypes.to_numpy(y.dtype)) for s, y in zip(shapes, step.outputs, strict=True)]
        if shapes != [array.shape for array in self._arrays]:
            raise ValueError("`predict` cannot join outputs whose rows change shape with the batch size.")
        parts = [array[self._done : self._done + rows] for array in self._arrays]
        step.download([part.reshape(output.shape) for part, output in zip(parts, step.outputs, strict=True)])
        self._step, self._done = step, self._done + rows

    def result(self) -> Any:
        assert self._step is not None
        self._step.backend.synchronize()
        joined = [a[: self._done].reshape(self._done * a.shape[1], *a.shape[2:]) for a in self._arrays]
        # NumPy has no bfloat16 of its own, so other libraries would not know what to do with one.
        return self._step.pack([a.astype(np.float32) if a.dtype.name == "bfloat16" else a for a in joined])
