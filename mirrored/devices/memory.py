"""How much of each device's memory this process's models hold, and may hold."""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any, TypeVar

from mirrored.devices import discovery
from mirrored.devices.device import Device
from mirrored.devices.state import per_process

_Block = TypeVar("_Block")
_WORTH_COLLECTING = 4 << 20


class OutOfMemoryError(MemoryError):
    """A `device` has only `free` of the `needed` bytes. The message says what would fit."""

    device: Device
    needed = free = 0  # bytes
    batch_size: int | None = None  # one that would fit, if that is known


class MemoryBudget:
    """The bytes that this process has allocated on one card, over all its slices and replicas, and their limit."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.limit: int | None = None
        self.used = 0
        self._lock = threading.RLock()  # the garbage collector may free a block during `_add`

    def room(self) -> int:
        """Bytes that could still be allocated."""
        free = self.device.memory_free
        allowed = sys.maxsize if self.limit is None else max(0, self.limit - self.used)
        return allowed if free is None else min(allowed, free)

    def allocate(self, nbytes: int, make: Callable[[], _Block]) -> _Block:
        """Call `make()`, and count `nbytes` against the budget for as long as its result lives."""
        if (block := self._try(nbytes, make)) is None:
            caches().clear()
            gc.collect()  # a deleted model may be waiting for it
            if (block := self._try(nbytes, make)) is None:
                raise self.shortage(nbytes, "a buffer", "Try a smaller batch size or mixed precision.")
        weakref.finalize(block, self._add, -nbytes).atexit = False
        return block

    def shortage(self, needed: int, what: str, advice: str) -> OutOfMemoryError:
        """The error to raise when `what` needs more bytes than are free."""
        free, limit = self.room(), "" if self.limit is None else f" under the limit of {self.limit:,}"
        figures = f"{what} needs {needed:,} bytes, and {free:,} are free{limit}"
        error = OutOfMemoryError(f"{self.device.name} is out of memory: {figures}. {advice}")
        error.device, error.needed, error.free = self.device, needed, free
        return error

    def _try(self, nbytes: int, make: Callable[[], _Block]) -> _Block | None:
        block, total = None, self._add(nbytes)
        try:
            block = make() if self.limit is None or total <= self.limit else None
        except MemoryError:
            pass
        finally:
            if block is None:
                self._add(-nbytes)
        return block

    def _add(self, nbytes: int) -> int:
        with self._lock:
            self.used += nbytes
            return self.used


@per_process
def _budgets() -> dict[Device, MemoryBudget]:
    return {}


@per_process
def caches() -> dict[type, Any]:
    """Caches that hold memory, such as the programs of calls outside a step, by kind. They go when it runs out."""
    return {}


def budget_of(device: Device) -> MemoryBudget:
    """The budget of the whole card that `device` is, or is a slice of."""
    whole = device.whole
    return _budgets().get(whole) or _budgets().setdefault(whole, MemoryBudget(whole))


def set_memory_limit(limit: float | None, devices: Iterable[discovery.Name] | None = None) -> None:
    """Limit the memory that this process's models may take on each device.

    A step that does not fit within the limit is compiled to save memory or, failing that, raises a MemoryError.

    - `limit`: a number of bytes, or a float up to 1.0 for that fraction of the device. None lifts the limit.
    - `devices`: a list of devices or their names, by default every visible GPU and the CPU.

    ```pycon
    >>> mirrored.set_memory_limit(0.5, ["cpu"])
    >>> mirrored.set_memory_limit(None, ["cpu"])

    ```
    """
    chosen = discovery.list_devices() if devices is None else discovery.resolve(devices)
    for device in chosen:
        budget_of(device).limit = None if limit is None else _as_bytes(limit, device)


def _as_bytes(limit: object, device: Device) -> int:
    if isinstance(limit, Real) and not isinstance(limit, bool):
        value = float(limit)
        if 0 < value <= 1 and not isinstance(limit, Integral):
            return int(value * (device.memory_total or sys.maxsize))
        if value >= 1 and value.is_integer():
            return int(value)
    raise ValueError(f"`limit` must be a number of bytes, a fraction such as 0.5, or None, but got {limit!r}.")


def collect_deleted_models() -> None:
    """Run the garbage collector if models hold much memory.

    Layers refer to each other in cycles, and Python's collector does not know how much device memory they hold.
    """
    if sum(budget.used for budget in list(_budgets().values())) > _WORTH_COLLECTING:
        gc.collect()


def lift_limits() -> None:
    for budget in _budgets().values():
        budget.limit = None
