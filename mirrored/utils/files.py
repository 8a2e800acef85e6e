"""Downloading files once."""

import os
import shutil
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from mirrored import cache
from mirrored.saving.downloads import digest, download

_Path = str | os.PathLike[str]


def get_file(
    fname: _Path | None = None,
    origin: str | None = None,
    untar: bool = False,
    md5_hash: str | None = None,
    file_hash: str | None = None,
    cache_subdir: _Path = "datasets",
    hash_algorithm: str = "auto",
    extract: bool = False,
    archive_format: str | None = "auto",
    cache_dir: _Path | None = None,
    force_download: bool = False,
) -> str:
    """Download a file unless it is cached already, and return its path.

    - `fname`: the file's name in the cache, by default the last part of the URL.
    - `origin`: the URL.
    - `file_hash`: the expected SHA-256 or MD5, in hex. A cached copy that differs is downloaded again, and a download
      that differs raises. `md5_hash` is its older name.
    - `hash_algorithm`: "sha256", "md5", or "auto" to tell from the hash's length.
    - `extract`: unpack a tar or zip archive, and return the path of the folder. `untar` is the older option for tar.
    - `archive_format`: "tar", "zip", "auto", or None to unpack nothing.
    - `cache_dir`, `cache_subdir`: the file goes in `cache_dir/cache_subdir`. The default is mirrored's cache.
    - `force_download`: download even if there is a cached copy.

    A download that fails leaves no partial file.
    """
    if not origin:
        raise ValueError("`origin` must be the URL of the file. Call `get_file(origin=url)`.")
    if hash_algorithm not in ("auto", "sha256", "md5"):
        raise ValueError(f'`hash_algorithm` must be "auto", "sha256" or "md5", but got {hash_algorithm!r}.')
    if archive_format not in ("auto", "tar", "zip", None):
        raise ValueError(f'`archive_format` must be "auto", "tar", "zip" or None, but got {archive_format!r}.')
    wanted = (file_hash or md5_hash or "").lower()
    algorithm = hash_algorithm if hash_algorithm != "auto" else "md5" if len(wanted) == 32 else "sha256"
    home = cache.folder(os.fspath(cache_subdir)) if cache_dir is None else Path(cache_dir, cache_subdir).expanduser()
    path, folder = _places(home, fname, origin, extract or untar)
    if cache_dir is None:
        path, folder = cache.place_for(path), folder and cache.place_for(folder)

    def check(file: Path) -> None:
        if wanted and (found := digest(file, algorithm)) != wanted:
            raise ValueError(f"The {algorithm} of {origin} is {found}, but `file_hash` is {wanted}. Check them both.")

    fresh = force_download or not path.is_file() or bool(wanted and digest(path, algorithm) != wanted)
    if fresh:
        download(origin, path, check)
    if folder and archive_format and (fresh or not folder.is_dir()):
        _unpack(path, folder, "tar" if untar else archive_format, replace=fresh)
    return str(folder or path)


def _places(home: Path, fname: _Path | None, origin: str, unpacks: bool) -> tuple[Path, Path | None]:
    """The path of the download, and that of the folder to unpack it in, if any. They are named as in Keras."""
    name = os.fspath(fname) if fname else urlsplit(origin).path.rpartition("/")[2]
    if name in ("", "..") or Path(name).name != name:
        raise ValueError(f"`fname` must be the bare name of a file, but is {name!r}. Choose its folder by `cache_dir`.")
    if not unpacks:
        return home / name, None
    if fname and "." in name:
        return home / name, home / f"{name.partition('.')[0]}_extracted"
    return home / f"{name}_archive", home / name


def _unpack(archive: Path, folder: Path, kind: str, replace: bool) -> None:
    import tarfile
    import zipfile

    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".unpacking-") as scratch:
        contents = Path(scratch, "new")
        contents.mkdir()
        try:
            if kind == "zip" or (kind == "auto" and not tarfile.is_tarfile(archive)):
                with zipfile.ZipFile(archive) as zipped:
                    zipped.extractall(contents)  # which keeps every name inside
            else:
                shutil.unpack_archive(archive, contents, "tar", filter="data")
        except (tarfile.TarError, zipfile.BadZipFile, shutil.ReadError, EOFError) as error:
            raise ValueError(f"Cannot unpack {archive} as a tar or zip file: {error}.") from error
        try:
            if replace and folder.exists():
                folder.rename(Path(scratch, "old"))
            contents.rename(folder)
        except OSError:
            if not folder.is_dir():  # or else another process has just done the same
                raise
