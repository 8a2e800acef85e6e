"""Devices, and the scopes that choose among them."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple, Protocol, Self

from mirrored.cluster.process_group import ALONE, ProcessGroup
from mirrored.devices.interconnect import Topology


class Placement(NamedTuple):
    """Where a model runs, and how its replicas exchange."""

    devices: tuple["Device", ...]
    all_reduce: str = "auto"
    gradient_dtype: str | None = None
    sync_batch_norm: bool = True
    group: ProcessGroup = ALONE
    topology: Topology | None = None  # of all the workers, if there are several
    shard_weights: bool | str = "auto"
    recompute: bool | str = "auto"
    batch_split: str | tuple[float, ...] = "auto"


# The scopes that this thread is inside, innermost last, each with what its end must undo.
_scopes: ContextVar[tuple[tuple[Placement, ExitStack], ...]] = ContextVar("scopes", default=())


class Scope:
    """A `with` block inside which models run on `devices`."""

    @property
    def devices(self) -> tuple["Device", ...]:
        raise NotImplementedError

    @property
    def _placement(self) -> Placement:
        return Placement(self.devices)

    def _activated(self) -> AbstractContextManager[object]:
        return nullcontext()

    def __enter__(self) -> Self:
        undo = ExitStack()
        undo.enter_context(self._activated())
        _scopes.set((*_scopes.get(), (self._placement, undo)))
        return self

    def __exit__(self, *exception: object) -> None:
        *outer, (_, undo) = _scopes.get()
        _scopes.set(tuple(outer))
        undo.close()


def placement_in_force() -> Placement | None:
    """That of the innermost scope, if there is one."""
    scopes = _scopes.get()
    return scopes[-1][0] if scopes else None


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number, at least {least}, but got {value!r}.")


@dataclass(frozen=True)
class UserStream:
    handle: int
    owner: object = field(compare=False)  # which keeps the handle valid


@dataclass(frozen=True, repr=False)
class Device(Scope):
    """The CPU, a GPU or a slice of one. Get one from `list_devices` or `device`.

    Inside `with device:`, this thread's models run on it, and it is CuPy's current device and stream.
    """

    kind: str
    index: int = 0  # CUDA's number for the card
    uuid: str | None = None
    model: str = field(default="", compare=False)
    memory_total: int | None = field(default=None, compare=False)
    capability: tuple[int, int] = field(default=(0, 0), compare=False)
    part: tuple[int, int] | None = None  # which slice, from 0, and of how many
    user_stream: UserStream | None = None

    @property
    def name(self) -> str:
        part = f"/{self.part[0] + 1}of{self.part[1]}" if self.part else ""
        return "cpu" if self.kind == "cpu" else f"gpu:{self.index}{part}"

    @property
    def devices(self) -> tuple["Device", ...]:
        return (self,)

    @property
    def whole(self) -> "Device":
        """The card itself, of a slice or of a device on the user's stream."""
        return replace(self, part=None, user_stream=None) if self.part or self.user_stream else self

    @property
    def memory_free(self) -> int | None:
        """Bytes that no process has taken, or None if the system does not say. This creates no context."""
        return api_of(self).memory_free(self)

    @property
    def stream(self) -> Any:
        """The CuPy stream that is current inside `with device:`. The CPU has none."""
        return api_of(self).stream(self)

    def split(self, count: int) -> list["Device"]:
        """Equal slices of a card, which have their own processors and share its memory.

        The CPU gives itself `count` times, so that a script runs with or without a card.
        """
        check_count("count", count)
        if self.part:
            raise ValueError(f"{self.name} is a slice already. Split {self.whole.name} into more parts instead.")
        api_of(self).prepare_slices(self.whole, int(count))
        if count == 1 or self.kind == "cpu":
            return [self] * count
        return [replace(self.whole, part=(number, int(count))) for number in range(count)]

    def put(self, array: Any) -> Any:
        """A finished copy on this device: a CuPy array on a GPU, a NumPy array on the CPU."""
        return api_of(self).put(self, array)

    def synchronize(self) -> None:
        """Wait for all the work that this process has given the device."""
        api_of(self).synchronize(self)

    def _activated(self) -> AbstractContextManager[object]:
        return api_of(self).activated(self)

    def __repr__(self) -> str:
        return f"<Device {self.name} {self.model}>" if self.model else f"<Device {self.name}>"


class DeviceApi(Protocol):
    """What a back end does for a single device. Back ends lie above this package, so they `register` theirs."""

    def activated(self, device: Device) -> AbstractContextManager[object]:
        """Makes the device and its stream current in this thread, for other libraries."""

    def stream(self, device: Device) -> Any: ...

    def put(self, device: Device, array: Any) -> Any: ...

    def copy(self, destination: Any, source: Any) -> None:
        """Between two like arrays, of which one at least is on a device of this kind."""

    def connect(self, first: Device, second: Device) -> str | None:
        """Turn on and try the peer path between two devices. Returns what is wrong with it, if anything."""

    def prepare_slices(self, device: Device, count: int) -> None:
        """Raises if the device cannot be split that way."""

    def memory_free(self, device: Device) -> int | None: ...

    def release_memory(self, device: Device) -> None: ...

    def synchronize(self, device: Device) -> None: ...


_api_loaders: dict[str, Callable[[], DeviceApi]] = {}


def register(kind: str, load: Callable[[], DeviceApi]) -> None:
    _api_loaders[kind] = load


def api_of(device: Device) -> DeviceApi:
    return _api_loaders[device.kind]()


def _host_bytes() -> int | None:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


CPU = Device("cpu", memory_total=_host_bytes())
