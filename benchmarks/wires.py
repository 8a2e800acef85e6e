"""The speed of bare copies between replicas, to stand in for the looked-up speed of a link."""

import math
from functools import cache

from mirrored import config
from mirrored.backends import backend_for
from mirrored.backends.base import Workspace
from mirrored.compiler.program import HOST, Buffer, Instruction, Program, Slot, StreamId
from mirrored.compiler.schedule import add_waits
from mirrored.compiler.simulation import Network, network_of, simulate
from mirrored.devices import links
from mirrored.devices.device import Placement
from mirrored.devices.interconnect import LinkModel
from mirrored.runtime.step import Step
from mirrored.speedup.dry_run import seconds_a_step

SMALL_BYTES, LARGE_BYTES = 1 << 10, 1 << 24


@cache
def probed_network(placement: Placement) -> Network:
    """With the latency and the bandwidth at which a simulation of the probes takes as long as they do."""
    usual = network_of(links.usable(placement))

    def network(wire: LinkModel) -> Network:
        return lambda instruction: (passage := usual(instruction)) and passage._replace(wire=wire)

    small, large = probe(placement, SMALL_BYTES, rounds=32), probe(placement, LARGE_BYTES, rounds=4)
    latency = seconds(small, placement) / simulate(small, [], network(LinkModel(math.inf, 1)))
    rate = simulate(large, [], network(LinkModel(1, 0))) / seconds(large, placement)
    print(f"  (copies take {1e6 * latency:.1f} us, and move {rate / 1e9:.0f} GB/s)", flush=True)
    return network(LinkModel(rate, latency))


def probe(placement: Placement, nbytes: int, rounds: int) -> Program:
    """In each round every replica pulls, from each of the others, the last thing that that one has pulled."""
    count, through_host = len(placement.devices), placement.all_reduce == "host"

    def place(replica: int, round_: int, turn: int) -> Buffer:
        return Buffer.dense(replica, Slot("arena"), (nbytes,), "uint8", (round_ % 2 * count + turn) * nbytes)

    def copy(source: Buffer, target: Buffer) -> Instruction:
        return Instruction("copy", StreamId(target.replica), (source,), (target,))

    copies = []
    for round_ in range(rounds):
        sources = [place(replica, round_, count - 1) for replica in range(count)]
        if through_host:
            staged = [source._replace(slot=HOST, offset=round_ % 2 * nbytes) for source in sources]
            copies += map(copy, sources, staged)
            sources = staged
        for turn in range(1, count):
            copies += (copy(sources[(r + turn) % count], place(r, round_ + 1, turn)) for r in range(count))
    host_bytes, arena_bytes = [2 * nbytes * through_host] * count, [2 * count * nbytes] * count
    return add_waits(Program(copies, (range(1),) * count, {}, {}, set(), host_bytes, arena_bytes=arena_bytes))


def seconds(program: Program, placement: Placement) -> float:
    return seconds_a_step(Step(program, [], None, Workspace(backend_for(placement.devices)), config.current()))
