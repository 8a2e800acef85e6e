"""A trace of a few training steps, for Perfetto."""

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mirrored.backends import spans
from mirrored.callbacks.callback import Callback
from mirrored.compiler.program import (
    EXCHANGE_STREAM,
    HOST,
    MAIN_STREAM,
    SIDE_STREAM,
    STAGING_STREAM,
    Buffer,
    Instruction,
)
from mirrored.devices.device import check_count
from mirrored.saving.atomic import replacing

_STREAMS = {MAIN_STREAM: "main", EXCHANGE_STREAM: "exchange", SIDE_STREAM: "side", STAGING_STREAM: "staging"}
_Event = dict[str, Any]


class Timeline(Callback):
    """Profiles a few steps of `fit`, and writes a trace to open at https://ui.perfetto.dev.

    The trace shows when each kernel and copy ran, on each replica and stream, with the steps placed end to end.

    - `path`: the JSON file to write.
    - `steps`: the number of steps to time. A shorter fit gives the steps that it has.
    - `skip`: the number of warm-up steps before those.

    Timing slows those steps a little, and changes no result.

    ```pycon
    >>> import json, pathlib
    >>> model = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> timeline = mirrored.callbacks.Timeline("trace.json")
    >>> history = model.fit(np.ones((40, 4)), np.ones(40), batch_size=8, verbose=0, callbacks=[timeline])
    >>> "traceEvents" in json.loads(pathlib.Path("trace.json").read_text())
    True

    ```
    """

    def __init__(self, path: str | os.PathLike[str], steps: int = 3, skip: int = 2) -> None:
        check_count("steps", steps)
        if isinstance(skip, bool) or not hasattr(skip, "__index__") or skip < 0:
            raise ValueError(f"`skip` must be a whole number, at least 0, but got {skip!r}.")
        self.path, self.steps, self.skip = Path(path), int(steps), int(skip)
        self._runs: list[spans.Run] = []
        self._seen = self._first = 0

    def on_train_begin(self, logs: Any = None) -> None:
        if self._is_chief:
            self.path.parent.mkdir(parents=True, exist_ok=True)  # a bad path fails now
        if self.path.is_dir():
            raise IsADirectoryError(f"`path` must name a file, such as 'timeline.json', but {self.path} is a folder.")
        expected = (self.params["steps"] or 0) * self.params["epochs"]
        self._first = min(self.skip, max(expected - self.steps, 0)) if expected else self.skip
        self._runs, self._seen = [], 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._is_timing():
            spans.recorder.set(self._runs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._is_timing():
            spans.recorder.set(None)
        self._seen += 1
        if self._seen == self._first + self.steps:
            self._write()

    def on_train_end(self, logs: Any = None) -> None:
        if self._seen < self._first + self.steps:
            self._write()

    def _is_timing(self) -> bool:
        return 0 <= self._seen - self._first < self.steps

    def _write(self) -> None:
        runs, self._runs = self._runs, []
        if not self._is_chief:
            return
        if not runs:
            warnings.warn(
                f"{self.path} was not written: the fit ended within the {self._first} steps that `skip` leaves out, "
                "or another Timeline took the same steps.",
                stacklevel=2,
            )
            return
        trace = {"traceEvents": [*_tracks(runs), *_slices(runs, self._first)], "displayTimeUnit": "ms"}
        with replacing(self.path) as temporary:
            temporary.write_text(json.dumps(trace))


def _tracks(runs: Sequence[spans.Run]) -> Iterator[_Event]:
    """Name a trace process for each replica and a thread for each stream. Perfetto reserves 0, so ids start at 1."""
    for replica, device in enumerate(runs[0].devices):
        name = f"replica {replica} on {device.name}"
        yield {"ph": "M", "name": "process_name", "pid": replica + 1, "args": {"name": name}}
    for replica, stream in sorted({i.stream for run in runs for i in run.program.instructions}):
        name = _STREAMS[stream]
        yield {"ph": "M", "name": "thread_name", "pid": replica + 1, "tid": stream + 1, "args": {"name": name}}


def _slices(runs: Sequence[spans.Run], first: int) -> Iterator[_Event]:
    elapsed = 0.0
    for step, run in enumerate(runs, first):
        for span in run.spans:
            instructions = [run.program.instructions[position] for position in span.positions]
            start, end = (round(1e9 * (elapsed + seconds)) for seconds in (span.start, span.end))
            event = _copy(instructions[0]) if instructions[0].op == "copy" else _compute(instructions)
            replica, stream = instructions[0].stream
            event["args"]["step"] = step
            yield {
                "ph": "X",
                "pid": replica + 1,
                "tid": stream + 1,
                "ts": start / 1e3,
                "dur": (end - start) / 1e3,
            } | event
        elapsed += max((span.end for span in run.spans), default=0)


def _copy(instruction: Instruction) -> _Event:
    (source,), (target,) = instruction.inputs, instruction.outputs
    origin = "host" if source.slot == HOST else f"replica {source.replica}"
    name = "copy to host" if target.slot == HOST else f"copy from {origin}"
    return {"name": name, "cat": "copy", "args": {"bytes": source.nbytes}}


def _compute(instructions: Sequence[Instruction]) -> _Event:
    first, *others = instructions
    name = f"{first.attrs.get('kernel', first.op)}{f' and {len(others)} more' if others else ''}"
    layers = ", ".join(dict.fromkeys(each.scope for each in instructions if each.scope))
    return {
        "name": name,
        "cat": "copy" if first.primitive.is_collective else "compute",
        "args": {"layer": layers, "inputs": _shapes(first.inputs), "outputs": _shapes(first.outputs)},
    }


def _shapes(buffers: Sequence[Buffer]) -> str:
    return ", ".join(f"{buffer.dtype}{list(buffer.shape)}" for buffer in buffers)
