"""The callback that turns on backups. `mirrored.training.recovery` does the work."""

import os
from datetime import timedelta

from mirrored.callbacks.callback import Callback
from mirrored.callbacks.checkpoint import is_count


class BackupAndRestore(Callback):
    """Backs up `fit` as it goes, so that running the script again resumes it as if it had never stopped.

    A backup holds the weights, the optimizer, the random state, the position in the data and the state of the built-in
    callbacks. On SIGTERM or SIGUSR1, as from a job scheduler, `fit` finishes its step, backs up and exits.

    - `backup_dir`: the folder for the backup. Give each experiment its own.
    - `save_freq`: "epoch", a number of steps, or a `datetime.timedelta`.
    - `double_checkpoint`: also keep the previous backup, in case the latest is damaged.
    - `delete_checkpoint`: remove the backup when `fit` finishes.

    Its place in the list of callbacks does not matter: `fit` backs up after all the others have run.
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
