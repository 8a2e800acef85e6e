"""Broadcasting variables and seeds from one worker's host to all the others."""

import random
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from mirrored import seeds
from mirrored.cluster.process_group import ProcessGroup
from mirrored.graph import dtypes
from mirrored.runtime.spool import spool
from mirrored.runtime.step import Step
from mirrored.runtime.storage import Storage


def changed(storages: Sequence[Storage]) -> list[int]:
    """The positions of the storages that this worker has changed since they were last in sync."""
    return [number for number, storage in enumerate(storages) if not storage.is_shared]


def share(group: ProcessGroup, storages: Sequence[Storage], changes: Mapping[int, Sequence[int]]) -> None:
    """Broadcast each changed variable from the lowest rank that changed it. `changes` has each rank's `changed`."""
    owners = {number: rank for rank in sorted(changes, reverse=True) for number in changes[rank]}
    for number in _made_alike(group, storages, owners):
        storages[number].mark_shared()
        del owners[number]
    with group.transport.committed():
        for number, owner in sorted(owners.items()):
            _broadcast(group, storages[number], owner)


def _broadcast(group: ProcessGroup, storage: Storage, owner: int) -> None:
    """Broadcast a variable. A partial sum goes with each replica's part, so that all continue from those.

    A value that takes none of its owner's RAM is spooled, and so takes none of the others'.
    """
    is_owner, transport = owner == group.rank, group.transport
    arrays = [storage.peek(), *storage.parts()] if is_owner else []
    transport.broadcast(header := np.array([len(arrays), bool(storage.deferred)]), owner)
    count, is_lazy = header
    arrays = arrays or [np.empty(storage.shape, dtypes.to_numpy(storage.dtype)) for _ in range(count)]
    for array in arrays:
        transport.broadcast(np.require(array, requirements=["C", "W"]), owner)
    if not is_owner or storage.is_partial:
        (spool if is_lazy else Storage.set)(storage, arrays[0], arrays[1:])
    storage.mark_shared()


def collect_sums(step: Step) -> None:
    """Give every worker the totals of partial sums, if this step lays them out differently.

    This is collective and comes before the step, since a worker that has launched a step cannot answer requests.
    """
    for number, storage in enumerate(step.state):
        if storage.is_partial and not (storage.backend is step.backend and number in step.program.spread):
            total = storage.get()
            step.backend.group.barrier("adding up gradients")
            storage.set(total)
            storage.mark_shared()


def _made_alike(group: ProcessGroup, storages: Sequence[Storage], numbers: Collection[int]) -> list[int]:
    """The variables that are still lazy and have the same recipe on all workers, so need no broadcast."""
    if not numbers:
        return []
    own = {number: text for number in numbers if (text := storages[number].description)}
    recipes = group.barrier("comparing initial values", payload=own)
    return [n for n in own if all(recipes.get(rank, {}).get(n) == own[n] for rank in range(group.size))]


def share_seeds(group: ProcessGroup, global_ones: bool = True) -> None:
    """Copy the chief's random state: ours, and with `global_ones` also Python's and NumPy's."""
    ours, python, numpy = group.from_chief(
        "sharing the seed",
        lambda: (seeds.get_state(), random.getstate(), np.random.get_state()),  # noqa: NPY002
    )
    seeds.set_state(ours)
    if global_ones:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
