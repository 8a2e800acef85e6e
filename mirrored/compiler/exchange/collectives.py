"""The collectives: their stream, their compression and the joining of their pieces, whatever the channel."""

from collections.abc import Callable, Sequence

from mirrored.compiler import fused_kernels
from mirrored.compiler.exchange.channel import Channel, Parts, concatenate
from mirrored.compiler.exchange.copies import CopyChannel
from mirrored.compiler.exchange.nccl import NcclChannel
from mirrored.compiler.exchange.workers import WorkerChannel
from mirrored.compiler.program import EXCHANGE_STREAM, MAIN_STREAM, Instruction, Places, Slot
from mirrored.devices.device import CPU
from mirrored.devices.interconnect import Topology


class Collectives:
    """Makes one program's collectives. A `background` one has its own stream, and overlaps the computation.

    With `saves_memory`, buffers are free again soon after an exchange, even if that may make a replica wait.
    """

    def __init__(
        self,
        topology: Topology,
        algorithm: str,
        new_slot: Callable[[str], Slot],
        saves_memory: bool = False,
    ) -> None:
        self.new_slot = new_slot
        if topology._spans_processes:
            self._channel: Channel = WorkerChannel(topology, new_slot)
        elif algorithm == "nccl" and topology.names[0] != CPU.name:
            self._channel = NcclChannel(topology, new_slot)
        else:
            self._channel = CopyChannel(topology, new_slot, algorithm, saves_memory)

    @property
    def host_bytes(self) -> list[int]:
        return self._channel.host_bytes

    def all_reduce(
        self, buckets: Places, op: str, background: bool = False, sent_as: str | None = None
    ) -> tuple[list[Instruction], Slot]:
        """Reduce one flat buffer a replica. Returns the instructions, and the slot that then holds the result."""
        stream, full_bytes = _stream(background), buckets[0].nbytes
        if not sent_as:
            return self._channel.reduce(buckets, op, stream, full_bytes)
        before, narrow = self._channel.converted(buckets, sent_as, stream)
        instructions, slot = self._channel.reduce(narrow, op, stream, full_bytes)
        after = [fused_kernels.assign(b, n._replace(slot=slot), stream) for n, b in zip(narrow, buckets, strict=True)]
        return [*before, *instructions, *after], buckets[0].slot

    def reduce_scatter(
        self, buckets: Places, parts: Parts, background: bool, sent_as: str | None
    ) -> tuple[list[Instruction], Slot]:
        """Give each replica its part of the sum, in at least float32. Returns the instructions and its slot."""
        return self._channel.reduce_scatter(buckets, parts, _stream(background), sent_as)

    def all_gather(
        self, pieces: Places, results: Places, widths: Sequence[int], background: bool = False
    ) -> list[Instruction]:
        """Join the replicas' matrices side by side, on every replica. `widths` covers other workers' too."""
        stream = _stream(background)
        instructions, received = self._channel.gather(pieces, results, widths, stream)
        joins = (concatenate(parts, 1, result, stream) for parts, result in zip(received, results, strict=True))
        return [*instructions, *(instruction for join in joins for instruction in join)]

    def all_gather_in_place(self, places: Places, parts: Parts) -> list[Instruction]:
        """Fill in the other replicas' `parts` of a flat buffer on each replica, in the background."""
        return self._channel.gather_in_place(places, parts, EXCHANGE_STREAM)

    def broadcast(self, places: Places, owner: int) -> list[Instruction]:
        return self._channel.broadcast(places, owner)


def _stream(background: bool) -> int:
    return EXCHANGE_STREAM if background else MAIN_STREAM
