"""Nominal speeds of devices and links. They are looked up and never timed, so that what they decide repeats."""

import math
from collections.abc import Sequence

from mirrored.devices import cards, nvml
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
_SPEED_ATTRIBUTES = (16, 13, 36, 37)  # MULTIPROCESSOR_COUNT, CLOCK_RATE, MEMORY_CLOCK_RATE, GLOBAL_MEMORY_BUS_WIDTH
_NARROW_PROCESSORS = ((6, 0), (7, 0), (7, 2), (7, 5), (8, 0))  # which have 64 float32 lanes, and not 128
_SATURATING_SLICES = 2  # half of a card's processors can keep its memory busy


def speeds_of(devices: Sequence[Device]) -> Speeds:
    """The speeds of a group of devices, which are those of its slowest."""
    if not devices:
        return Speeds()
    gpus = dict.fromkeys(device.whole for device in devices if device.kind == "gpu")
    generation = min((nvml.pcie_generation(gpu) or 4 for gpu in gpus), default=4)
    pcie = PCIE[min(max(generation, min(PCIE)), max(PCIE))]
    return Speeds(min(map(_processor, devices)), pcie, are_alike(devices))


def are_alike(devices: Sequence[Device]) -> bool:
    """Whether the devices have one model and SM count, without which cuBLAS and cuDNN may give different bits."""
    return len({(device.model, device.capability, device.part and device.part[1]) for device in devices}) == 1


def relative_speed(device: Device) -> float | None:
    """How fast it trains, to compare with another GPU, or None if the driver does not say.

    A step is bound partly by arithmetic and partly by memory, so this is the geometric mean of the two peak rates.
    """
    if device.kind == "cpu":
        return None
    try:
        processors, clock, memory_clock, bus_width = cards.attributes(device, *_SPEED_ATTRIBUTES)
    except RuntimeError:
        return None
    lanes = 64 if device.capability in _NARROW_PROCESSORS else 128
    return math.sqrt(processors * lanes * clock * memory_clock * bus_width) / (device.part[1] if device.part else 1)


def _processor(device: Device) -> Processor:
    if device.kind == "cpu":
        return _CPU
    card, slices = _CARDS[max(c for c in _CARDS if c <= device.capability)], device.part[1] if device.part else 1
    memory = card.memory_bytes * min(1, _SATURATING_SLICES / slices)
    return Processor(card.half_flops / slices, card.float_flops / slices, memory)
