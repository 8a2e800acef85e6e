"""Checks on the structures whose damage sends the HDF5 library into an endless loop or a huge allocation."""

import os
import struct
from collections.abc import Iterator
from typing import Any

from mirrored.saving.file_slice import FileSlice

_GLOBAL_HEAP, _LOCAL_HEAP = b"GCOL\x01", b"HEAP\x00"
_END_OF_LIST = 1
_ATTRIBUTE, _CONTINUATION = 12, 16  # kinds of message in an object's header
_VARIABLE_LENGTH = 9  # a class of type


class Checked:
    """A file for HDF5 to read, in which each heap is checked before the library sees it."""

    def __init__(self, window: FileSlice) -> None:
        self._window = window
        self.read, self.tell = window.read, window.tell

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._window.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._window.tell()
        count = self._window.readinto(buffer)
        signature = bytes(memoryview(buffer).cast("B")[:5])
        if signature == _GLOBAL_HEAP:
            self._check_objects(start)
        elif signature == _LOCAL_HEAP:
            self._check_free_list(start)
        return count

    def _number(self, offset: int) -> int:
        return struct.unpack("<Q", self._window.at(offset, 8))[0]

    def _check_objects(self, start: int) -> None:
        """Check a global heap. Objects have 16-byte headers. Number 0 is free space, whose size includes its own."""
        position, end = start + 16, start + self._number(start + 8)
        while position + 16 <= end:
            number, size = struct.unpack("<H6xQ", self._window.at(position, 16))
            step = 16 + (size + 7) // 8 * 8 if number else size
            if not 16 <= step <= end - position:
                raise ValueError("a heap of its strings is damaged.")
            position += step

    def _check_free_list(self, start: int) -> None:
        size, block, data = (self._number(start + offset) for offset in (8, 16, 24))
        seen = set()
        while block != _END_OF_LIST:
            if block in seen or block >= size or size > self._window.size:
                raise ValueError("a heap of its names is damaged.")
            seen.add(block)
            block = self._number(data + block)


def check_strings(window: FileSlice, header: int) -> None:
    """Refuse string attributes that declare more bytes than the file has. HDF5 would allocate them before reading."""
    for message in _attribute_messages(window, header):
        version, _, *sizes = struct.unpack_from("<BBHHH", message)
        name, kind, space = ((size + 7) // 8 * 8 for size in sizes) if version == 1 else sizes
        start = (9 if version == 3 else 8) + name
        if message[start] & 0x0F == _VARIABLE_LENGTH:
            items = range(start + kind + space, len(message) - 15, 16)
            if (declared := sum(struct.unpack_from("<I", message, item)[0] for item in items)) > window.size:
                raise ValueError(f"an attribute declares {declared} bytes of text, in a file of {window.size}.")


def _attribute_messages(window: FileSlice, header: int) -> Iterator[bytes]:
    """The attribute messages of a version 1 object header. Later versions have a checksum, which catches damage."""
    version, size = struct.unpack("<B7xI", window.at(header, 12))
    blocks, seen = [(header + 16, size)] if version == 1 else [], set()
    while blocks:
        position, size = blocks.pop()
        end = position + size
        while position + 8 <= end and position not in seen:
            seen.add(position)
            kind, size = struct.unpack("<HH", window.at(position, 4))
            if kind == _CONTINUATION:
                blocks.append(struct.unpack("<QQ", window.at(position + 8, 16)))
            elif kind == _ATTRIBUTE:
                yield window.at(position + 8, size)
            position += 8 + size
