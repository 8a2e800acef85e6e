"""Atomic downloads: a file gets its name only once it is complete and checked, so processes can share a cache."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from mirrored.saving.atomic import replacing

_TIMEOUT_SECONDS = 30


def download(url: str, path: Path, check: Callable[[Path], object]) -> None:
    """Download `url` to `path`. `check` raises ValueError for a wrong file. Any other failure is an OSError."""
    from http.client import HTTPException  # these two are slow to import
    from urllib.request import urlopen

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        try:
            with urlopen(url, timeout=_TIMEOUT_SECONDS) as response, partial.open("wb") as stream:
                shutil.copyfileobj(response, stream)
                if (promised := response.headers.get("Content-Length", "")).isdigit() and stream.tell() < int(promised):
                    raise OSError(f"only {stream.tell()} of {promised} bytes came")
        except (OSError, HTTPException) as error:
            raise OSError(f"Could not download {url}: {error}.") from error
        check(partial)


def digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()
