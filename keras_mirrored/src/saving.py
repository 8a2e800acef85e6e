"""Making Keras's saves atomic: Keras writes over the old file, so we write beside it and then rename."""

import shutil
import tempfile
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from mirrored.saving.atomic import replacing


def atomic(save: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Model.save` or `save_weights`. Remote paths, folders, shards and overwrite prompts are left to Keras."""

    @wraps(save)
    def method(self: Any, filepath: Any, overwrite: bool = True, *options: Any, **named: Any) -> None:
        path = Path(str(filepath))
        is_one_file = path.suffix in (".keras", ".h5", ".hdf5") and not any(options) and not named.get("max_shard_size")
        if not is_one_file or not path.parent.is_dir() or (path.exists() and not overwrite):
            save(self, filepath, overwrite, *options, **named)
            return
        # Save to a folder first: Keras picks the format by the file's name, and HDF5 cannot open our locked file.
        with replacing(path) as temporary, tempfile.TemporaryDirectory(dir=temporary.parent, prefix=".") as folder:
            save(self, Path(folder, path.name), overwrite, *options, **named)
            shutil.copyfile(Path(folder, path.name), temporary)

    return method
