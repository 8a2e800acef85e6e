"""Records which layer attributes a trace reads, since its compiled program is valid only until one changes."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mirrored.layers.context import setting


@dataclass
class Reads:
    """The attributes of one object that were used."""

    owner: weakref.ref[Any]
    names: set[str] = field(default_factory=set)
    overwritten: set[str] = field(default_factory=set)  # scratch state, such as a counter or the last scores


Record = dict[int, Reads]  # by the id of the owner

_record: ContextVar[Record | None] = ContextVar("attribute_reads", default=None)


@contextmanager
def recording_reads(record: Record | None) -> Iterator[None]:
    """Inside, uses of attributes are added to `record`. None turns that off."""
    with setting(_record, record):
        yield


def _reads_of(owner: object, record: Record) -> Reads:
    reads = record.get(id(owner))
    if reads is None or reads.owner() is not owner:
        reads = record[id(owner)] = Reads(weakref.ref(owner))
    return reads


class Observed:
    """An object whose attributes `recording_reads` sees."""

    if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists

        def __getattribute__(self, name):
            if (record := _record.get()) is not None:
                reads = record.get(id(self))
                (reads if reads and reads.owner() is self else _reads_of(self, record)).names.add(name)
            return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if (record := _record.get()) is not None and vars(self).get(name) is not None:
            _reads_of(self, record).overwritten.add(name)
        super().__setattr__(name, value)
