"""Where a variable's value is: on the host, or on the replicas that last used it.

Any thread may read, assign or move a value. Locks are taken in one order, so there is no deadlock: storages by
their ids, and then one lease at a time.
"""

import itertools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from mirrored.backends.base import Backend, Block, Workspace
from mirrored.compiler import fused_kernels
from mirrored.compiler.layouts import Partial, Sharded
from mirrored.compiler.program import Buffer, Slot
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Shape
from mirrored.runtime.all_gather import AllGather
from mirrored.runtime.initial_values import Deferred, DeviceRecipe, made_ahead


class StateAccess(NamedTuple):
    """The dtypes in which a program reads and writes a variable, and the layout in which it keeps it."""

    reads: Collection[str]
    writes: Collection[str]
    layout: Sharded | Partial | None = None
    all_gather: AllGather | None = None  # which makes shards whole again
    gathered: Collection[str] = ()  # the dtypes that the program leaves whole all the same

    def layout_of(self, dtype: str) -> Sharded | Partial | None:
        return None if dtype in self.gathered else self.layout


@dataclass(eq=False)
class Mirror:
    """A variable's memory on each replica of a back end, in its own dtype and as half-precision copies.

    Programs bind it by address, so it stays where it is for as long as one of them lives. With `shards`, each replica
    has memory only for its own part of the flattened value.
    """

    backend: Backend
    shards: Sharded | None = None
    key: tuple[int, int] = (0, 0)  # identifies it to the other workers of a cluster
    blocks: dict[str, list[Block]] = field(default_factory=dict)
    current: set[str] = field(default_factory=set)  # the dtypes whose blocks hold the present value
    spread: dict[str, StateAccess] = field(default_factory=dict)  # the dtypes that are sharded or partial
    workspaces: WeakSet[Workspace] = field(default_factory=WeakSet)  # those whose steps have been bound to it
    _gathers: dict[tuple[str, Sharded], Callable[[], None]] = field(default_factory=dict)

    def layout(self, dtype: str) -> Sharded | Partial | None:
        """How the copy in this dtype is spread over the replicas, or None if each has all of it."""
        return self.spread[dtype].layout if dtype in self.spread else None

    def gather(self, dtype: str) -> None:
        """Give every replica all the shards."""
        shards, all_gather = self.spread[dtype].layout, self.spread[dtype].all_gather
        assert isinstance(shards, Sharded)
        assert all_gather
        if (dtype, shards) not in self._gathers:
            self._gathers[dtype, shards] = all_gather.load(self.blocks[dtype], dtype, shards)
        self._gathers[dtype, shards]()
        del self.spread[dtype]

    def fill(self, dtype: str, values: Sequence[Array]) -> None:
        """Upload one value for each replica. With `shards`, each gets only its part."""
        for replica, (block, value) in enumerate(zip(self.blocks[dtype], values, strict=True)):
            self.backend.write(replica, block, self.own_part(replica, value))
        self.spread.pop(dtype, None)

    def own_part(self, replica: int, value: Array) -> Array:
        """The part of a whole value that a replica has."""
        return self._parts(value)[self.backend.group.rank + replica] if self.shards else value

    def _parts(self, value: Array) -> list[Array]:
        assert self.shards
        flat = value.reshape(-1)
        return [flat[part.start : part.stop] for part in self.shards.parts]

    def held_by(self, replica: int, dtype: str) -> Array:
        """Download one replica's flat block: its shard, or its term of a partial sum."""
        block = self.blocks[dtype][replica]
        return self.backend.read(replica, block, _flat(replica, block, dtype).shape, dtype)

    def addends(self, shape: Shape, dtype: str) -> list[Array]:
        """Download every replica's term of a partial sum, including those of other workers."""
        found, group = (
            [self.held_by(r, dtype).reshape(shape) for r in range(len(self.backend.devices))],
            self.backend.group,
        )
        if group.size > 1:
            found = [found[0] if rank == group.rank else np.empty_like(found[0]) for rank in range(group.size)]
            group.transport.fetch(self.key, found)
        return found

    def assembled(self, shape: Shape, dtype: str) -> Array:
        """The whole value on the host, from the shards of all the replicas, in this process or in others."""
        value = np.empty(shape, dtypes.to_numpy(dtype))
        for replica, block in enumerate(self.blocks[dtype]):
            self.backend.download(replica, block, self.own_part(replica, value))
        self.backend.synchronize()
        if self.backend.group.size > 1:
            self.backend.group.transport.fetch(self.key, self._parts(value))
        return value

    def make(self, dtype: str, recipe: DeviceRecipe) -> None:
        """Have each replica generate its own part of an initial value."""
        for replica, block in enumerate(self.blocks[dtype]):
            target = _flat(replica, block, dtype)
            part = self.shards.parts[self.backend.group.rank + replica] if self.shards else range(target.size)
            self.backend.run_now(recipe.instruction(target, part), {target.slot: block})

    def convert(self, source: str, dtype: str) -> None:
        """Refresh the copy in another dtype, on each replica."""
        if source in self.spread:
            self.gather(source)
        for replica, (old, new) in enumerate(zip(self.blocks[source], self.blocks[dtype], strict=True)):
            x, y = _flat(replica, old, source), _flat(replica, new, dtype)
            self.backend.run_now(fused_kernels.assign(y, x), {x.slot: old, y.slot: new})
        self.current.add(dtype)
        self.spread.pop(dtype, None)


