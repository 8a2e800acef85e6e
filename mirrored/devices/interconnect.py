"""A machine as the compiler sees it: how its devices are joined, and how fast they are. This is plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mirrored.presentation import format_table


class Processor(NamedTuple):
    """The rates that large kernels reach on a device, in operations or bytes a second."""

    half_flops: float
    float_flops: float  # with TF32, where there is any
    memory_bytes: float


class LinkModel(NamedTuple):
    """A copy takes `latency` seconds, and then moves `bytes_a_second` in each direction."""

    bytes_a_second: float
    latency: float


TYPICAL_CARD = Processor(2.4e14, 1.2e14, 1.5e12)  # of compute capability 8.0
PCIE = {3: LinkModel(1.2e10, 8e-6), 4: LinkModel(2.4e10, 8e-6), 5: LinkModel(4.8e10, 8e-6)}  # 16 lanes, by generation
NVLINK = LinkModel(2.5e11, 6e-6)
ETHERNET_OR_INFINIBAND = LinkModel(1.25e10, 2e-5)  # 100 Gbit/s, for all the cards of a node


class Speeds(NamedTuple):
    """The speeds of a group's devices and links. The devices are `alike` if a kernel gives the same bits on all."""

    processor: Processor = TYPICAL_CARD
    pcie: LinkModel = PCIE[4]
    alike: bool = True
    network: LinkModel = ETHERNET_OR_INFINIBAND
    timed: tuple[tuple[str, float], ...] = ()  # kinds of link, each with the bytes a second of its slowest pair

    @property
    def within_device(self) -> LinkModel:
        """A copy within one device, which both reads and writes its memory and so gets half the bandwidth."""
        return LinkModel(self.processor.memory_bytes / 2, 4e-6)

    def with_timings(self, through_host: float, peers: dict[str, float]) -> "Speeds":
        """These speeds with measured bandwidths.

        Latencies stay nominal: a copy that the host starts by itself tells little about one in a CUDA graph.
        """
        return self._replace(pcie=self.pcie._replace(bytes_a_second=2 * through_host), timed=tuple(peers.items()))

    @property
    def through_host(self) -> LinkModel:
        """A copy out to pinned host memory, and from there into the other card."""
        return LinkModel(self.pcie.bytes_a_second / 2, 2 * self.pcie.latency)


@dataclass(frozen=True, repr=False)
class Topology:
    """`links[i][j]` says how the devices `names[i]` and `names[j]` are joined. It prints as a table."""

    names: tuple[str, ...]
    links: tuple[tuple[str, ...], ...]
    _speeds: Speeds = field(default_factory=Speeds, compare=False)
    _nodes: tuple[int, ...] = ()  # each worker's node, in a cluster
    _rank: int = 0  # the worker to compile for
    _shares: tuple[float, ...] = ()  # each replica's share of a batch, or empty for an even split

    @property
    def _spans_processes(self) -> bool:
        """Whether the replicas are the workers of a cluster, each with a program of its own."""
        return bool(self._nodes)

    @property
    def _ranks(self) -> range:
        """The replicas that one program runs."""
        return range(self._rank, self._rank + 1) if self._spans_processes else range(len(self.names))

    def __repr__(self) -> str:
        rows = [("peer links", *self.names)]
        for number, (name, links) in enumerate(zip(self.names, self.links, strict=True)):
            rows.append((name, *links[:number], "-", *links[number + 1 :]))
        return format_table(rows)
