"""Shape inference: trace a call with several sample sizes in place of None. Output sizes that vary become None."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mirrored import tree
from mirrored.graph import dtypes
from mirrored.graph.control.unrolling import with_unrolling_fallback
from mirrored.graph.tables import SHAPES_ONLY
from mirrored.graph.tensor import NoValueError, Tensor
from mirrored.graph.trace import Trace, current_trace, tracing
from mirrored.layers.context import enclosing_call, setting
from mirrored.layers.strings import STRING, Text
from mirrored.layers.symbolic import KerasTensor, PartialShape, symbols
from mirrored.runtime.eager import EagerTrace

_BATCH, _OTHER_BATCH = 13, 17
_LENGTH = 480  # long enough for many strided layers, and with many divisors
_SHORT_LENGTHS = (16, 2)  # for layers that have a maximum length
_LEAST_LENGTHS = tuple(2**power for power in range(9))
# For wide windows and margins. Some also divide by 7, 9, 11, 13 or 1000.
_LONG_LENGTHS = sorted([_LENGTH * 2**power for power in range(2, 14)] + [6000, 20_160, 720_720, 1_008_000])
_RATIOS = (2, 1 / 2, 4, 1 / 4)  # between the lengths of two inputs, such as a skip connection and what joins it
_PATIENCE_SECONDS = 0.1
_MISFITS = (ValueError, IndexError, AssertionError)


@dataclass
class _Sizes:
    """Sample sizes for None: `batch` on axis 0 and `length` on the others, unless `fixed` has that axis."""

    batch: int = _BATCH
    length: int = _LENGTH
    fixed: dict[int, int] = field(default_factory=dict)
    ratio: float = 1  # of the length in later inputs to that in the first
    sampled: set[tuple[int, int]] = field(default_factory=set, init=False)  # axes that got a sample, with its size

    def fill(self, shape: PartialShape, is_first: bool) -> tuple[int, ...]:
        length = self.length if is_first else math.ceil(self.length * self.ratio)
        samples = {a: length if a else self.batch for a, size in enumerate(shape) if size is None}
        self.sampled |= {(axis, size) for axis, size in samples.items() if axis not in self.fixed}
        return tuple(self.fixed.get(a, samples[a]) if size is None else size for a, size in enumerate(shape))

    def other(self) -> "_Sizes":
        return replace(self, batch=_OTHER_BATCH if self.batch == _BATCH else 2 * self.batch, length=2 * self.length)


def probe(
    run: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Any = (),
    thorough: bool = True,
    trace_class: type[Trace] = Trace,
) -> Any:
    """Infer the symbolic outputs of `run(*args, **kwargs)`, without changing any variable.

    Integers among the arguments and `options` are hints at what a size must be a multiple of. Unless it is `thorough`,
    it tries only a few sizes.
    """
    return _Prober(run, (args, kwargs), options, thorough, trace_class).outputs()


class _Prober:
    def __init__(
        self, run: Callable[..., Any], arguments: Any, options: Any, thorough: bool, trace_class: type[Trace]
    ) -> None:
        self._trace_class = trace_class
        self._run, self._arguments, self._options, self._thorough = run, arguments, options, thorough
        self._shapes = [x.shape for x in symbols(arguments)]
        self._unknown = {axis for shape in self._shapes for axis, size in enumerate(shape) if size is None}

    def outputs(self) -> Any:
        try:
            return self._attempt(_Sizes())
        except _MISFITS as error:
            if not self._unknown:
                raise
            for sizes in self._alternatives():
                with suppress(*_MISFITS):
                    return self._attempt(sizes)
            error.add_note(f"Sizes that are None in {', '.join(map(str, self._shapes))} were tried with sample values.")
            raise

    def _attempt(self, sizes: _Sizes) -> Any:
        first = self._trace(sizes)
        if not sizes.sampled:
            return _merge(first, first)
        outputs = _merge(first, self._trace(sizes.other()))
        return self._without_coincidences(outputs, sizes) if self._thorough else outputs

    def _alternatives(self) -> Iterator[_Sizes]:
        has_lengths = self._unknown != {0}
        if has_lengths:
            yield from (_Sizes(length=length) for length in _SHORT_LENGTHS)
        # An unknown size may have to equal the size that another input has on that axis.
        if fixed := {a: size for shape in self._shapes for a, size in enumerate(shape) if size and a in self._unknown}:
            yield _Sizes(fixed=fixed)
        if has_lengths and len(self._shapes) > 1:
            yield from (_Sizes(ratio=ratio) for ratio in _RATIOS)
        if not self._thorough:
            return
        multiple = _common_multiple([self._arguments, self._options])
        if 0 in self._unknown:
            yield from (_Sizes(batch=batch) for batch in (_LENGTH, *multiple))
        if has_lengths:
            yield from (_Sizes(length=length) for length in _while_quick(sorted([*multiple, *_LONG_LENGTHS])))

    def _without_coincidences(self, outputs: Any, sizes: _Sizes) -> Any:
        """Try very small and large sizes too, since two samples can agree by chance, as with `x[:, :5]`."""
        if 0 in self._unknown and any(y.shape[:1] != (None,) for y in symbols(outputs)):
            outputs = self._merged(outputs, [replace(sizes, batch=1)])
        if self._unknown <= {0}:
            return outputs
        outputs = self._merged(outputs, [replace(sizes, length=length) for length in _LEAST_LENGTHS])
        for length in _while_quick(_LONG_LENGTHS):
            if not any(map(self._has_shrunk, symbols(outputs))):
                break
            outputs = self._merged(outputs, [replace(sizes, length=length)])
        return outputs

    def _has_shrunk(self, y: KerasTensor) -> bool:
        """Whether an unknown length may have become 0 or 1 only because the sample was short."""
        alike = (zip(x[1:], y.shape[1:], strict=True) for x in self._shapes if len(x) == y.ndim)
        return 0 in y.shape or any((None, 1) in pairs for pairs in alike)

    def _merged(self, outputs: Any, choices: list[_Sizes]) -> Any:
        """Merge in the outputs for the first of `choices` at which the call works, if there is one."""
        for sizes in choices:
            with suppress(Exception):
                return _merge(outputs, self._trace(sizes))
        return outputs

    def _trace(self, sizes: _Sizes) -> Any:
        try:
            return with_unrolling_fallback(
                lambda: self._trace_class(notes={probe: sizes, SHAPES_ONLY: True}), partial(self._run_in, sizes=sizes)
            )
        except NoValueError:  # the layer looks at values, as it may under `run_eagerly`, so it is run on ones
            with suppress(Exception):
                return self._run_in(EagerTrace(notes={probe: sizes}), sizes)
            raise

    def _run_in(self, trace: Trace, sizes: _Sizes) -> Any:
        inputs = symbols(self._arguments)

        def placeholder(x: KerasTensor, is_first: bool) -> Any:
            if x.dtype == STRING:
                return Text(trace.placeholder(sizes.fill(x.shape, is_first), "uint8"))
            tensor = trace.placeholder(sizes.fill(x.shape, is_first), x.dtype)
            if trace.is_eager:
                tensor.data = np.ones(tensor.shape, dtypes.to_numpy(tensor.dtype))
            tensor.mask = None if x.mask is None else placeholder(x.mask, is_first)
            return tensor

        args, kwargs = tree.map_structure(
            lambda x: placeholder(x, x is inputs[0]) if isinstance(x, KerasTensor) else x, self._arguments
        )
        with tracing(trace), setting(enclosing_call, None):
            return self._run(*args, **kwargs)


def _common_multiple(nest: Any) -> list[int]:
    """A sample size that all the integers in `nest` divide, if there is one that is not too large."""
    multiple = math.lcm(*{leaf for leaf in tree.flatten(nest) if isinstance(leaf, int) and leaf > 1})
    return [multiple * math.ceil(_LENGTH / multiple)] if 1 < multiple <= _LONG_LENGTHS[-1] else []


def _while_quick(lengths: Iterable[int]) -> Iterator[int]:
    """Yield `lengths` until tracing slows down with the length, as it does for a Python loop or a NumPy table."""
    limit = math.inf
    for length in lengths:
        for _ in range(2):  # retry once, in case garbage collection made it slow
            start = time.thread_time()
            yield length
            seconds = time.thread_time() - start
            limit = min(limit, _PATIENCE_SECONDS + 2 * seconds)
            if seconds <= limit:
                break
        else:
            return


def _sizes_in_force() -> _Sizes | None:
    trace = current_trace()
    return None if trace is None else trace.notes.get(probe)


def is_probing() -> bool:
    """Whether the current call is being traced only to infer its output shapes."""
    return _sizes_in_force() is not None


def sample_length() -> int:
    """During shape inference, the sample size for a length on axis 1 that depends on the data."""
    sizes = _sizes_in_force()
    assert sizes is not None
    sizes.sampled.add((1, sizes.length))
    return sizes.length


def declared_shape(x: Any) -> PartialShape | None:
    """The shape to pass to `build`: during shape inference, sample sizes are turned back into None.

    The last axis is left alone, since the number of features may equal a sample size by chance.
    """
    if not isinstance(x, Tensor | KerasTensor | Text):
        return None
    sampled = sizes.sampled if (sizes := _sizes_in_force()) else ()
    return tuple(None if (a, size) in sampled and a < max(x.ndim - 1, 1) else size for a, size in enumerate(x.shape))


def _merge(first: Any, second: Any) -> Any:
    if tree.form(first) != tree.form(second):
        raise ValueError("The number of outputs depends on a size that is None. Give that size to `Input`.")

    def symbol(a: Any, b: Any) -> Any:
        if not isinstance(a, Tensor | KerasTensor | Text):
            return a
        result = KerasTensor([m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)], a.dtype)
        result.mask = symbol(a.mask, b.mask)
        return result

    return tree.pack_like(first, map(symbol, tree.flatten(first), tree.flatten(second)))
