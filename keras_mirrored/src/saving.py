"""Keras writes a model straight over its old file. Here it writes beside that, and only a whole file replaces it."""

import shutil
import tempfile
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from mirrored.saving.atomic import replacing


def atomic(save: Callable[..., None]) -> Callable[..., None]:
    """For `Model.save` and `save_weights`. Keras is left remote paths, folders, shards and asking the user."""

    @wraps(save)
    def method(self: Any, filepath: Any, overwrite: bool = True, *options: Any, **named: Any) -> None:
        path = Path(str(filepath))
        is_one_file = path.suffix in (".keras", ".h5", ".hdf5") and not any(options) and not named.get("max_shard_size")
        if not is_one_file or not path.parent.is_dir() or (path.exists() and not overwrite):
            save(self, filepath, overwrite, *options, **named)
            return
        # Keras goes by the file's name, and HDF5 would not open one that is locked, as the temporary file is.
        with replacing(path) as temporary, tempfile.TemporaryDirectory(dir=temporary.parent, prefix=".") as folder:
            save(self, Path(folder, path.name), overwrite, *options, **named)
            shutil.copyfile(Path(folder, path.name), temporary)

    return method
