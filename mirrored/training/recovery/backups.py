"""A fit's backup on disk."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mirrored.callbacks import BackupAndRestore
from mirrored.saving.atomic import sweep
from mirrored.saving.state import read_extra, read_state, write_state
from mirrored.variables import Variable

FORMAT_VERSION = 1
States = Mapping[str, dict[str, Any]]  # what callbacks remember; each value is ready for JSON, or is a list of arrays

_NAME = re.compile(r"latest\.(\d+)\.weights\.h5(\.bkp)?")
_finished: Counter[Path] = Counter()  # for each folder, the number of fits that this process has completed


class Backup:
    """One fit's backup file. Fits that share a folder are numbered in the order that the process runs them.

    So when a script is run again, its first fit neither loads nor overwrites the backup of its second.
    """

    def __init__(self, options: BackupAndRestore) -> None:
        self._options, self._folder = options, Path(options.backup_dir).resolve()
        self._folder.mkdir(parents=True, exist_ok=True)  # a bad path fails now
        self._number = _finished[self._folder] + 1
        self.path = self._folder / ("latest.weights.h5" if self._number == 1 else f"latest.{self._number}.weights.h5")
        self._spare = self.path.with_name(f"{self.path.name}.bkp")
        self._sound = self.path  # the newest file that can be read

    def read_record(self) -> dict[str, Any] | None:
        """What `write` was given as `record`, with the states that hold no arrays. None if there is no backup."""
        if self.path.exists():
            try:
                return self._record(self.path)
            except ValueError as error:
                if not self._spare.exists():
                    raise self.refusal(error) from error
                warnings.warn(f"{error} Trying the backup before it.", stacklevel=2)
        if not self._spare.exists():
            return None
        self._sound = self._spare
        return self._record(self._spare)

    def later_records(self) -> Iterator[dict[str, Any]]:
        """The records of this folder's backups from later fits of the script."""
        for path in self._folder.iterdir():
            if (match := _NAME.fullmatch(path.name)) and int(match[1]) > self._number:
                with suppress(ValueError):  # that fit will report it
                    yield self._record(path)

    def _record(self, path: Path) -> dict[str, Any]:
        record = read_extra(path)
        if (found := record.get("version") if isinstance(record, dict) else None) != FORMAT_VERSION:
            raise ValueError(f"{path} has backup format {found}, but only {FORMAT_VERSION} is known. Upgrade mirrored.")
        return record

    def restore(self, model: Any, sums: list[Variable]) -> States:
        try:
            record, arrays = read_state(self._sound, model, sums)
        except ValueError as error:
            raise self.refusal(error) from error
        states: States = record["states"]
        for owner, name, count in record["lists"]:
            states[owner][name] = [arrays[f"{owner}/{name}/{index}"] for index in range(count)]
        return states

    def write(self, model: Any, record: dict[str, Any], states: States, sums: list[Variable]) -> None:
        plain, lists, arrays = {owner: dict(state) for owner, state in states.items()}, [], {}
        for owner, state in states.items():
            for name, value in state.items():
                if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
                    lists.append((owner, name, len(plain[owner].pop(name))))
                    arrays.update({f"{owner}/{name}/{index}": array for index, array in enumerate(value)})
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._options.double_checkpoint and self._sound.exists():
            self._sound.replace(self._spare)
        extra = {"version": FORMAT_VERSION, **record, "states": plain, "lists": lists}
        write_state(self.path, model, extra, arrays, sums)
        self._sound = self.path

    def finish(self) -> None:
        """Count this fit as finished, and delete its backup if asked to. Other files in the folder stay."""
        _finished[self._folder] += 1
        if self._options.delete_checkpoint:
            self._spare.unlink(missing_ok=True)
            self.path.unlink(missing_ok=True)
            sweep(self._folder)
            with suppress(OSError):
                self._folder.rmdir()

    def refusal(self, cause: object) -> ValueError:
        return ValueError(
            f"The backup in {self._folder} cannot be resumed, and is left as it is. {cause} "
            "To start afresh, delete it or choose another `backup_dir`."
        )
