"""Trying a link between two cards, since some report success and deliver other bytes, or never finish."""

import time

import numpy as np

from mirrored.backends.cuda import driver
from mirrored.devices.device import Device
from mirrored.devices.state import per_process

_BYTES = 2 << 20
_PATIENCE_SECONDS = 20.0


@per_process
def _stuck() -> list[object]:
    """What a copy that never ends is using: to free it would wait for that copy."""
    return []


def connect(first: Device, second: Device) -> str | None:
    """Turn on and try the peer path between two cards, both ways. Returns what is wrong with it, if anything."""
    try:
        _reach_each_other(first, second)
    except driver.CudaError as error:
        return f"the driver refused with {error}"
    if not (copy_is_faithful(first, second) and copy_is_faithful(second, first)):
        return "other bytes arrived than were sent"
    return None


def copy_is_faithful(source: Device, target: Device) -> bool:
    """Whether fresh random bytes survive the copy that a training step makes, which the target issues."""
    sender, receiver = driver.Stream(driver.context_of(source)), driver.Stream(driver.context_of(target))
    here, there = driver.DeviceMemory(sender.context, _BYTES), driver.DeviceMemory(receiver.context, _BYTES)
    sent, received = driver.PinnedMemory(sender.context, _BYTES), driver.PinnedMemory(receiver.context, _BYTES)
    sent.bytes[:] = np.frombuffer(np.random.default_rng().bytes(_BYTES), np.uint8)
    sender.copy(here.address, sent.address, _BYTES)
    sender.synchronize()
    receiver.copy(there.address, here.address, _BYTES)
    receiver.copy(received.address, there.address, _BYTES)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not receiver.is_idle():
        if time.monotonic() > deadline:
            _stuck().append((sender, receiver, here, there, sent, received))
            raise TimeoutError(
                f"A copy from {source.name} to {target.name} has not ended after {_PATIENCE_SECONDS:g} s. The usual "
                "cause is the IOMMU or PCIe ACS. Turn that off in the machine's firmware, or start again with "
                "MirroredStrategy(all_reduce='host'), which makes no peer copies."
            )
        time.sleep(0.0005)
    return np.array_equal(sent.bytes, received.bytes)


def _reach_each_other(first: Device, second: Device) -> None:
    one, other = driver.context_of(first), driver.context_of(second)
    one.reach(other)
    other.reach(one)
