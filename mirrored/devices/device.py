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
    """The devices that a model runs on, and the strategy's options for its replicas."""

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
        """The devices that models run on inside the block, one for each replica."""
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
    """The placement of the innermost scope, or None outside any."""
    scopes = _scopes.get()
    return scopes[-1][0] if scopes else None


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number, at least {least}, but got {value!r}.")


@dataclass(frozen=True)
class UserStream:
    """A CUDA stream that another library owns."""

    handle: int
    owner: object = field(compare=False)  # which keeps the handle valid


@dataclass(frozen=True, repr=False)
class Device(Scope):
    """The CPU, a GPU or a slice of a GPU. Get one from `list_devices` or `device`.

    Inside `with device:`, this thread's models run on it, and it is CuPy's current device and stream.

    - `kind`: "cpu" or "gpu".
    - `index`: CUDA's number for the card.
    - `uuid`, `model`: the card's UUID and product name.
    - `memory_total`: its memory in bytes.
    - `capability`: its compute capability, such as (9, 0).

    ```pycon
    >>> cpu = mirrored.device("cpu")
    >>> cpu.name, cpu.put([1, 2])
    ('cpu', array([1, 2]))

    ```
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
        """The name that `device` accepts: "cpu", "gpu:1", or "gpu:1/2of4" for the second of four slices."""
        part = f"/{self.part[0] + 1}of{self.part[1]}" if self.part else ""
        return "cpu" if self.kind == "cpu" else f"gpu:{self.index}{part}"

    @property
    def devices(self) -> tuple["Device", ...]:
        """A tuple of this device alone, so that a device can stand wherever a strategy can."""
        return (self,)

    @property
    def whole(self) -> "Device":
        """The whole card that this slice, or this device on a user's stream, belongs to."""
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
        """Split a GPU into `count` equal slices, which have their own multiprocessors and share its memory.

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
        """Copy `array` to this device, and wait for the copy. Returns a CuPy array on a GPU, or else a NumPy one."""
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
        """Copy between two arrays of one shape and dtype, at least one of which is on a device of this kind."""

    def connect(self, first: Device, second: Device) -> str | None:
        """Enable and test peer access between two devices. Returns what is wrong with it, if anything."""

    def prepare_slices(self, device: Device, count: int) -> None:
        """Raises if the device cannot be split that way."""

    def memory_free(self, device: Device) -> int | None: ...

    def release_memory(self, device: Device) -> None: ...

    def synchronize(self, device: Device) -> None: ...


_api_loaders: dict[str, Callable[[], DeviceApi]] = {}


def register(kind: str, load: Callable[[], DeviceApi]) -> None:
    """Name the function that imports the `DeviceApi` for this kind of device."""
    _api_loaders[kind] = load


def api_of(device: Device) -> DeviceApi:
    return _api_loaders[device.kind]()


def _host_bytes() -> int | None:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


CPU = Device("cpu", memory_total=_host_bytes())
