"""Backups in a cluster, where only the chief needs access to the folder."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mirrored.callbacks import BackupAndRestore
from mirrored.cluster.process_group import ProcessGroup
from mirrored.training.recovery.backups import Backup, States
from mirrored.variables import Variable

_PIECE_BYTES = 64 << 20


def chiefs_options(own: list[BackupAndRestore], group: ProcessGroup) -> list[BackupAndRestore]:
    """Give every worker the chief's `BackupAndRestore`, since a script may pass the callback to the chief alone."""
    arguments = [(each.backup_dir, each.save_freq, each.double_checkpoint, each.delete_checkpoint) for each in own]
    return [BackupAndRestore(*each) for each in group.from_chief("planning the backups", lambda: arguments)]


class SharedBackup(Backup):
    """The chief reads and writes the folder. The other workers restore from a temporary copy that it broadcasts."""

    def __init__(self, options: BackupAndRestore, group: ProcessGroup) -> None:
        self._group = group
        if group.is_chief:
            super().__init__(options)
        self._folder, self.path = group.from_chief("opening the backup", lambda: (self._folder, self.path))

    def read_record(self) -> dict[str, Any] | None:
        return self._group.from_chief("reading the backup", super().read_record)

    def later_records(self) -> Iterator[dict[str, Any]]:
        return super().later_records() if self._group.is_chief else iter(())

    def restore(self, model: Any, sums: list[Variable]) -> States:
        size = self._group.from_chief("restoring the backup", lambda: self._sound.stat().st_size)
        if self._group.is_chief:
            self._pass_on(size)
            return super().restore(model, sums)
        with TemporaryDirectory(prefix="mirrored-") as folder:
            self._sound = Path(folder, self.path.name)
            self._pass_on(size)
            return super().restore(model, sums)

    def _pass_on(self, size: int) -> None:
        transport, is_chief = self._group.transport, self._group.is_chief
        with transport.committed(), self._sound.open("rb" if is_chief else "wb") as file:
            for start in range(0, size, _PIECE_BYTES):
                count = min(_PIECE_BYTES, size - start)
                piece = np.fromfile(file, np.uint8, count) if is_chief else np.empty(count, np.uint8)
                transport.broadcast(piece)
                if not is_chief:
                    file.write(piece.data)

    def write(self, model: Any, record: dict[str, Any], states: States, sums: list[Variable]) -> None:
        if self._group.is_chief:
            super().write(model, record, states, sums)

    def finish(self) -> None:
        if self._group.is_chief:
            super().finish()
