"""Nominal speeds of devices and links. They are looked up and never timed, so that what they decide repeats."""

from collections.abc import Sequence

from mirrored.devices import nvml
from mirrored.devices.device import Device
from mirrored.devices.interconnect import PCIE, TYPICAL_CARD, Processor, Speeds

_CPU = Processor(1e11, 1e11, 1e10)
_CARDS = {  # by the least compute capability
    (0, 0): Processor(1e13, 1e13, 4e11),
    (7, 0): Processor(7e13, 1.2e13, 6e11),
    (8, 0): TYPICAL_CARD,
    (8, 6): Processor(1.2e14, 5e13, 8e11),
    (9, 0): Processor(6.5e14, 3.3e14, 2.8e12),
    (12, 0): Processor(2e14, 1e14, 1.5e12),
}
_SATURATING_SLICES = 2  # half of a card's processors can keep its memory busy


def speeds_of(devices: Sequence[Device]) -> Speeds:
    """The slowest sets the pace."""
    if not devices:
        return Speeds()
    cards = dict.fromkeys(device.whole for device in devices if device.kind == "gpu")
    generation = min((nvml.pcie_generation(card) or 4 for card in cards), default=4)
    kinds = {(device.model, device.capability, device.part and device.part[1]) for device in devices}
    return Speeds(min(map(_processor, devices)), PCIE[min(max(generation, min(PCIE)), max(PCIE))], len(kinds) == 1)


def _processor(device: Device) -> Processor:
    if device.kind == "cpu":
        return _CPU
    card, slices = _CARDS[max(c for c in _CARDS if c <= device.capability)], device.part[1] if device.part else 1
    memory = card.memory_bytes * min(1, _SATURATING_SLICES / slices)
    return Processor(card.half_flops / slices, card.float_flops / slices, memory)
