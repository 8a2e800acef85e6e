"""Finding the samples in a folder that has a subfolder for each class."""

import os
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mirrored.graph.tensor import Array

# What archivers and operating systems leave among people's files, besides names that start with a dot.
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


class FileType(NamedTuple):
    """The files that a data set is made of, by their suffixes."""

    noun: str
    keras_suffixes: tuple[str, ...]
    more_suffixes: tuple[str, ...] = ()  # which we read, though Keras skips them
    unread_suffixes: tuple[str, ...] = ()  # which look like samples, so skipping them gets a warning

    @property
    def suffixes(self) -> tuple[str, ...]:
        return self.keras_suffixes + self.more_suffixes


class Listing(NamedTuple):
    paths: list[str]
    labels: Array | None
    class_names: list[str] | None


def list_samples(
    directory: str | os.PathLike[str],
    file_type: FileType,
    labels: Any,
    class_names: Sequence[str] | None,
    follow_links: bool,
) -> Listing:
    """The files in Keras's order, with their labels."""
    root = Path(directory).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"`directory` must be a folder, but {root} is not one.")
    is_inferred, wanted = isinstance(labels, str), [] if class_names is None else list(map(str, class_names))
    if (is_inferred and labels != "inferred") or (wanted and not is_inferred):
        raise ValueError('`labels` must be "inferred", None or a list of classes. Only the first takes `class_names`.')
    folders = _class_folders(root, wanted) if is_inferred else [root]
    files = [_files_in(folder, follow_links) for folder in folders]
    groups = [_ending_in(file_type.suffixes, group) for group in files]
    paths = [path for group in groups for path in group]
    if not paths:
        where = f"the subfolders of {root}" if is_inferred else root
        raise ValueError(f"There are no {', '.join(file_type.suffixes)} files in {where}. Check it, and `labels`.")
    unread = [path for group in files for path in _ending_in(file_type.unread_suffixes, group)]
    _warn_of_files(unread, f"only {', '.join(file_type.suffixes)} are read")
    if not is_inferred:
        return Listing(paths, None, None) if labels is None else _with_labels(paths, labels, file_type, root)
    loose = sorted(str(path) for path in root.iterdir() if path.is_file() and _is_visible(path.name))
    _warn_of_files(_ending_in(file_type.suffixes, loose), "they are in no class's folder")
    if empty := [str(folder) for folder, group in zip(folders, groups, strict=True) if not group]:
        message = f"Classes with no {file_type.noun} still get a label: {', '.join(empty)}."
        warnings.warn(f"{message} To leave them out, pass `class_names`.", stacklevel=3)
    numbers = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    return Listing(paths, numbers, wanted or [folder.name for folder in folders])


def _class_folders(root: Path, wanted: list[str]) -> list[Path]:
    names = sorted(path.name for path in root.iterdir() if path.is_dir() and _is_visible(path.name))
    if len(set(wanted)) < len(wanted):
        raise ValueError(f"`class_names` must all differ, but got {wanted}.")
    spellings = {_composed(name): name for name in names}
    chosen = [name if name in names else spellings.get(_composed(name), name) for name in wanted]
    if missing := set(chosen) - set(names):
        raise ValueError(f"`class_names` has {sorted(missing)}, but the folders in {root} are {names}.")
    return [root / name for name in chosen or names]


def _composed(name: str) -> str:
    """Normalize a name to NFC, since macOS may store an accented letter as two characters."""
    return unicodedata.normalize("NFC", name)


def _with_labels(paths: list[str], labels: Any, file_type: FileType, root: Path) -> Listing:
    read_by_keras = _ending_in(file_type.keras_suffixes, paths)
    if len(labels) == len(read_by_keras) > 0:
        _warn_of_files(_ending_in(file_type.more_suffixes, paths), "`labels` has entries only for the others")
        paths = read_by_keras
    if len(labels) != len(paths):
        raise ValueError(f"`labels` has {len(labels)} entries, but there are {len(paths)} {file_type.noun} in {root}.")
    return Listing(paths, np.asarray(labels), [str(label) for label in np.unique(labels)])


def _files_in(folder: Path, follow_links: bool) -> list[str]:
    walk = sorted(_walk(folder, follow_links))
    return [os.path.join(at, name) for at, names in walk for name in sorted(names) if _is_visible(name)]


def _walk(folder: Path, follow_links: bool) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its files. A folder that cannot be listed raises, or its samples would go missing unseen."""
    for at, subfolders, names in os.walk(folder, onerror=_raise, followlinks=follow_links):
        subfolders[:] = [name for name in subfolders if _is_visible(name) and not _is_loop(Path(at, name))]
        yield at, names


def _is_loop(folder: Path) -> bool:
    """Whether it is a link to a folder that holds it, which would give the same files again and again."""
    return folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents))


def _raise(error: OSError) -> NoReturn:
    raise error


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def _ending_in(suffixes: tuple[str, ...], paths: list[str]) -> list[str]:
    return [path for path in paths if path.lower().endswith(suffixes)]


def _warn_of_files(paths: list[str], reason: str) -> None:
    if paths:
        warnings.warn(f"Leaving out {len(paths)} file(s), such as {paths[0]}: {reason}.", stacklevel=4)
