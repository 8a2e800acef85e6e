"""Choosing the fastest way to compile a step that fits in the devices' memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from mirrored.backends.base import Workspace
from mirrored.compiler.costs import Costs
from mirrored.compiler.policy import RECOMPUTATIONS, MemoryPolicy
from mirrored.compiler.program import Program
from mirrored.devices.device import Placement
from mirrored.devices.interconnect import Topology
from mirrored.runtime.capacity import Room
from mirrored.runtime.traced import Traced


def allowed_policies(placement: Placement, topology: Topology, is_sharded: bool) -> list[list[MemoryPolicy]]:
    """The memory policies to try: a list without sharding and one with it, each from the fastest down.

    Once a variable `is_sharded` it stays so, since whole copies would take memory beside the shards.
    """
    can_shard = len(topology.names) > 1
    wanted = can_shard and (is_sharded or placement.shard_weights)
    levels = {"auto": [None, *RECOMPUTATIONS], True: RECOMPUTATIONS[-1:], False: [None]}[placement.recompute]
    savings = [(False, None)] * (None in levels) + [(True, level) for level in levels]
    return [
        [MemoryPolicy(shards, *saving) for saving in savings]
        for shards in ([False, True] if wanted == "auto" else [bool(wanted)])
    ]


class Planner:
    """Chooses a step's memory policy. `build` compiles under one, and only the first is tried if that fits."""

    def __init__(
        self,
        build: Callable[[MemoryPolicy], Program],
        policies: Sequence[Sequence[MemoryPolicy]],
        topology: Topology,
        room: Room,
    ) -> None:
        self._build, self._policies, self._topology, self.room = cache(build), policies, topology, room

    def best(self) -> Program:
        """The fastest program that fits or, if none does, the smallest."""
        return next(self.programs())

    def can_fit(self) -> bool:
        """Whether the policy that saves most would leave room for a whole run. That takes only one compilation."""
        return self.room.holds(self._build(self._policies[-1][-1]), with_headroom=True)

    def programs(self) -> Iterator[Program]:
        """The programs to try in turn. One that fits on paper may fail to load, for the libraries' scratch memory."""
        fastest, offered = self._build(self._policies[0][0]), list[Program]()
        if self.room.holds(fastest):
            offered.append(fastest)
            yield fastest
        ladders = [self._fitting(policies, fastest) for policies in self._policies]
        heads = {program: ladder for ladder in ladders if (program := next(ladder, None))}
        while heads:
            offered.append(best := min(heads, key=Costs(self._topology).step_seconds))
            yield best
            ladder = heads.pop(best)
            if program := next(ladder, None):
                heads[program] = ladder
        if (smallest := self._smallest()) not in offered:
            yield smallest

    def _fitting(self, policies: Sequence[MemoryPolicy], fastest: Program) -> Iterator[Program]:
        for program in map(self._build, policies):
            if program is not fastest and self.room.holds(program, with_headroom=True):
                yield program
            elif not self.room.holds_variables(program):  # then no recomputation would help
                return

    def _smallest(self) -> Program:
        ends = (self._build(policies[end]) for policies in self._policies for end in (0, -1))
        return min(ends, key=lambda program: max(map(program.bytes_held, range(len(program.shards)))))


def planner_for(traced: Traced, workspace: Workspace) -> Planner:
    """A planner for the workspace's own devices or, if the trace is for another machine, for empty cards like them."""
    backend, placement, topology = workspace.backend, traced.placement, traced.topology
    if topology is not placement.topology and topology.names != tuple(device.name for device in backend.devices):
        policies = allowed_policies(placement, topology, is_sharded=False)
        return Planner(traced.compile, policies, topology, Room.on_cards_like(backend, len(topology._ranks)))
    mirrors = [mirror for storage in traced.state for mirror in storage.mirrors_on(backend)]
    held = [
        workspace.bytes_on(r) + sum(blocks[r].nbytes for m in mirrors for blocks in m.blocks.values())
        for r in range(len(backend.devices))
    ]
    policies = allowed_policies(placement, topology, any(mirror.shards for mirror in mirrors))
    return Planner(traced.compile, policies, topology, Room.on(backend, held))
