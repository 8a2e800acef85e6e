"""Which way data travel between replicas.

A route takes something from one replica to all the others, in rounds of (sender, receiver) hops. Run backwards,
with a sum at each hop, it is a reduction. The algorithms of the exchange differ only in their routes.
"""

from itertools import combinations, pairwise

from mirrored.devices.interconnect import Topology
from mirrored.devices.links import LINKS

Hop = tuple[int, int]
Route = list[list[Hop]]

# Up to this size, one round of copies is quicker than more rounds that move fewer bytes.
ONE_ROUND_BYTES = 1 << 19
# A ring has two rounds for each replica, which only pay if each moves this much.
_RING_CHUNK_BYTES = 1 << 19


def choose(topology: Topology, nbytes: int) -> str:
    """The algorithm for "auto". If some links are worse, a ring or a tree crosses them less often than all-to-all."""
    count = len(topology.names)
    if nbytes <= ONE_ROUND_BYTES or len({topology.links[a][b] for a, b in combinations(range(count), 2)}) < 2:
        return "direct"
    return "ring" if nbytes >= count * _RING_CHUNK_BYTES else "tree"


def route(algorithm: str, topology: Topology, start: int) -> Route:
    """The rounds of hops by which this algorithm takes data from `start` to every other replica."""
    if algorithm == "ring":
        order = _ring(topology)
        at = order.index(start)
        return [[hop] for hop in pairwise(order[at:] + order[:at])]
    if algorithm == "tree":
        return _along(_tree(topology), start)
    return [[(start, other) for other in range(len(topology.names)) if other != start]]


def _quality(topology: Topology, a: int, b: int) -> int:
    return LINKS.index(topology.links[a][b])


def _ring(topology: Topology) -> list[int]:
    """A ring order, chosen greedily: each replica is followed by the best-linked of those that are left."""
    order, left = [0], list(range(1, len(topology.names)))
    while left:
        order.append(max(left, key=lambda other: _quality(topology, order[-1], other)))
        left.remove(order[-1])
    return order


def _tree(topology: Topology) -> list[Hop]:
    """The edges of a tree, from the root (replica 0) down. The best-linked pairs are merged first."""
    leaders, edges = list(range(len(topology.names))), []
    while len(leaders) > 1:
        pairs = list(combinations(leaders, 2))
        best, free = max(_quality(topology, *pair) for pair in pairs), set(leaders)
        for a, b in pairs:
            if free >= {a, b} and _quality(topology, a, b) == best:
                free -= {a, b}
                edges.append((a, b))
                leaders.remove(b)
    return edges[::-1]


def _along(edges: list[Hop], start: int) -> Route:
    """A route along a tree. In each round, every replica that has the data passes them to one neighbour."""
    reached, rounds = {start}, []
    while len(reached) <= len(edges):
        hops: dict[int, int] = {}
        for edge in edges:
            for sender, receiver in (edge, edge[::-1]):
                if sender in reached and receiver not in reached:
                    hops.setdefault(sender, receiver)
        rounds.append(list(hops.items()))
        reached.update(hops.values())
    return rounds
