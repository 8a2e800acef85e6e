"""Which device each worker of a job gets, and how they are linked."""

import os
import platform
from dataclasses import replace
from typing import NamedTuple

from mirrored.devices import balancing, links
from mirrored.devices.device import Device
from mirrored.devices.interconnect import Speeds, Topology
from mirrored.devices.speeds import are_alike, speeds_of


class Offer(NamedTuple):
    """The devices that a worker could use."""

    node: str
    devices: tuple[Device, ...]
    speeds: Speeds
    capacities: dict[Device, balancing.Capacity]


def offer(devices: tuple[Device, ...]) -> Offer:
    node = os.environ.get("NCCL_HOSTID") or platform.node()  # the same identity that NCCL gives a node
    return Offer(node, devices, speeds_of(devices), {device: balancing.capacity_of(device) for device in devices})


def share_out(offers: list[Offer]) -> list[Device]:
    """Assign each worker its first GPU that no lower rank has. A scheduler may show a worker all GPUs, or only one."""
    chosen, taken = [], set[tuple[str, str | None]]()
    for rank, (node, devices, *_) in enumerate(offers):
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


def shares(offers: list[Offer], chosen: list[Device]) -> tuple[float, ...]:
    """Each worker's share of a batch, for `batch_split="auto"`."""
    if are_alike(chosen):
        return balancing.EVEN
    return balancing.balanced([offer.capacities[device] for offer, device in zip(offers, chosen, strict=True)])


def topology(offers: list[Offer], chosen: list[Device], rank: int, shares: tuple[float, ...]) -> Topology:
    """The links between the workers. All must compute the same ones, since they determine the communication."""
    speeds = Speeds(min(o.speeds.processor for o in offers), min(o.speeds.pcie for o in offers), are_alike(chosen))
    numbers = {node: number for number, node in enumerate(dict.fromkeys(offer.node for offer in offers))}
    return replace(links.of_workers([numbers[offer.node] for offer in offers], "PCIe", speeds, rank), _shares=shares)
