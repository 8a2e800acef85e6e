"""Sending new values straight to their shards, or to a spool, so that the host never holds a whole large model."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from mirrored.backends import backend_for
from mirrored.backends.base import Backend
from mirrored.compiler.sharding import state_layout
from mirrored.devices.device import Placement
from mirrored.devices.memory import budget_of
from mirrored.graph.tensor import Array, Tensor
from mirrored.runtime.spool import spool
from mirrored.runtime.storage import Storage

# Takes a storage, its value and, if that is a partial sum, the replicas' terms.
Assign = Callable[[Storage, Array, Sequence[Array]], None]


def assigner(storages: Sequence[Storage], placement: Placement | None) -> Assign:
    """A function that assigns to one of these storages, whose next steps will run on `placement`."""
    if placement and placement.group.size > 1:
        return spool
    if placement is None or len(placement.devices) == 1 or not _will_be_sharded(storages, placement):
        return Storage.set
    return partial(_set_in_shards, backend_for(placement.devices, placement.group))


def copy_value(target: Storage, source: Storage) -> None:
    """Give `target` the value of `source`. The host keeps no copy of one that is lazy or sharded."""
    if (backend := source.backend) is None or not any(each.shards for each in source.mirrors_on(backend)):
        target.set(source.deferred or source.get())
    elif backend.group.size > 1:
        spool(target, source.get())
    else:
        _set_in_shards(backend, target, source.get())


def _set_in_shards(backend: Backend, storage: Storage, value: Array, parts: Sequence[Array] = ()) -> None:
    """Assign a value and, if it is large, move it to its shards. Sharded steps keep no partial sums, so `parts` go."""
    storage.set(value)
    if shards := state_layout(storage.shape, len(backend.devices)):
        with suppress(MemoryError):  # then it stays on the host, and the first step reports the shortage
            storage.move_to_shards(backend, shards)


def _will_be_sharded(storages: Sequence[Storage], placement: Placement) -> bool:
    """Whether steps will shard these variables. Under "auto": if they are sharded, or whole copies cannot fit."""
    if placement.shard_weights != "auto":
        return bool(placement.shard_weights)
    nbytes = sum(Tensor(storage.shape, storage.dtype).nbytes for storage in storages)
    replicas = Counter(budget_of(device) for device in placement.devices)  # slices of a card share its memory
    is_too_large = any(count * nbytes > budget.room() + budget.used for budget, count in replicas.items())
    return is_too_large or any(storage.is_sharded for storage in storages)
