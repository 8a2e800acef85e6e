"""Checks on the two structures whose damage sends the HDF5 library into an endless loop."""

import os
import struct
from typing import Any

from mirrored.saving.window import Window

_GLOBAL_HEAP, _LOCAL_HEAP = b"GCOL\x01", b"HEAP\x00"
_END_OF_LIST = 1


class Checked:
    """A file for HDF5 to read, in which each heap is checked before the library sees it."""

    def __init__(self, window: Window) -> None:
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
        """Each has a 16-byte header. Number 0 is the free space, whose size counts its header too."""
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