def _flat(replica: int, block: Block, dtype: str) -> Buffer:
    return Buffer.dense(replica, Slot("state", 0, dtype), (block.nbytes // dtypes.ITEMSIZE[dtype],), dtype)


class Lease:
    """A program's right to run without checking where its variables are. Any other use of one revokes it.

    The program holds `lock` while it starts a step, so whoever else holds it sees the variables between two steps.
    """

    def __init__(self) -> None:
        self.valid = False
        self.lock = threading.RLock()

    def revoke(self) -> None:
        with self.lock:
            self.valid = False


class Storage:
    """A variable's value. It stays on the devices between steps, and is copied to the host only on request."""

    def __init__(self, value: Array | Deferred) -> None:
        self.shape, self.dtype = value.shape, value.dtype.name
        self._value: Array | Deferred | Mirror = value
        self._parts: Sequence[Array | Deferred] = ()  # of a value on the host
        self._mirrors: WeakValueDictionary[tuple[Backend, Sharded | None], Mirror] = WeakValueDictionary()
        self._lease: Lease | None = None
        self._lock = threading.RLock()
        self.is_shared = False  # whether the other workers of a cluster are known to have this value

    @property
    def backend(self) -> Backend | None:
        """The back end whose replicas hold the value, or None if it is on the host."""
        return value.backend if isinstance(value := self._value, Mirror) else None

    @property
    def deferred(self) -> Deferred | None:
        """The lazy value, initial or loaded, or None once it has been made."""
        return value if isinstance(value := self._value, Deferred) else None

    @property
    def description(self) -> str | None:
        """A text that equal lazy values share, in any process. None unless the value and all its parts are lazy."""
        values = [self._value, *self._parts]
        recipes = [value.recipe for value in values if isinstance(value, Deferred)]
        return repr(recipes) if len(recipes) == len(values) else None

    def get(self) -> Array:
        """The value, which the caller must not change."""
        return self.on_replica(0)

    def peek(self) -> Array:
        """As `get`, but a lazy value that is made for this is not kept."""
        return deferred.make() if (deferred := self.deferred) else self.get()

    def on_replica(self, replica: int) -> Array:
        """The value on the host, read from this replica if the replicas each have a copy."""
        with self._lock:
            if isinstance(self._value, Deferred):
                self._value = self._value.make()
            if not isinstance(value := self._value, Mirror):
                return value
            assert self._lease
            if value.shards:
                with self._lease.lock:
                    return value.assembled(self.shape, self.dtype)
            if parts := self.parts():
                return np.asarray(reduce(np.add, parts))
            if self.dtype in value.spread:
                self._revoke_lease()  # so that the next step notes that it shards the value again
                value.gather(self.dtype)
            with self._lease.lock:
                return value.backend.read(replica, value.blocks[self.dtype][replica], self.shape, self.dtype)

    def parts(self) -> Sequence[Array]:
        """Each replica's term, if the value is a partial sum. Backups keep these, as rounding depends on them."""
        with self._lock:
            if not isinstance(value := self._value, Mirror):
                return [part.make() if isinstance(part, Deferred) else part for part in self._parts]
            assert self._lease
            with self._lease.lock:
                return value.addends(self.shape, self.dtype) if self.is_partial else []

    @property
    def is_partial(self) -> bool:
        """Whether the value is the sum of what the replicas hold."""
        return isinstance(value := self._value, Mirror) and isinstance(value.layout(self.dtype), Partial)

    def set(self, value: Array | Deferred, parts: Sequence[Array | Deferred] = ()) -> None:
        """Replace the value with one on the host. `parts` are the replicas' terms, if it is a partial sum."""
        with self._lock:
            self._revoke_lease()
            self._value, self._parts, self.is_shared = value, parts, False

    def mark_shared(self) -> None:
        """Note that all the workers of a cluster have this value."""
        with self._lock:
            self._revoke_lease()  # so that a later write by this worker alone clears the flag
            self.is_shared = True

    def _revoke_lease(self) -> None:
        if self._lease:
            self._lease.revoke()

    def mirror(self, backend: Backend, wanted: Collection[str], shards: Sharded | None = None) -> Mirror:
        """The mirror on `backend`, whole or in `shards`, with memory for the `wanted` dtypes."""
        with self._lock:
            if (mirror := self._mirrors.get((backend, shards))) is None:
                mirror = self._mirrors[backend, shards] = Mirror(backend, shards)
            for dtype in {self.dtype, *wanted}.difference(mirror.blocks):
                ranks = range(backend.group.rank, backend.group.rank + len(backend.devices))
                sizes = [len(shards.parts[rank]) if shards else math.prod(self.shape) for rank in ranks]
                nbytes = (size * dtypes.ITEMSIZE[dtype] for size in sizes)
                mirror.blocks[dtype] = list(itertools.starmap(backend.allocate_for_program, enumerate(nbytes)))
            return mirror

    def mirrors_on(self, backend: Backend) -> list[Mirror]:
        with self._lock:
            return [mirror for mirror in self._mirrors.values() if mirror.backend is backend]

    @property
    def is_sharded(self) -> bool:
        """Whether some back end has memory for shards of it."""
        with self._lock:
            return any(mirror.shards for mirror in self._mirrors.values())

    def move_to_shards(self, backend: Backend, shards: Sharded) -> None:
        """Put the value on the devices now, and not only when a step needs it."""
        with exclusive([self]):
            self.lend(Lease(), self.mirror(backend, (), shards), StateAccess([self.dtype], ()))

    def leave_whole_mirror(self, backend: Backend) -> None:
        """Move the value to the host if these replicas hold it whole, so that the storage frees that memory."""
        with self._lock:
            if isinstance(self._value, Mirror) and self._value.backend is backend and not self._value.shards:
                self.set(self.get())

    def lend(self, lease: Lease, mirror: Mirror, access: StateAccess) -> None:
        """Bring `mirror` up to date for a program. Call this inside `exclusive`."""
        if self._value is not mirror:
            mirror.current.clear()
            mirror.spread.clear()
        if isinstance(access.layout, Partial):
            self._lend_parts(mirror, access)
        else:
            self._lend_whole(mirror, access)
        if access.writes:
            self.is_shared &= mirror.backend.group.size > 1
            mirror.current = set(access.writes)
            mirror.spread = {dtype: access for dtype in access.writes if access.layout_of(dtype)}
        self._value, self._parts, self._lease = mirror, (), lease

    def _lend_whole(self, mirror: Mirror, access: StateAccess) -> None:
        """Lend a value that is no partial sum. Skip the all-gather if this program shards it as the last one did."""
        if self.dtype not in mirror.current or self.is_partial:
            if (deferred := self.deferred) and deferred.on_devices:
                mirror.make(self.dtype, deferred.on_devices)
            else:
                mirror.fill(self.dtype, [self.get()] * len(mirror.backend.devices))
            mirror.current = {self.dtype}
        for dtype in set(access.reads) - mirror.current:
            mirror.convert(self.dtype, dtype)
        for dtype in access.reads:
            if mirror.layout(dtype) not in (None, access.layout_of(dtype)):
                mirror.gather(dtype)

    def _lend_parts(self, mirror: Mirror, access: StateAccess) -> None:
        if mirror.layout(self.dtype) == access.layout:
            return
        own, group, parts = len(mirror.backend.devices), mirror.backend.group, self.parts()
        if len(parts) != (count := own * group.size):
            value = self.get()
            parts = [value, *[np.zeros_like(value)] * (count - 1)]
        mirror.fill(self.dtype, parts[group.rank : group.rank + own])
        mirror.current, mirror.spread = {self.dtype}, {self.dtype: access}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.get(),)


def lend_all(lease: Lease, loans: Sequence[tuple[Storage, Mirror, StateAccess]]) -> None:
    """Call `Storage.lend` for each variable, making lazy values ahead on threads. Call it inside `exclusive`."""
    for_host = {storage: value for storage, _, _ in loans if (value := storage.deferred) and not value.on_devices}
    with closing(made_ahead(list(for_host.values()))) as values:
        for storage, mirror, access in loans:
            if storage in for_host:
                storage._value = next(values)
            storage.lend(lease, mirror, access)


@contextmanager
def exclusive(storages: Iterable[Storage]) -> Iterator[None]:
    """Inside, no other thread reads or assigns these values, or starts a step that uses one."""
    with ExitStack() as held:
        for storage in sorted(storages, key=id):
            held.enter_context(storage._lock)
            storage._revoke_lease()
        yield
