"""A byte range of an open file as a file of its own, so that HDF5 inside a zip is read and written in place."""

import io
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_PIECE = 1 << 20
_READERS = 4


class FileSlice(io.RawIOBase):
    """`size` bytes of the seekable `file`, from `start` on.

    HDF5 cannot recover from a failed write, and may crash the process later. So the first failure is hidden from it,
    and `check` raises it instead.
    """

    def __init__(self, file: Any, start: int = 0, size: int = 0) -> None:
        self._file, self._start, self.size = file, start, size
        self._position = 0
        self._parallel = isinstance(file, io.FileIO) and hasattr(os, "preadv")
        self._failure: BaseException | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        count = max(0, min(len(view), self.size - self._position))
        self.fill(view[:count], self._position)
        view[count:] = bytes(len(view) - count)
        self._position += count
        return count

    def fill(self, buffer: Any, offset: int) -> None:
        view = memoryview(buffer)
        if view and not 0 <= offset <= self.size - len(view):
            raise ValueError("it is cut off, or points beyond its end.")
        if len(view) < _READERS * _PIECE or not self._parallel:
            self._fill(view, offset)
            return
        share = -(-len(view) // _READERS)
        with ThreadPoolExecutor(_READERS) as pool:  # one core cannot fill fresh memory as fast as a disk reads
            list(pool.map(lambda at: self._fill(view[at : at + share], offset + at), range(0, len(view), share)))

    def _fill(self, view: memoryview, offset: int) -> None:
        while view:
            if self._parallel:
                count = os.preadv(self._file.fileno(), [view], self._start + offset)
            else:
                self._file.seek(self._start + offset)
                count = self._file.readinto(view)
            if not count:
                raise ValueError("it is cut off.")
            view, offset = view[count:], offset + count

    def at(self, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        self.fill(buffer, offset)
        return bytes(buffer)

    def pieces(self, offset: int, count: int) -> Iterator[memoryview]:
        """Yield `count` bytes from `offset` in pieces, which all reuse one small buffer."""
        buffer = memoryview(bytearray(min(count, _PIECE)))
        for done in range(0, count, _PIECE):
            self.fill(piece := buffer[: count - done], offset + done)
            yield piece

    def crc32(self) -> int:
        checksum = 0
        for piece in self.pieces(0, self.size):
            checksum = zlib.crc32(piece, checksum)
        return checksum

    def write(self, buffer: Any) -> int:
        rest = view = memoryview(buffer).cast("B")
        try:
            self._file.seek(self._start + self._position)
            while rest and not self._failure:
                rest = rest[self._file.write(rest) :]
        except BaseException as failure:
            self._failure = failure.with_traceback(None)  # its frames hold HDF5's buffer
        self._position += len(view)
        self.size = max(self.size, self._position)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        try:
            self._file.truncate(self._start + self.size)
        except OSError as failure:
            self._failure = self._failure or failure
        return self.size

    def check(self) -> None:
        if self._failure:
            raise self._failure
