"""Choosing among a library's deterministic kernels for one problem."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from mirrored import cache
from mirrored.backends.cuda.driver import DeviceMemory, Event, Stream

# How many more candidates to try, if the library's first choice takes at least so many seconds.
_RIVALS = ((30e-6, 13), (6e-6, 5), (0, 0))
_CLEAR_GAIN = 0.97  # so that noise seldom overrules the library's own order
_TIMED_RUNS = 8


class UnsupportedError(Exception):
    """The library has no kernel for a problem, or one of its kernels turns out not to apply. It says why."""


class LibraryKernel(NamedTuple):
    """One of a library's kernels. It runs as `run(addresses of operands and results, stream, scratch address)`."""

    run: Callable[[Sequence[int], int, int], None]
    scratch_bytes: int


class Candidates(NamedTuple):
    """A library's kernels, likeliest first. `build` may raise UnsupportedError."""

    total: int
    build: Callable[[int], LibraryKernel]


class Choice(NamedTuple):
    kernel: LibraryKernel  # which has run once, so that it has nothing left to load during a capture
    is_fallback: bool  # whether a better one has failed, as it may not next time or on another card


def choose(
    problem: str,
    candidates: Candidates,
    addresses: Sequence[int],
    stream: Stream,
    autotune: bool,
    must_match: bool,
    agrees: Callable[[LibraryKernel], bool | None],
    may_time: bool = True,
) -> Choice:
    """Choose a kernel. One that fails on `addresses`, does not fit or is wrong is skipped.

    If the result `must_match` other replicas' bit for bit, a failure that they may not share is raised instead.
    Unless it `may_time` them, a new problem's candidates are tried in the library's order.
    """
    device = stream.context.device
    key = f"{device.model}{f' in {device.part[1]} slices' if device.part else ''} {problem}"
    preferred = _fastest_known(key, _Trials(candidates, addresses, stream), may_time) if autotune else []
    trials = _Trials(candidates, addresses, stream)
    best = next(trials.checked(dict.fromkeys([*preferred, *range(candidates.total)]), key, agrees), None)
    if best and not (must_match and trials.failures):
        return Choice(best.kernel, bool(trials.failures))
    if must_match and trials.failures:
        raise trials.failures[0]
    if shortages := [error for error in trials.failures if isinstance(error, MemoryError)]:
        raise shortages[0]  # a smaller batch is a better cure than a slow kernel
    raise UnsupportedError(str(trials.failures[0]) if trials.failures else trials.refusal)


class _Trial(NamedTuple):
    number: int
    kernel: LibraryKernel
    seconds: float


class _Trials:
    def __init__(self, candidates: Candidates, addresses: Sequence[int], stream: Stream) -> None:
        self.candidates, self.addresses, self.stream = candidates, addresses, stream
        self.failures: list[Exception] = []
        self.refusal = "it has no deterministic kernel"

    def timed(self) -> Iterator[_Trial]:
        """The candidates that work, with their times."""
        numbers = range(self.candidates.total)
        return self._working(numbers, lambda _, kernel: _time(kernel, self.addresses, self.stream, _TIMED_RUNS))

    def checked(
        self, numbers: Iterable[int], key: str, agrees: Callable[[LibraryKernel], bool | None]
    ) -> Iterator[_Trial]:
        """Those of these candidates that work and give right results. Verdicts are cached under `key`."""

        def run_once(number: int, kernel: LibraryKernel) -> float:
            verdict, has_run = cache.load("verdicts", f"{key} {number}"), False
            if verdict is None and (is_right := agrees(kernel)) is not None:
                verdict, has_run = cache.store("verdicts", f"{key} {number}", b"right" if is_right else b"wrong"), True
            if verdict == b"wrong":
                raise UnsupportedError("its kernel gave wrong results on random input")
            return 0 if has_run else _time(kernel, self.addresses, self.stream, repeats=0)

        return self._working(numbers, run_once)

    def _working(self, numbers: Iterable[int], run: Callable[[int, LibraryKernel], float]) -> Iterator[_Trial]:
        """Build and `run` these candidates in turn, and yield those that do not fail."""
        for number in numbers:
            try:
                kernel = self.candidates.build(number)
                trial = _Trial(number, kernel, run(number, kernel))
            except UnsupportedError as refusal:
                self.refusal = str(refusal)
            except Exception as error:  # each library has types of its own
                self.stream.synchronize()  # raises if the error was fatal to the context
                self.failures.append(error.with_traceback(None))  # whose frames would keep the scratch memory
            else:
                yield trial


def _fastest_known(key: str, trials: _Trials, may_time: bool) -> list[int]:
    """The number of the fastest candidate, cached on disk so that reruns and like cards use the same kernel.

    With no cache the list is empty, since only the library's own choice would repeat.
    """
    known = cache.load("choices", key)
    if known is None and not may_time:  # this is kept too, since a resumed run meets its shapes in another order
        known = cache.store("choices", key, b"0")
    elif known is None and (best := _fastest(trials)):
        cache.store("choices", key, b"%d" % best.number)
        known = cache.load("choices", key)
    return [int(known)] if known and int(known) < trials.candidates.total else []


def _fastest(trials: _Trials) -> _Trial | None:
    timed = trials.timed()
    if (best := next(timed, None)) is None:
        return None
    for rival in islice(timed, next(count for least, count in _RIVALS if best.seconds >= least)):
        if rival.seconds < best.seconds * _CLEAR_GAIN:
            best = rival
    return best


def _time(kernel: LibraryKernel, addresses: Sequence[int], stream: Stream, repeats: int) -> float:
    """The seconds that the quickest of `repeats` runs takes.

    The runs and their events are one graph, so a busy host adds nothing, and another process on the card can
    interrupt only some of them.
    """
    scratch = DeviceMemory(stream.context, kernel.scratch_bytes)
    kernel.run(addresses, int(stream.handle), scratch.address)
    stream.synchronize()
    if not repeats:
        return 0
    side, marks = Stream(stream.context), list[Event]()

    def timed_runs() -> None:
        marks.append(side.record(timed=True, as_node=True))
        for _ in range(repeats):
            kernel.run(addresses, int(side.handle), scratch.address)
            marks.append(side.record(timed=True, as_node=True))

    graph = side.capture(timed_runs)
    stream.replay(graph)
    stream.synchronize()
    return min(stop.seconds_since(start) for start, stop in pairwise(marks))
