"""Choosing the fastest way to compile a step that fits in the devices' memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from mirrored.backends.base import Workspace
from mirrored.compiler.accumulation import dense_accumulators
from mirrored.compiler.costs import Costs
from mirrored.compiler.policy import RECOMPUTATIONS, MemoryPolicy
from mirrored.compiler.program import Program
from mirrored.devices.interconnect import Topology
from mirrored.runtime.capacity import Room
from mirrored.runtime.storage import Mirror
from mirrored.runtime.traced import Traced


def allowed_policies(traced: Traced, mirrors: Sequence[Sequence[Mirror]] = ()) -> list[list[MemoryPolicy]]:
    """The memory policies to try: a list without sharding and one with it, each from the fastest down.

    `mirrors` are each variable's on the devices. Once one is sharded it stays so, since whole copies would take
    memory beside the shards.
    """
    placement, can_shard = traced.placement, len(traced.topology.names) > 1
    is_sharded = any(mirror.shards for own in mirrors for mirror in own)
    wanted = can_shard and (is_sharded or placement.shard_weights)
    levels = {"auto": [None, *RECOMPUTATIONS], True: RECOMPUTATIONS[-1:], False: [None]}[placement.recompute]
    savings = [(False, None)] * (None in levels) + [(True, level) for level in levels]
    whole, sharded = ([MemoryPolicy(shards, *saving) for saving in savings] for shards in (False, True))
    if wanted and (local_sums := _local_sums(traced, mirrors)):
        sharded.insert(0, sharded[0]._replace(local_sums=local_sums))
    return [whole, sharded] if wanted == "auto" else [sharded if wanted else whole]


def _local_sums(traced: Traced, mirrors: Sequence[Sequence[Mirror]]) -> frozenset[int]:
    """The accumulators that a worker should keep whole if it can, so that it sends gradients only for an update."""
    if not (traced.graph.accumulators and traced.topology._spans_processes):
        return frozenset()
    dense = dense_accumulators(traced.graph)
    in_use = (mirror for number, own in enumerate(mirrors) if number in dense for mirror in own if mirror.workspaces)
    return frozenset() if any(mirror.shards for mirror in in_use) else dense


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
            elif not (program.policy.local_sums or self.room.holds_variables(program)):
                return  # no recomputation would help

    def _smallest(self) -> Program:
        ends = (self._build(policies[end]) for policies in self._policies for end in (0, -1))
        return min(ends, key=lambda program: max(map(program.bytes_held, range(len(program.shards)))))


def planner_for(traced: Traced, workspace: Workspace) -> Planner:
    """A planner for the workspace's own devices or, if the trace is for another machine, for empty cards like them."""
    backend, placement, topology = workspace.backend, traced.placement, traced.topology
    if topology is not placement.topology and topology.names != tuple(device.name for device in backend.devices):
        room = Room.on_cards_like(backend, len(topology._ranks))
        return Planner(traced.compile, allowed_policies(traced), topology, room)
    mirrors = [storage.mirrors_on(backend) for storage in traced.state]
    held = [
        workspace.bytes_on(r) + sum(blocks[r].nbytes for own in mirrors for m in own for blocks in m.blocks.values())
        for r in range(len(backend.devices))
    ]
    return Planner(traced.compile, allowed_policies(traced, mirrors), topology, Room.on(backend, held))
