"""Giving all workers what one of them has on its host: variables and seeds."""

import random
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from mirrored import seeds
from mirrored.cluster.process_group import ProcessGroup
from mirrored.graph import dtypes
from mirrored.runtime.step import Step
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
            _broadcast(group, storages[number], owner)


def _broadcast(group: ProcessGroup, storage: Storage, owner: int) -> None:
    """With the replicas' own parts, if it is a sum of those, so that all workers go on from the same ones."""
    is_owner, transport = owner == group.rank, group.transport
    arrays = [storage.get(), *storage.parts()] if is_owner else []
    transport.broadcast(count := np.array([len(arrays)]), owner)
    arrays = arrays or [np.empty(storage.shape, dtypes.to_numpy(storage.dtype)) for _ in range(count[0])]
    for array in arrays:
        transport.broadcast(np.require(array, requirements=["C", "W"]), owner)
    if not is_owner or storage.is_partial:
        storage.set(arrays[0], arrays[1:])
    storage.mark_shared()


def collect_sums(step: Step) -> None:
    """Give every worker the sums that they hold in parts, if the step keeps those in another way.

    They must do it together and beforehand, since a worker that has started a step answers no question.
    """
    for number, storage in enumerate(step.state):
        if storage.is_partial and not (storage.backend is step.backend and number in step.program.spread):
            total = storage.get()
            step.backend.group.barrier("adding up gradients")
            storage.set(total)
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
