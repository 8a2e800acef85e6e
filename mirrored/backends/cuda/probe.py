"""Trying a link between two cards, since some report success and deliver other bytes."""

import numpy as np

from mirrored.backends.cuda import driver
from mirrored.devices.device import Device

_BYTES = 8 << 20


def copy_is_faithful(source: Device, target: Device) -> bool:
    """Whether fresh random bytes survive the copy that a training step makes, which the target issues."""
    sender, receiver = driver.Stream(driver.card_of(source)), driver.Stream(driver.card_of(target))
    if source.whole != target.whole:
        sender.card.whole.reach(receiver.card.whole)
        receiver.card.whole.reach(sender.card.whole)
    here, there = driver.Memory(sender.card, _BYTES), driver.Memory(receiver.card, _BYTES)
    sent, received = driver.PinnedMemory(sender.card, _BYTES), driver.PinnedMemory(receiver.card, _BYTES)
    sent.bytes[:] = np.random.default_rng().integers(0, 256, _BYTES, np.uint8)
    sender.copy(here.address, sent.address, _BYTES)
    receiver.wait(sender.record())
    receiver.copy(there.address, here.address, _BYTES)
    receiver.copy(received.address, there.address, _BYTES)
    receiver.synchronize()
    return np.array_equal(sent.bytes, received.bytes)
