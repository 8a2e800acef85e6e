"""Logs as a table in a file."""

import os
from pathlib import Path
from typing import Any

from mirrored.callbacks.callback import Callback
from mirrored.callbacks.csv_table import CsvTable
from mirrored.saving.atomic import replacing


class CSVLogger(Callback):
    """Writes each epoch's logs as a row of a CSV file.

    - `filename`: the file to write.
    - `separator`: the character between columns.
    - `append`: continue an existing file in place of replacing it. Values go to its columns by name.

    The columns are the epoch, then the logs in the order of their names. A missing value is written as NA, and a log
    that appears later gets a new last column. Text that a spreadsheet would run as a formula gets a ' in front.
    """

    def __init__(self, filename: str | os.PathLike[str], separator: str = ",", append: bool = False) -> None:
        if len(separator) != 1:
            raise ValueError(f"`separator` must be one character, but got {separator!r}.")
        self.filename, self.sep, self.append = os.fspath(filename), separator, append
        self.keys: list[str] | None = None
        self._outdated = False  # whether the file still holds an earlier run's rows

    def on_train_begin(self, logs: Any = None) -> None:
        # A bad path or table fails now. Old rows stay until the first new one, as this run may resume them.
        if self._is_chief:
            open(self.filename, "a").close()
            if self.append:
                CsvTable(self.filename, self.sep).header()
        self.keys, self._outdated = None, self._is_chief and not self.append

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs = logs or {}
        if self.keys is None:
            self.keys = sorted(logs)
            if not any(key.startswith("val_") for key in logs):  # validation may come in a later epoch
                self.keys += [f"val_{key}" for key in self.keys]
        self.keys += sorted(logs.keys() - self.keys)
        if not self._is_chief:
            return
        table = CsvTable(self.filename, self.sep)
        header = [] if self._outdated else table.header()
        table.add_row(header or table.start(self.keys, keep_text=not self._outdated), epoch, logs)
        self._outdated = False

    def on_train_end(self, logs: Any = None) -> None:
        if self._outdated:
            os.truncate(self.filename, 0)

    def _get_state(self) -> dict[str, Any]:
        """Save the whole table, since an earlier `fit` may overwrite the file when the script is run again."""
        path = Path(self.filename)
        text = path.read_bytes().decode("latin-1") if path.is_file() and not self._outdated else ""
        return {"keys": self.keys and list(self.keys), "text": text}

    def _set_state(self, state: dict[str, Any]) -> None:
        """Restore the table. Rows that were written after the backup are dropped, since their epochs will run again."""
        self.keys, self._outdated = state["keys"] and list(state["keys"]), False
        if self._is_chief and (path := Path(self.filename)).is_file():
            with replacing(path) as temporary:
                temporary.write_bytes(state["text"].encode("latin-1"))
