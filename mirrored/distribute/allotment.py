"""Which device each worker of a job gets, and how they are linked."""

import os
import platform
from typing import NamedTuple

from mirrored.devices import links
from mirrored.devices.device import Device
from mirrored.devices.interconnect import Speeds, Topology
from mirrored.devices.speeds import speeds_of


class Offer(NamedTuple):
    """The devices that a worker could use."""

    node: str
    devices: tuple[Device, ...]
    speeds: Speeds


def offer(devices: tuple[Device, ...]) -> Offer:
    node = os.environ.get("NCCL_HOSTID") or platform.node()  # as NCCL tells them apart
    return Offer(node, devices, speeds_of(devices))


def share_out(offers: list[Offer]) -> list[Device]:
    """Each worker gets its first GPU that no lower rank has. A scheduler may show it all, or just its own."""
    chosen, taken = [], set[tuple[str, str | None]]()
    for rank, (node, devices, _) in enumerate(offers):
        free = [device for device in devices if device.kind == "cpu" or (node, device.uuid) not in taken]
        if not free:
            raise ValueError(
                f"Each worker needs a GPU of its own, but worker {rank} on {node} has only "
                f"{[device.name for device in devices]}, which others have taken. Start one process for each GPU."
            )
        if free[0].part and len(offers) > 1:
            raise ValueError(f"NCCL needs whole cards, but worker {rank} was given the slice {free[0].name}.")
        chosen.append(free[0])
        taken.add((node, free[0].uuid))
    return chosen


def topology(offers: list[Offer], chosen: list[Device], rank: int) -> Topology:
    """The same on every worker, since it decides what they exchange."""
    alike = len({(device.model, device.capability) for device in chosen}) == 1
    speeds = Speeds(min(o.speeds.processor for o in offers), min(o.speeds.pcie for o in offers), alike)
    numbers = {node: number for number, node in enumerate(dict.fromkeys(offer.node for offer in offers))}
    return links.of_workers([numbers[offer.node] for offer in offers], "PCIe", speeds, rank)
