"""Giving all workers what one of them has on its host: variables and seeds."""

import random
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from mirrored import seeds
from mirrored.cluster.process_group import ProcessGroup
from mirrored.graph import dtypes
from mirrored.runtime.storage import Storage


def changed(storages: Sequence[Storage]) -> list[int]:
    """The positions of those that this worker may no longer have in common with the others."""
    return [number for number, storage in enumerate(storages) if not storage.is_shared]


def share(group: ProcessGroup, storages: Sequence[Storage], changes: Mapping[int, Sequence[int]]) -> None:
    """`changes` has each worker's `changed`. Of those that have changed a variable, the lowest rank has its way."""
    owners = {number: rank for rank in sorted(changes, reverse=True) for number in changes[rank]}
    for number in _made_alike(group, storages, owners):
        storages[number].mark_shared()
        del owners[number]
    with group.transport.committed():
        for number, owner in sorted(owners.items()):
            storage = storages[number]
            if owner == group.rank:
                group.transport.broadcast(np.require(storage.get(), requirements=["C", "W"]), owner)
            else:
                group.transport.broadcast(value := np.empty(storage.shape, dtypes.to_numpy(storage.dtype)), owner)
                storage.set(value)
            storage.mark_shared()


def _made_alike(group: ProcessGroup, storages: Sequence[Storage], numbers: Collection[int]) -> list[int]:
    """Those of the variables whose values are yet to be made, by the same recipe on every worker."""
    if not numbers:
        return []
    own = {number: repr(value.recipe) for number in numbers if (value := storages[number].deferred)}
    recipes = group.barrier("comparing initial values", payload=own)
    return [n for n in own if all(recipes.get(rank, {}).get(n) == own[n] for rank in range(group.size))]


def share_seeds(group: ProcessGroup, global_ones: bool = True) -> None:
    """Take up the chief's random sequences: ours, and the `global_ones` that `set_random_seed` also seeds."""
    ours, python, numpy = group.from_chief(
        "sharing the seed",
        lambda: (seeds.get_state(), random.getstate(), np.random.get_state()),  # noqa: NPY002
    )
    seeds.set_state(ours)
    if global_ones:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
