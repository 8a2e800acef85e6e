"""Asking `fit` for backups."""

import os
from datetime import timedelta

from mirrored.callbacks.callback import Callback
from mirrored.callbacks.checkpoint import is_count


class BackupAndRestore(Callback):
    """Makes `fit` back up into `backup_dir`, and go on from a backup there as if it had never stopped.

    `save_freq` is "epoch", a number of steps, or a `datetime.timedelta`. SIGTERM and SIGUSR1 finish the step,
    back up and exit. `double_checkpoint` also keeps the backup before the latest, in case the disk damages that.
    `delete_checkpoint` removes the backup when `fit` ends.

    It has no hooks: `fit` backs up after every callback has had its turn, wherever this one is in the list.
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: str | int | timedelta = "epoch",
        double_checkpoint: bool = False,
        delete_checkpoint: bool = True,
    ) -> None:
        if not backup_dir:
            raise ValueError(f"`backup_dir` must name a folder, but got {backup_dir!r}.")
        is_duration = isinstance(save_freq, timedelta) and save_freq > timedelta()
        if not (save_freq == "epoch" or is_count(save_freq) or is_duration):
            raise ValueError(
                '`save_freq` must be "epoch", a number of steps or a `datetime.timedelta`, more than zero, '
                f"but got {save_freq!r}."
            )
        self.backup_dir, self.save_freq = os.fspath(backup_dir), save_freq
        self.double_checkpoint, self.delete_checkpoint = double_checkpoint, delete_checkpoint
