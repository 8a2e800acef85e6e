"""Tracing a model at many of the input sizes that it accepts, from 1 to tens of thousands."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

from mirrored.exporting.alignment import pairs
from mirrored.exporting.signature import Inputs
from mirrored.exporting.tracing import ExportError, Sample
from mirrored.graph.subgraph import all_nodes
from mirrored.graph.tensor import Node, Shape, Tensor

FIX = "Give that size a number, in the `Input` or in `input_signature`."

_SCALES = (1, 2, 3, 6, 12, 24, 50, 120, 300, 800, 2500, 8000, 30_000)
_BATCHES = (2, 3, 5, 7, 12, 37, 100, 421, 5003)
# A size may have to be a multiple of one of these, as where a U-Net halves it and doubles it again.
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 12, 30, 840)
_LEAST_SAMPLES = 12
_LARGEST_GROWTH = 1 << 18  # elements by which a trace's constants may grow, to limit the memory of tracing
_MISFITS = (ValueError, IndexError, AssertionError)


class Sampler:
    """Collects the traces. `symbols` has each input axis's size, or a name if it varies. Axes of one name are equal."""

    def __init__(self, inputs: Inputs, trace: Callable[[Sequence[Shape]], Sample]) -> None:
        self._trace, self._random = trace, random.Random(0)
        self.samples: list[Sample] = []
        self._sizes: list[dict[str, int]] = []
        self._error: Exception | None = None
        for self.symbols in _namings(inputs):
            self._names = list(dict.fromkeys(n for row in self.symbols for n in row if isinstance(n, str)))
            if self._explore():
                return
        raise ValueError(f"{self._error}" + (f" No size fits where the shape has None. {FIX}" if self._names else ""))

    def _explore(self) -> bool:
        """Sample many scales, and return whether any fits. Size 1 proves nothing, since it always broadcasts."""
        if not self._names:
            return self._add({})
        scales = []
        for scale in _SCALES[1:]:
            if self._add_near(scale):
                scales.append(scale)
            if self.samples and _constants(self.samples[-1]) - _constants(self.samples[0]) > _LARGEST_GROWTH:
                break
        if not scales:
            return False
        self._add({name: 2 if name == "batch" else 1 for name in self._names})
        for scale in scales * _LEAST_SAMPLES:
            if len(self.samples) < _LEAST_SAMPLES:
                self._add_near(scale)
        return True

    def sweep(self, period: int) -> None:
        """Add `period` consecutive sizes, to pin down the offset in a formula that divides by `period`."""
        start = self._sizes[len(self._sizes) // 2]
        for step in range(1, period + 1):
            self._add({name: size + step for name, size in start.items()})

    def _add_near(self, scale: int) -> bool:
        multiples = [multiple for multiple in _MULTIPLES if multiple <= scale]
        return any(self._add(self._draw(scale, multiple)) for multiple in multiples)

    def _draw(self, scale: int, multiple: int) -> dict[str, int]:
        """Draw a distinct size for each name, so that no formula mistakes one axis for another."""
        sizes: dict[str, int] = {}
        for name in self._random.sample(self._names, len(self._names)):
            if name == "batch" and len(self._names) > 1:
                start, step = self._random.choice(_BATCHES if multiple == 1 else _BATCHES[:5]), 1
            else:
                start, step = self._random.randrange(scale, scale + scale // 2 or 2) // multiple * multiple, multiple
            sizes[name] = next(size for size in count(start, step) if size not in sizes.values())
        return sizes

    def _add(self, sizes: dict[str, int]) -> bool:
        try:
            sample = self._trace([tuple(sizes[n] if isinstance(n, str) else n for n in row) for row in self.symbols])
        except ExportError:
            raise
        except _MISFITS as error:
            self._error = error if self._error is None or 20 < max(sizes.values()) < 100 else self._error
            return False
        while self.samples and (verdict := self._compare(self.samples[-1], sample)):
            if verdict < 0:
                return False
            del self.samples[-1], self._sizes[-1]
        self.samples.append(sample)
        self._sizes.append(sizes)
        return True

    def _compare(self, old: Sample, new: Sample) -> int:
        """Return 0 if two samples have the same graph. Otherwise return 1 to keep the new one, or -1 to keep the old.

        Ops simplify axes of size 0 and 1, so a sample in which a tensor has shrunk that far may differ, and is dropped.
        """
        shrunk = 0
        for ours, theirs in pairs(old.graph, new.graph):
            if theirs is None:
                if not shrunk:
                    raise ExportError(_differing(old, ours))
                return shrunk
            for a, b in zip(ours.shape, theirs.shape, strict=True) if isinstance(ours, Tensor) else ():
                if a != b and min(a, b) == 0:
                    return 1 if a < b else -1
                if a != b and min(a, b) == 1:
                    shrunk = shrunk or (1 if a < b else -1)
        return 0

    def twins(self) -> dict[Any, list[Any]]:
        """Map each node and tensor of the first sample to its counterparts in all the samples."""
        found: dict[Any, list[Any]] = {}
        for sample in self.samples:
            for ours, theirs in dict(pairs(self.samples[0].graph, sample.graph)).items():
                found.setdefault(ours, []).append(theirs)
        return found


def _differing(sample: Sample, node: Node | None) -> str:
    return (
        f"{sample.origin(node)} runs other operations for other sizes of input, as a Python `if` or `for` over a "
        f"size does. Use `ops.scan` or `ops.cond`. Or: {FIX}"
    )


def _constants(sample: Sample) -> int:
    return sum(x.size for node in all_nodes(sample.graph.nodes) for x in node.inputs if x.data is not None)


def _namings(inputs: Inputs) -> Iterator[list[list[int | str]]]:
    """Each open size on its own, then equal to those on that axis of other inputs, and then all equal."""
    ways: list[Callable[[str, int], str]] = [
        lambda name, axis: f"{name}_{axis}",
        lambda name, axis: f"size_{axis}",
        lambda name, axis: "size",
    ]
    seen = []
    for way in ways:
        symbols = [
            [(way(name, axis) if axis else "batch") if size is None else size for axis, size in enumerate(x.shape)]
            for name, x in zip(inputs.names, inputs.tensors, strict=True)
        ]
        if (distinct := len({n for row in symbols for n in row})) not in seen:
            seen.append(distinct)
            yield symbols
