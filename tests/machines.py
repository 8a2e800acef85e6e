"""Machines that we do not have, for the fake driver."""

from itertools import combinations

# Each has its number of cards, what sets it apart, and the cards to use if that is not all of them.
MACHINES = {
    "2 PCIe cards": (2, {}, None),
    "4 PCIe cards": (4, {"levels": {(0, 1): 10, (2, 3): 10}}, None),
    "two dual-GPU boards": (4, {"levels": {(0, 1): 0, (2, 3): 0}}, [0, 2, 1, 3]),
    "two islands": (8, {"islands": [range(4), range(4, 8)]}, None),
    "NVSwitch": (8, {"nvlinks": set(combinations(range(8), 2))}, None),
    "the peer limit": (10, {"most_peers": 8}, None),
    "no peer access": (3, {"islands": []}, None),
    "cards 2 and 3": (4, {}, [2, 3]),
}


def build(machine, name):
    """Installs it with the `machine` fixture. Returns its record and the numbers of the cards to use."""
    count, traits, used = MACHINES[name]
    record = machine(count)
    vars(record).update(traits)
    return record, used or list(range(count))


def join_cpus_as(topology, monkeypatch):
    """Fake cards compute nothing, so replicas on the CPU run what is compiled for their links."""
    monkeypatch.setattr("mirrored.devices.links.verified", lambda devices: topology)
    return ["cpu"] * len(topology.names)
