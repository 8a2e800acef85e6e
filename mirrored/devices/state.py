"""All that this process knows of its devices, in one object.

Each module declares its part with `per_process`. The tests' fake driver starts afresh by replacing `current`.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar

_Part = TypeVar("_Part")


class ProcessState:
    """The parts that have been made so far, by the function that returns each."""

    def __init__(self, parts: Mapping[Callable[[], Any], Any] | None = None) -> None:
        self.parts = dict(parts or {})


current = ProcessState()


def per_process(make: Callable[[], _Part]) -> Callable[[], _Part]:
    """Like `functools.cache`, but the result is kept in `current`, and threads that race all get the same one."""

    @wraps(make)
    def part() -> _Part:
        parts = current.parts
        return parts[part] if part in parts else parts.setdefault(part, make())

    return part
