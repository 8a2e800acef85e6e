"""Where a variable's value is: on the host, or on the replicas that last used it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from mirrored.backends.base import Backend, Block
from mirrored.compiler.layouts import Partial, Shares
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Tensor
from mirrored.runtime.all_gather import Completer


class Use(NamedTuple):
    """The dtypes in which a program reads and writes a variable, and how it spreads it, if it does."""

    reads: Collection[str]
    writes: Collection[str]
    layout: Shares | Partial | None = None
    completer: Completer | None = None  # for shares
    completed: Collection[str] = ()  # the dtypes that it still needs and leaves whole

    def layout_of(self, dtype: str) -> Shares | Partial | None:
        return None if dtype in self.completed else self.layout


@dataclass(eq=False)
class Mirror:
    """A variable's memory on each replica of a back end, in its own dtype and as half-precision copies.

    Programs bind it by address, so it stays where it is for as long as one of them lives.
    """

    backend: Backend
    blocks: dict[str, list[Block]] = field(default_factory=dict)
    current: set[str] = field(default_factory=set)  # the dtypes whose blocks hold today's value
    spread: dict[str, Use] = field(default_factory=dict)  # those of them that no replica has whole, and who did that
    _completions: dict[tuple[str, Shares], Callable[[], None]] = field(default_factory=dict)

    def layout(self, dtype: str) -> Shares | Partial | None:
        return self.spread[dtype].layout if dtype in self.spread else None

    def complete(self, dtype: str) -> None:
        """Give every replica all the shares."""
        shares, completer = self.spread[dtype].layout, self.spread[dtype].completer
        assert isinstance(shares, Shares)
        assert completer
        if (dtype, shares) not in self._completions:
            self._completions[dtype, shares] = completer.load(self.blocks[dtype], dtype, shares)
        self._completions[dtype, shares]()
        del self.spread[dtype]

    def fill(self, dtype: str, values: Sequence[Array]) -> None:
        for replica, (block, value) in enumerate(zip(self.blocks[dtype], values, strict=True)):
            self.backend.write(replica, block, value)
        self.spread.pop(dtype, None)


@dataclass(eq=False)
class Lease:
    """A program may run without looking at its variables until one of them is used elsewhere."""

    valid: bool = False


class Storage:
    def __init__(self, value: Array) -> None:
        self.shape, self.dtype = value.shape, value.dtype.name
        self._value: Array | Mirror = value
        self._parts: Sequence[Array] = ()  # of a value on the host
        self._mirrors: WeakValueDictionary[Backend, Mirror] = WeakValueDictionary()
        self._lease = Lease()
        self.is_shared = False  # whether the other workers of a cluster are known to have this value

    def get(self) -> Array:
        """The value, which the caller must not change."""
        return self.on_replica(0)

    def on_replica(self, replica: int) -> Array:
        value = self._value
        if not isinstance(value, Mirror):
            return value
        if parts := self.parts():
            return np.asarray(reduce(np.add, parts))
        if self.dtype in value.spread:
            self._lease.valid = False  # so that the next step notes that it spreads the value again
            value.complete(self.dtype)
        return self._read(value, replica)

    def parts(self) -> Sequence[Array]:
        """What each replica has accumulated, if the value is the sum of that. Their rounding shapes later steps."""
        value = self._value
        if not isinstance(value, Mirror):
            return self._parts
        count = len(value.backend.devices) if isinstance(value.layout(self.dtype), Partial) else 0
        return [self._read(value, replica) for replica in range(count)]

    def _read(self, mirror: Mirror, replica: int) -> Array:
        return mirror.backend.read(replica, mirror.blocks[self.dtype][replica], self.shape, self.dtype)

    def set(self, value: Array, parts: Sequence[Array] = ()) -> None:
        self._value, self._parts = value, parts
        self._lease.valid = self.is_shared = False

    def mark_shared(self) -> None:
        self.is_shared, self._lease.valid = True, False  # so that a program of this worker alone says if it writes

    def mirror(self, backend: Backend, wanted: Collection[str]) -> Mirror:
        """The mirror on `backend`, with memory for the `wanted` dtypes."""
        mirror = self._mirrors.setdefault(backend, Mirror(backend))
        for dtype in {self.dtype, *wanted} - mirror.blocks.keys():
            nbytes = Tensor(self.shape, dtype).nbytes
            mirror.blocks[dtype] = [backend.allocate_for_program(r, nbytes) for r in range(len(backend.devices))]
        return mirror

    def lend(self, lease: Lease, mirror: Mirror, use: Use) -> None:
        """Bring `mirror` up to date for a program."""
        if self._lease is not lease:
            self._lease.valid, self._lease = False, lease
        if self._value is not mirror:
            mirror.current.clear()
            mirror.spread.clear()
        if isinstance(use.layout, Partial):
            self._lend_parts(mirror, use)
        else:
            self._lend_whole(mirror, use)
        if use.writes:
            self.is_shared &= mirror.backend.team.size > 1
            mirror.current = set(use.writes)
            mirror.spread = {dtype: use for dtype in use.writes if use.layout_of(dtype)}
        self._value, self._parts = mirror, ()

    def _lend_whole(self, mirror: Mirror, use: Use) -> None:
        """Shares will do for the kind of program that left them."""
        count, is_partial = len(mirror.backend.devices), isinstance(mirror.layout(self.dtype), Partial)
        if stale := {self.dtype, *use.reads} - (set() if is_partial else mirror.current):
            value = self.get()
            for dtype in stale:
                with np.errstate(over="ignore"):
                    mirror.fill(dtype, [value.astype(dtypes.to_numpy(dtype), copy=False)] * count)
            mirror.current |= stale
        for dtype in use.reads:
            if mirror.layout(dtype) not in (None, use.layout_of(dtype)):
                mirror.complete(dtype)

    def _lend_parts(self, mirror: Mirror, use: Use) -> None:
        if mirror.layout(self.dtype) == use.layout:
            return
        count, parts = len(mirror.backend.devices), self.parts()
        if len(parts) != count:
            value = self.get()
            parts = [value, *[np.zeros_like(value)] * (count - 1)]
        mirror.fill(self.dtype, parts)
        mirror.current, mirror.spread = {self.dtype}, {self.dtype: use}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.get(),)
