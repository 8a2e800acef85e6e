"""How backup_1.weights.h5 was made, with backup format 1: python -m tests.saving.files.make_backup_1"""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from mirrored.callbacks import BackupAndRestore
from tests.training.resumable import run
from tests.training.test_resuming import Crash, CrashError

with tempfile.TemporaryDirectory() as folder:
    with suppress(CrashError):
        run(folder, BackupAndRestore(folder, 7), Crash(8))
    shutil.copy(Path(folder, "latest.weights.h5"), Path(__file__).with_name("backup_1.weights.h5"))
