"""The file that `CSVLogger` writes. Another run may have started it, and someone may have edited it since."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mirrored.saving.atomic import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_EPOCH, _MISSING = "epoch", "NA"
_OTHER_HEADER = re.compile(r'"?epoch"?\W')


@dataclass(frozen=True)
class CsvTable:
    """A table whose header is its first row with a column "epoch". Values find their columns by name."""

    path: str
    separator: str

    def start(self, names: Iterable[str], keep_text: bool) -> list[str]:
        """Write and return a header with these columns: after the file's text if `keep_text`, or else in its place."""
        header = [_EPOCH, *map(_cell, names)]
        if keep_text and any(cell.strip() for row in self._rows() for cell in row):
            self._append(header)
        else:
            self._write(self.path, "w", [header])
        return header

    def header(self) -> list[str]:
        """The column names, or an empty list if the file is blank or has only notes."""
        other = ""
        for row in self._rows():
            if _is_header(row):
                return row
            if not other and _OTHER_HEADER.match(line := self.separator.join(row).strip()):
                other = line
        if other:
            raise ValueError(
                f"CSVLogger cannot append to {self.path}: with `separator={self.separator!r}` it has no column "
                f"{_EPOCH!r}, but the header {other[:60]!r}. Pass the file's own separator, or name another file."
            )
        return []

    def add_row(self, header: list[str], epoch: int, logs: Mapping[str, Any]) -> None:
        """Append a row to the table that has this header, with a new column for each log that has none."""
        cells = {_cell(name).strip(): _cell(logs[name]) for name in sorted(logs)}
        names = [name.strip() for name in header]
        position = names.index(_EPOCH)
        del names[position]  # a log may be called "epoch" too
        if new := [name for name in cells if name not in names]:
            names += self._add_columns(new)
        row = [cells.get(name, _MISSING) for name in names]
        row.insert(position, epoch)
        self._append(row)

    def _append(self, row: list[Any]) -> None:
        self._write(self.path, "a", [[], row] if self._ends_in_mid_line() else [row])

    def _add_columns(self, names: list[str]) -> list[str]:
        """Rewrite the file with these columns on the right. Returns all that its header has gained."""
        rows = list(filter(None, self._rows()))
        start = next(number for number, row in enumerate(rows) if _is_header(row))
        header, body = rows[start], rows[start + 1 :]
        added = [""] * (max(map(len, rows[start:])) - len(header)) + names  # surplus cells must not get a name
        header += added
        for row in body:
            row += [_MISSING] * (len(header) - len(row))
        with replacing(Path(self.path)) as temporary:
            self._write(temporary, "w", rows)
        return added

    def _rows(self) -> Iterator[list[str]]:
        if not os.path.getsize(self.path):  # it may be a terminal or a pipe, which cannot be read back
            return
        try:
            with open(self.path, newline="", encoding="utf-8-sig") as file:
                yield from csv.reader(file, delimiter=self.separator)
        except (UnicodeError, csv.Error) as error:
            raise ValueError(f"CSVLogger cannot read {self.path} as CSV in UTF-8: {error}.") from error

    def _ends_in_mid_line(self) -> bool:
        if not (size := os.path.getsize(self.path)):
            return False
        with open(self.path, "rb") as file:
            file.seek(size - 1)
            return file.read(1) not in b"\r\n"

    def _write(self, path: str | Path, mode: str, rows: list[list[Any]]) -> None:
        with open(path, mode, newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=self.separator).writerows(rows)


def _is_header(row: list[str]) -> bool:
    return _EPOCH in map(str.strip, row)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
    array = np.asarray(value)
    return f'"[{", ".join(map(str, array))}]"' if array.ndim else array[()]
