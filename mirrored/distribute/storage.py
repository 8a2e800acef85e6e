"""Where a variable's value is: on the host, or on the replicas that last used it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from mirrored.backends.base import Backend, Block
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Tensor


@dataclass(eq=False)
class Mirror:
    """A variable's memory on each replica of a back end, in its own dtype and as half-precision copies.

    Programs bind it by address, so it stays where it is for as long as one of them lives.
    """

    backend: Backend
    blocks: dict[str, list[Block]] = field(default_factory=dict)
    current: set[str] = field(default_factory=set)  # the dtypes whose blocks hold today's value


@dataclass(eq=False)
class Lease:
    """A program may run without looking at its variables until one of them is used elsewhere."""

    valid: bool = False


class Storage:
    def __init__(self, value: Array) -> None:
        self.shape, self.dtype = value.shape, value.dtype.name
        self._value: Array | Mirror = value
        self._mirrors: WeakValueDictionary[Backend, Mirror] = WeakValueDictionary()
        self._lease = Lease()

    def get(self) -> Array:
        """The value, which the caller must not change."""
        return self.on_replica(0)

    def on_replica(self, replica: int) -> Array:
        value = self._value
        if isinstance(value, Mirror):
            return value.backend.read(replica, value.blocks[self.dtype][replica], self.shape, self.dtype)
        return value

    def set(self, value: Array) -> None:
        self._value = value
        self._lease.valid = False

    def mirror(self, backend: Backend, wanted: Collection[str]) -> Mirror:
        """The mirror on `backend`, with memory for the `wanted` dtypes."""
        mirror = self._mirrors.setdefault(backend, Mirror(backend))
        for dtype in {self.dtype, *wanted} - mirror.blocks.keys():
            nbytes = Tensor(self.shape, dtype).nbytes
            mirror.blocks[dtype] = [backend.allocate_for_program(r, nbytes) for r in range(len(backend.devices))]
        return mirror

    def lend(self, lease: Lease, mirror: Mirror, reads: Collection[str], writes: Collection[str]) -> None:
        """Bring `mirror` up to date for a program that reads and writes it in these dtypes."""
        if self._lease is not lease:
            self._lease.valid, self._lease = False, lease
        if self._value is not mirror:
            mirror.current.clear()
        if stale := {self.dtype, *reads} - mirror.current:
            value = self.get()
            for dtype in stale:
                with np.errstate(over="ignore"):
                    converted = value.astype(dtypes.to_numpy(dtype), copy=False)
                for replica, block in enumerate(mirror.blocks[dtype]):
                    mirror.backend.write(replica, block, converted)
        mirror.current = set(writes) or mirror.current | stale
        self._value = mirror

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.get(),)
