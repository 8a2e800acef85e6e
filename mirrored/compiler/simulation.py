"""How long a program takes, given the time of each kernel and the speed of each link."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from mirrored.compiler.program import HOST, SMALL_COPY_BYTES, Instruction, Program, StreamId
from mirrored.devices import links
from mirrored.devices.interconnect import LinkModel, Topology


class Passage(NamedTuple):
    """One transfer over a link. Transfers that have a port in common move their bytes one after the other."""

    wire: LinkModel
    nbytes: int
    ports: tuple[Hashable, ...]


# A machine, as a simulation sees it: the passage of each instruction that is a transfer, and None for the others.
Network = Callable[[Instruction], Passage | None]


def network_of(topology: Topology) -> Network:
    """The network model of a machine. Each card has one port in and one out, for its peers, slices and the host."""
    if topology._spans_processes:
        return _between_workers(topology)
    cards = [name.partition("/")[0] for name in topology.names]

    def passage(instruction: Instruction) -> Passage | None:
        if instruction.primitive.is_collective:  # NCCL's, whose bytes each replica sends to the next
            own = instruction.stream.replica
            wire = links.link_model(topology, own, (own + 1) % len(cards))
            return Passage(wire, instruction.attrs["bytes_sent"], ((cards[own], "out"),))
        if instruction.op != "copy":
            return None
        (source,), (target,) = instruction.inputs, instruction.outputs
        out, into = (cards[source.replica], "out"), (cards[target.replica], "in")
        queues = source.nbytes > SMALL_COPY_BYTES  # a kernel needs no copy engine
        if HOST in (source.slot, target.slot):
            return Passage(topology._speeds.pcie, source.nbytes, (into if source.slot == HOST else out,) * queues)
        ports = ((out[0], "memory"),) * queues if out[0] == into[0] else (out, into)
        return Passage(links.link_model(topology, source.replica, target.replica), source.nbytes, ports)

    return passage


def _between_workers(topology: Topology) -> Network:
    """The network model of a cluster: a ring at the speed of its slowest link, with the latency of a tree."""
    nodes, neighbours = len(set(topology._nodes)), topology._nodes.count(topology._nodes[0])
    near, far = (links.link_model(topology, 0, other) for other in (neighbours - 1, len(topology.names) - 1))
    speed = min(far.bytes_a_second, near.bytes_a_second if neighbours > 1 else math.inf)
    latency = (neighbours - 1) * near.latency + math.ceil(math.log2(nodes)) * far.latency

    def passage(instruction: Instruction) -> Passage | None:
        if not instruction.primitive.is_collective:
            return None
        rounds = 2 if instruction.op == "all_reduce" else 1
        return Passage(LinkModel(speed, rounds * latency), instruction.attrs["bytes_sent"], ())

    return passage


def simulate(program: Program, seconds: Sequence[float], network: Network | None = None) -> float:
    """The program's duration. `seconds` has each instruction's time, which a `network` replaces for transfers."""
    return max(timetable(program, seconds, network).values(), default=0.0)


def timetable(program: Program, seconds: Sequence[float], network: Network | None) -> dict[int, float]:
    """When each instruction ends, by position, in the order in which they start."""
    followers, unmet = _order(program)
    ready, ends = [0.0] * len(unmet), {}
    free_at: dict[Hashable, float] = defaultdict(float)
    queue = [(0.0, position) for position, count in enumerate(unmet) if not count]
    while queue:
        start, position = heapq.heappop(queue)
        passage = network(program.instructions[position]) if network else None
        end = _transfer(passage, start, free_at) if passage else start + seconds[position]
        ends[position] = end
        for follower in followers[position]:
            ready[follower] = max(ready[follower], end)
            unmet[follower] -= 1
            if not unmet[follower]:
                heapq.heappush(queue, (ready[follower], follower))
    return ends


def _order(program: Program) -> tuple[list[list[int]], list[int]]:
    """For each instruction, those that wait for it, and how many it waits for."""
    followers: list[list[int]] = [[] for _ in program.instructions]
    latest: dict[StreamId, list[int]] = {}
    counts = []
    for position, instruction in enumerate(program.instructions):
        awaited = [*instruction.waits, *latest.get(instruction.stream, ())]
        for other in awaited:
            followers[other].append(position)
        counts.append(len(awaited))
        latest[instruction.stream] = [position]
    return followers, counts


def _transfer(passage: Passage, start: float, free_at: dict[Hashable, float]) -> float:
    """Occupy the transfer's ports, and return the time at which it ends. Its latency delays no other transfer."""
    moved = max([start, *(free_at[port] for port in passage.ports)]) + passage.nbytes / passage.wire.bytes_a_second
    free_at.update(dict.fromkeys(passage.ports, moved))
    return moved + passage.wire.latency
