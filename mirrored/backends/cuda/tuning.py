"""Choosing among a library's deterministic kernels for one problem."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from mirrored import cache
from mirrored.backends.cuda.driver import DeviceMemory, Stream

# How many more candidates to try, if the library's first choice takes at least so many seconds.
_RIVALS = ((30e-6, 13), (4e-6, 5), (0, 0))
_CLEAR_GAIN = 0.97  # so that noise seldom overrules the library's own order


class LibraryKernel(NamedTuple):
    """`run(addresses of the operands and results, stream, scratch address)`."""

    run: Callable[[Sequence[int], int, int], None]
    scratch_bytes: int


class Candidates(NamedTuple):
    """A library's kernels, likeliest first. `build` gives None for one that turns out not to apply."""

    total: int
    build: Callable[[int], LibraryKernel | None]


def choose(
    problem: str, candidates: Candidates, addresses: Sequence[int], stream: Stream, autotune: bool
) -> LibraryKernel | None:
    """The kernel has run once, on `addresses`, so that it has nothing left to load during a capture.

    A choice by timing is kept on disk, so that reruns, and all cards of one model, use the same kernel.
    """
    device = stream.context.device
    key = f"{device.model}{f' in {device.part[1]} slices' if device.part else ''} {problem}"
    known = cache.load("choices", key) if autotune else None
    order = (
        [int(known), *range(candidates.total)] if known and int(known) < candidates.total else range(candidates.total)
    )
    built = ((number, kernel) for number in order if (kernel := candidates.build(number)))
    first = next(built, None)
    if first is None:
        return None
    seconds = _time(first[1], addresses, stream, repeats=0 if known or not autotune else 4)
    if known or not autotune:
        return first[1]
    others = islice(built, next(count for least, count in _RIVALS if seconds >= least))
    cache.store("choices", key, b"%d" % _fastest(first[0], seconds, others, addresses, stream))
    if cache.load("choices", key) is None:  # with no cache, only the library's own choice would repeat
        return first[1]
    return choose(problem, candidates, addresses, stream, autotune)


def _fastest(
    best: int, seconds: float, others: Iterable[tuple[int, LibraryKernel]], addresses: Sequence[int], stream: Stream
) -> int:
    for number, kernel in others:
        if (measured := _time(kernel, addresses, stream, repeats=4)) < seconds * _CLEAR_GAIN:
            best, seconds = number, measured
    return best


def _time(kernel: LibraryKernel, addresses: Sequence[int], stream: Stream, repeats: int) -> float:
    """Seconds a run inside a graph, where the host's own time for a call does not count."""
    scratch = DeviceMemory(stream.context, kernel.scratch_bytes)

    def run(on: Stream, times: int) -> None:
        for _ in range(times):
            kernel.run(addresses, int(on.handle), scratch.address)

    run(stream, 1)
    stream.synchronize()
    if not repeats:
        return 0
    side = Stream(stream.context)
    graph = side.capture(lambda: run(side, repeats))
    times = []
    for _ in range(3):
        start = stream.record(timed=True)
        stream.replay(graph)
        times.append((start, stream.record(timed=True)))
    return min(stop.seconds_since(start) for start, stop in times) / repeats
