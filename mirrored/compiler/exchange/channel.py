"""What the collectives need of whatever moves bytes between replicas."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from mirrored.compiler import fused_kernels
from mirrored.compiler.program import MAIN_STREAM, Buffer, Instruction, Places, Slot

Parts = Sequence[range]  # of a flat buffer, one for each replica


class Channel(ABC):
    """Makes the collectives of one program, which runs the replicas with these `ranks`. All get the same bits."""

    def __init__(self, ranks: range, new_slot: Callable[[str], Slot]) -> None:
        self.ranks, self.new_slot = ranks, new_slot
        self.host_bytes = [0 for _ in ranks]  # the pinned memory that each replica needs for what was made so far

    @abstractmethod
    def reduce(self, buckets: Places, op: str, stream: int, full_bytes: int) -> tuple[list[Instruction], Slot]:
        """An all-reduce, and the slot that then holds its result. `full_bytes` is the size before any compression."""

    @abstractmethod
    def gather(
        self, pieces: Places, results: Places, widths: Sequence[int], stream: int
    ) -> tuple[list[Instruction], Sequence[Places]]:
        """An all-gather, and where the pieces then are on each replica. Some may be in its result already."""

    @abstractmethod
    def broadcast(self, places: Places, owner: int) -> list[Instruction]: ...

    @abstractmethod
    def reduce_scatter(
        self, buckets: Places, parts: Parts, stream: int, sent_as: str | None
    ) -> tuple[list[Instruction], Slot]: ...

    def gather_in_place(self, places: Places, parts: Parts, stream: int) -> list[Instruction]:
        raise NotImplementedError("Only replicas in one process shard an update while they keep whole variables.")

    def converted(
        self, buckets: Places, dtype: str, stream: int, kind: str = "exchange"
    ) -> tuple[list[Instruction], Places]:
        """Cast the buckets to the dtype to send, in a new slot of that `kind`. Returns the casts and the copies."""
        if buckets[0].dtype == dtype:
            return [], buckets
        slot = self.new_slot(kind)
        copies = [bucket._replace(slot=slot, dtype=dtype) for bucket in buckets]
        return [fused_kernels.assign(*pair, stream) for pair in zip(copies, buckets, strict=True)], copies


def concatenate(parts: Places, axis: int, result: Buffer, stream: int = MAIN_STREAM) -> Iterator[Instruction]:
    """The copies that concatenate the parts into `result`. A part that is already in its place needs none."""
    pairs = zip(parts, places_in(result, axis, parts), strict=True)
    return (fused_kernels.assign(place, part, stream) for part, place in pairs if not part.is_at(place))


def places_in(result: Buffer, axis: int, parts: Places) -> Iterator[Buffer]:
    """The view of `result` that each part of a concatenation fills."""
    for part, stop in zip(parts, accumulate(part.shape[axis] for part in parts), strict=True):
        yield result.along(axis, range(stop - part.shape[axis], stop))
