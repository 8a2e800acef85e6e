"""How devices can reach each other's memory, and which of those paths have been seen to work."""

import re
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from mirrored import config
from mirrored.devices import balancing, cards, discovery, measured, nvml
from mirrored.devices.device import Device, Placement, api_of
from mirrored.devices.interconnect import NVLINK, PCIE, LinkModel, Speeds, Topology
from mirrored.devices.speeds import speeds_of
from mirrored.devices.state import per_process

NO_ACCESS, SAME_DEVICE, NETWORK = "no access", "same device", "network"
# Worst first. "PCIe" is a peer of which NVML says no more.
LINKS = (NO_ACCESS, "across sockets", "PCIe", "host bridge", "PCIe switch", "same board", "NVLink", SAME_DEVICE)
_MOST_NAMED_CARDS, _MOST_NAMED_WORKERS = 16, 1024
_MACHINE = re.compile(r"(?:([1-9]\d{0,3})x)?([1-9]\d?)x(pcie[345]|nvlink)(?:-([1-9]\d{0,3})gbit)?")

_lock = threading.Lock()


@per_process
def _works() -> dict[frozenset[Device], bool]:
    """Whether peer copies work, for each pair of cards that has been tested."""
    return {}


def topology(devices: Iterable[discovery.Name] | None = None) -> Topology:
    """How devices are linked to each other, as a `Topology`, which prints as a table.

    `devices` is a list of devices or their names, by default the visible GPUs. This creates no context and tests no
    link. A pair that has failed `enable_peer_access` shows "no access".

    ```pycon
    >>> mirrored.topology(["cpu", "cpu"])
    peer links  cpu          cpu
    cpu         -            same device
    cpu         same device  -

    ```
    """
    return _described(_chosen(devices))


def enable_peer_access(devices: Iterable[discovery.Name] | None = None) -> Topology:
    """Enable peer-to-peer copies between devices, test each link with random bytes, and return the `Topology`.

    `devices` is a list of devices or their names, by default the visible GPUs. A pair that fails gets one warning, and
    from then on copies through pinned host memory. A strategy does this itself when it first compiles a step.

    ```pycon
    >>> mirrored.enable_peer_access(["cpu", "cpu"]).links[0][1]
    'same device'

    ```
    """
    return verified(_chosen(devices))


def verified(devices: Sequence[Device]) -> Topology:
    """The topology of these devices, after testing each peer link that has not been tested yet."""
    failures = []
    try:
        with _lock:
            for a, b in combinations(dict.fromkeys(device.whole for device in devices), 2):
                if frozenset((a, b)) not in _works() and _link(a, b) != NO_ACCESS:
                    failure = api_of(a).connect(a, b)
                    _works()[frozenset((a, b))] = failure is None
                    failures += [f"{a.name} and {b.name} ({failure})"] if failure else []
    finally:
        if failures:
            warnings.warn(
                f"Peer copies do not work between {', '.join(failures)}. "
                "Their data go through host memory instead, which is slower.",
                stacklevel=3,
            )
    return _described(devices)


def has_faulty_link(devices: Sequence[Device]) -> bool:
    """Whether some pair of these cards offers peer access, and has been seen to fail at it."""
    return not all(_works().get(frozenset((a.whole, b.whole)), True) for a, b in combinations(devices, 2))


def usable(placement: Placement, machine: str | None = None) -> Topology:
    """The topology to compile for: the placement's own, or that of a named `machine`.

    With `all_reduce="host"` it has no peer links, so none is tested.
    """
    described = placement.topology if machine is None else _named(machine, placement.devices[0])
    if described and described._spans_processes:
        return described
    if placement.all_reduce == "host":
        described = described or _described(placement.devices)
        described = replace(uniform(described.names, NO_ACCESS), _speeds=described._speeds)
    found = described or verified(placement.devices)
    return found if machine else replace(found, _shares=balancing.shares_of(placement))


def link_model(topology: Topology, a: int, b: int) -> LinkModel:
    """How fast data go from one replica to another."""
    speeds = topology._speeds
    special = {
        SAME_DEVICE: speeds.within_device,
        "NVLink": NVLINK,
        NO_ACCESS: speeds.through_host,
        NETWORK: speeds.network,
    }
    nominal = special.get(link := topology.links[a][b], speeds.pcie)
    return nominal._replace(bytes_a_second=dict(speeds.timed).get(link, nominal.bytes_a_second))


