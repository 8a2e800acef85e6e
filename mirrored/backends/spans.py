"""When each instruction of a program ran. Back ends time the programs that a thread runs while it has a recorder."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from mirrored.compiler.program import Program
from mirrored.devices.device import Device


class Span(NamedTuple):
    """Instructions of one stream that were launched together. Times are in seconds from the start of the program."""

    positions: tuple[int, ...]
    start: float
    end: float


class Run(NamedTuple):
    """The timings of one run of a program."""

    program: Program
    devices: tuple[Device, ...]
    spans: list[Span]


recorder: ContextVar[list[Run] | None] = ContextVar("recorder", default=None)


@contextmanager
def recording(runs: list[Run] | None) -> Iterator[None]:
    """Inside, each program is timed, waited for and added to `runs`. None turns that off."""
    previous = recorder.set(runs)
    try:
        yield
    finally:
        recorder.reset(previous)
