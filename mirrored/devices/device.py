"""Devices, and the scopes that choose among them."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self

# The scopes that this thread is inside, innermost last.
_scopes: ContextVar[tuple[tuple["Device", ...], ...]] = ContextVar("scopes", default=())


class Scope:
    """A `with` block inside which models run on `devices`."""

    @property
    def devices(self) -> tuple["Device", ...]:
        raise NotImplementedError

    def __enter__(self) -> Self:
        _scopes.set((*_scopes.get(), self.devices))
        return self

    def __exit__(self, *exception: object) -> None:
        _scopes.set(_scopes.get()[:-1])


def devices_in_force() -> tuple["Device", ...] | None:
    """Those of the innermost scope, if there is one."""
    scopes = _scopes.get()
    return scopes[-1] if scopes else None


@dataclass(frozen=True, repr=False)
class Device(Scope):
    """The CPU or one GPU. Get one from `list_devices` or `device`."""

    kind: str
    index: int = 0  # CUDA's number for the card
    uuid: str | None = None
    model: str = field(default="", compare=False)
    memory_total: int | None = field(default=None, compare=False)
    capability: tuple[int, int] = field(default=(0, 0), compare=False)

    @property
    def name(self) -> str:
        return "cpu" if self.kind == "cpu" else f"gpu:{self.index}"

    @property
    def devices(self) -> tuple["Device", ...]:
        return (self,)

    def __repr__(self) -> str:
        return f"<Device {self.name} {self.model}>" if self.model else f"<Device {self.name}>"


CPU = Device("cpu")
