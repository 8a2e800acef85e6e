"""Giving all workers what one of them has on its host: variables and seeds."""

import random
from collections.abc import Mapping, Sequence

import numpy as np

from mirrored import seeds
from mirrored.cluster.team import Team
from mirrored.graph import dtypes
from mirrored.runtime.storage import Storage


def changed(storages: Sequence[Storage]) -> list[int]:
    """The positions of those that this worker may no longer have in common with the others."""
    return [number for number, storage in enumerate(storages) if not storage.is_shared]


def share(team: Team, storages: Sequence[Storage], changes: Mapping[int, Sequence[int]]) -> None:
    """`changes` has each worker's `changed`. Of those that have changed a variable, the lowest rank has its way."""
    owners = {number: rank for rank in sorted(changes, reverse=True) for number in changes[rank]}
    with team.transport.committed():
        for number, owner in sorted(owners.items()):
            storage = storages[number]
            if owner == team.rank:
                team.transport.broadcast(np.require(storage.get(), requirements=["C", "W"]), owner)
            else:
                team.transport.broadcast(value := np.empty(storage.shape, dtypes.to_numpy(storage.dtype)), owner)
                storage.set(value)
            storage.mark_shared()


def share_seeds(team: Team, global_ones: bool = True) -> None:
    """Take up the chief's random sequences: ours, and the `global_ones` that `set_random_seed` also seeds."""
    ours, python, numpy = team.from_chief(
        "sharing the seed",
        lambda: (seeds.get_state(), random.getstate(), np.random.get_state()),  # noqa: NPY002
    )
    seeds.set_state(ours)
    if global_ones:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