def uniform(names: Sequence[str], link: str) -> Topology:
    """A topology in which every pair of devices has the same kind of link."""
    return _tabulated(names, lambda i, j: link)


def of_workers(nodes: Sequence[int], link: str, speeds: Speeds, rank: int = 0) -> Topology:
    """The topology of a cluster. `nodes` has each worker's node, and workers on one node have that `link`."""
    names = [f"worker {number}" for number in range(len(nodes))]
    table = _tabulated(names, lambda i, j: link if nodes[i] == nodes[j] else NETWORK)
    return replace(table, _speeds=speeds, _nodes=tuple(nodes), _rank=rank)


def _named(machine: str, at_hand: Device) -> Topology:
    """The topology of a machine such as "4xpcie4" or "2x8xnvlink". Its cards are like the GPU at hand, if any."""
    found = _MACHINE.fullmatch(machine.lower()) if isinstance(machine, str) else None
    nodes, count = (int(found[1] or 0), int(found[2])) if found else (0, 0)
    if not found or count > _MOST_NAMED_CARDS or nodes * count > _MOST_NAMED_WORKERS or (found[4] and not nodes):
        raise ValueError(
            f"`machine` must be a number of cards up to {_MOST_NAMED_CARDS}, an 'x', and one of pcie3, pcie4, pcie5 "
            f"and nvlink, such as '4xpcie4', but got {machine!r}. For up to {_MOST_NAMED_WORKERS} cards on several "
            "nodes, put their number first, and their network last if you like: '2x8xnvlink' or '2x8xnvlink-400gbit'."
        )
    link, generation = ("NVLink", 4) if found[3] == "nvlink" else ("PCIe", int(found[3][-1]))
    speeds = speeds_of([at_hand] if at_hand.kind == "gpu" else [])._replace(pcie=PCIE[generation])
    if found[4]:
        speeds = speeds._replace(network=speeds.network._replace(bytes_a_second=int(found[4]) * 1e9 / 8))
    if nodes:
        return of_workers([number // count for number in range(nodes * count)], link, speeds)
    return replace(uniform([f"gpu:{n}" for n in range(count)], link), _speeds=speeds)


def _chosen(devices: Iterable[discovery.Name] | None) -> Sequence[Device]:
    return discovery.list_devices("gpu") if devices is None else discovery.resolve(devices)


def _described(devices: Sequence[Device]) -> Topology:
    links = _tabulated([device.name for device in devices], lambda i, j: _link(devices[i].whole, devices[j].whole))
    return replace(links, _speeds=_with_timings(speeds_of(devices), devices))


def _with_timings(nominal: Speeds, devices: Sequence[Device]) -> Speeds:
    """The speeds with measured links in place of nominal ones, if all were measured and autotuning is on."""
    gpus = dict.fromkeys(device.whole for device in devices if device.kind == "gpu")
    if len(gpus) < 2 or not config.current().autotune:
        return nominal
    slowest: dict[str, float] = {}
    for pair in combinations(gpus, 2):
        for link in dict.fromkeys((NO_ACCESS, _link(*pair))):
            if (speed := measured.speed(*pair, link)) is None:
                return nominal
            slowest[link] = min(speed, slowest.get(link, speed))
    return nominal.with_timings(slowest.pop(NO_ACCESS), slowest)


def _tabulated(names: Sequence[str], link: Callable[[int, int], str]) -> Topology:
    links = [[SAME_DEVICE] * len(names) for _ in names]
    for i, j in combinations(range(len(names)), 2):
        links[i][j] = links[j][i] = link(i, j)
    return Topology(tuple(names), tuple(map(tuple, links)))


def _link(a: Device, b: Device) -> str:
    if a == b:
        return SAME_DEVICE
    if "cpu" in (a.kind, b.kind) or not _works().get(frozenset((a, b)), True):
        return NO_ACCESS
    if not (cards.can_access_peer(a, b) and cards.can_access_peer(b, a)):
        return NO_ACCESS
    return "NVLink" if nvml.link(a, b) == "NVLink" else nvml.pcie_path(a, b)
