"""The process group: the workers that run a model together, and how their hosts wait for each other."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from mirrored.cluster.transport import Transport

T = TypeVar("T")


class ProcessGroup:
    """A group of one process, whose barriers never wait. `MpiProcessGroup` is one of several."""

    rank, size = 0, 1
    transport: "Transport"  # only where there are several

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def barrier(self, doing: str, facts: Mapping[str, object] | None = None, payload: Any = None) -> dict[int, Any]:
        """Wait for all the workers, and return each one's `payload` that is not empty, by rank.

        All of them raise if they are not `doing` the same, or if their `facts` differ.
        """
        return {0: payload} if payload else {}

    def from_chief(self, doing: str, make: Callable[[], T]) -> T:
        """A barrier that broadcasts the result of `make()`, which only the chief (rank 0) calls."""
        return self.barrier(doing, payload=[make()] if self.is_chief else None)[0][0]

    def together(self) -> AbstractContextManager[object]:
        """A block that fails on every worker if it does on one."""
        return nullcontext()

    def chief_first(self, action: str, path: Path) -> AbstractContextManager[object]:
        """A block in which to "read" or "write" a file. The chief never waits, so it may be the only one to come.

        The others enter once the chief has done the same, or has gone on to the next barrier without.
        """
        return nullcontext()


ALONE = ProcessGroup()
