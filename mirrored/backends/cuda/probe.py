"""Testing the link between two cards, since some report success but corrupt the data, or never finish."""

import time

import numpy as np

from mirrored.backends.cuda import driver
from mirrored.backends.cuda.driver import Stream
from mirrored.devices.device import Device
from mirrored.devices.state import per_process

_BYTES = 2 << 20
_PATIENCE_SECONDS = 20.0
_TIMINGS = 3
_SHORT_SUM = 256


@per_process
def _stuck() -> list[object]:
    """The buffers of copies that never ended. They are kept, since freeing one would wait for its copy."""
    return []


def connect(first: Device, second: Device) -> str | None:
    """Enable and test peer access between two cards, both ways. Returns what is wrong with it, if anything."""
    try:
        _reach_each_other(first, second)
    except driver.CudaError as error:
        return f"the driver refused with {error}"
    if not (copy_is_faithful(first, second) and copy_is_faithful(second, first)):
        return "other bytes arrived than were sent"
    return None


def copy_is_faithful(source: Device, target: Device) -> bool:
    return TrialCopy(source, target, _BYTES).is_faithful()


class TrialCopy:
    """A test copy of random bytes from one card to another, issued by the target, as in a step."""

    def __init__(self, source: Device, target: Device, nbytes: int, by_host: bool = False) -> None:
        self._name, self._nbytes = f"from {source.name} to {target.name}", nbytes
        sender, receiver = self._sender, self._receiver = [Stream(driver.context_of(d)) for d in (source, target)]
        self._here, self._there = (driver.DeviceMemory(each.context, nbytes) for each in (sender, receiver))
        self._sent, self._received = (driver.PinnedMemory(each.context, nbytes) for each in (sender, receiver))
        self._between = driver.PinnedMemory(sender.context, nbytes) if by_host else None
        self._sent.bytes[:] = np.frombuffer(np.random.default_rng().bytes(nbytes), np.uint8)
        sender.copy(self._here.address, self._sent.address, nbytes)
        sender.synchronize()

    def is_faithful(self) -> bool:
        """Whether the same bytes arrive."""
        self._copy()
        self._receiver.copy(self._received.address, self._there.address, self._nbytes)
        self._finish()
        return np.array_equal(self._sent.bytes, self._received.bytes)

    def seconds(self) -> float:
        """The time of the quickest of a few copies."""
        times = []
        for _ in range(_TIMINGS):
            start = self._receiver.record(timed=True)
            self._sender.wait(start)
            self._copy()
            end = self._receiver.record(timed=True)
            self._finish()
            times.append(end.seconds_since(start))
        return min(times)

    def _copy(self) -> None:
        if self._between:
            self._sender.copy(self._between.address, self._here.address, self._nbytes)
            self._receiver.wait(self._sender.record())
        self._receiver.copy(self._there.address, (self._between or self._here).address, self._nbytes)

    def _finish(self) -> None:
        finish(self._receiver, f"A copy {self._name}", self)


class TrialSum:
    """One rank's part in a test all-reduce of random integers, whose correct result every rank knows."""

    def __init__(self, stream: Stream, rank: int, ranks: int) -> None:
        self._stream, self._memory = stream, driver.DeviceMemory(stream.context, _BYTES)
        self._host, self.address = driver.PinnedMemory(stream.context, _BYTES), self._memory.address
        common = np.frombuffer(np.random.default_rng(0).bytes(_BYTES), np.uint32)
        self._wanted = common * np.uint32(ranks * (ranks + 1) // 2)  # these wrap round, as NCCL's sums do
        self._host.bytes.view(np.uint32)[:] = common * np.uint32(rank + 1)
        stream.copy(self.address, self._host.address, _BYTES)

    @property
    def pieces(self) -> list[tuple[int, int]]:
        """The address and length of each array of int32 to sum. NCCL sends a short one another way than a long one."""
        return [(self.address, _SHORT_SUM), (self.address + 4 * _SHORT_SUM, _BYTES // 4 - _SHORT_SUM)]

    def is_right(self) -> bool:
        """Wait for the sums, which must be on the stream by now, and return whether they are correct."""
        self._stream.copy(self._host.address, self.address, _BYTES)
        self._stream.synchronize()
        return np.array_equal(self._host.bytes.view(np.uint32), self._wanted)


def finish(stream: Stream, what: str, in_use: object) -> None:
    """Wait for a test of a link, or raise TimeoutError. `in_use` is then kept alive for good."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not stream.is_idle():
        if time.monotonic() > deadline:
            _stuck().append(in_use)
            raise TimeoutError(
                f"{what} has not ended after {_PATIENCE_SECONDS:g} s. The usual cause is the IOMMU or PCIe ACS. Turn "
                "that off in the machine's firmware, or start again with MirroredStrategy(all_reduce='host'), which "
                "makes no peer copies."
            )
        time.sleep(0.0005)


def _reach_each_other(first: Device, second: Device) -> None:
    one, other = driver.context_of(first), driver.context_of(second)
    one.reach(other)
    other.reach(one)
