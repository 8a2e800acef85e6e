"""What a back end does for a single device. Back ends lie above this package, so they announce themselves."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from mirrored.devices.device import Device


class Runtime(Protocol):
    def activated(self, device: "Device") -> AbstractContextManager[object]:
        """Makes the device and its stream current in this thread, for other libraries."""

    def stream(self, device: "Device") -> Any: ...

    def put(self, device: "Device", array: Any) -> Any: ...

    def copy(self, destination: Any, source: Any) -> None:
        """Between two like arrays, of which one at least is on a device of this kind."""

    def connect(self, first: "Device", second: "Device") -> str | None:
        """Turn on and try the peer path between two devices. Returns what is wrong with it, if anything."""

    def prepare_slices(self, device: "Device", count: int) -> None:
        """Raises if the device cannot be split that way."""

    def memory_free(self, device: "Device") -> int | None: ...

    def release_memory(self, device: "Device") -> None: ...

    def synchronize(self, device: "Device") -> None: ...


_loaders: dict[str, Callable[[], Runtime]] = {}


def register(kind: str, load: Callable[[], Runtime]) -> None:
    _loaders[kind] = load


def runtime_of(device: "Device") -> Runtime:
    return _loaders[device.kind]()
