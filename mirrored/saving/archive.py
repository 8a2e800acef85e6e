"""Keras 3's `.keras` format: a zip of a config, some metadata and a `.weights.h5`. Nothing is ever extracted."""

import io
import json
import os
import re
import stat
import struct
import tempfile
import time
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from mirrored.saving import extras, hdf5, keyed, vetting
from mirrored.saving.contents import FORMAT_VERSION, KERAS_VERSION, Config, Contents
from mirrored.saving.file_slice import FileSlice
from mirrored.saving.writer import writing

_CONFIG, _METADATA, _WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
_VOCABULARY = re.compile(r"assets/(.+)/vocabulary\.txt")
_GREATEST_EXPANSION, _HARMLESS_SIZE = 100, 1 << 24
_HEADER = struct.Struct("<4s22xHH")  # of a member: the signature, and the lengths of its name and extra field


def write(file: Any, contents: Contents) -> None:
    metadata = {
        "keras_version": KERAS_VERSION,
        "date_saved": time.strftime("%Y-%m-%d@%H:%M:%S"),
        "mirrored_format_version": FORMAT_VERSION,
    }
    config: Config = {"module": None, **(contents.model_config or {})}
    if contents.compile_config:
        config["compile_config"] = vetting.parse(json.dumps(contents.compile_config))
        if optimizer := config["compile_config"].get("optimizer"):
            optimizer.setdefault("module", "keras.optimizers")
    whole = FileSlice(file)
    with zipfile.ZipFile(whole, "w") as archive:
        archive.writestr(_METADATA, json.dumps(metadata))
        archive.writestr(_CONFIG, json.dumps(config))
        _write_weights(archive, whole, file, contents)
    whole.check()


def _write_weights(archive: zipfile.ZipFile, whole: FileSlice, file: Any, contents: Contents) -> None:
    """Write the HDF5 member in place, then list it in the zip's directory. HDF5 seeks, and `ZipFile.open` cannot."""
    member = zipfile.ZipInfo(_WEIGHTS, archive.getinfo(_CONFIG).date_time)
    member.header_offset, member.CRC, member.external_attr = archive.start_dir, 0, 0o600 << 16
    start = member.header_offset + len(member.FileHeader(zip64=True))
    window = FileSlice(file, start)
    with writing(window) as writer:
        keyed.write(writer, contents)
    with ThreadPoolExecutor(1) as pool:  # the checksum takes about as long as the disk
        checksum = pool.submit(window.crc32)
        if isinstance(file, io.FileIO):
            os.fsync(file.fileno())
        member.CRC = checksum.result()
    member.file_size = member.compress_size = window.size
    whole.seek(member.header_offset)
    whole.write(member.FileHeader(zip64=True))
    archive.filelist.append(member)
    archive.start_dir = start + window.size


@contextmanager
def read(file: Any, size: int) -> Iterator[Contents]:
    if not zipfile.is_zipfile(file):
        raise ValueError("it is cut off: the zip archive has no directory at its end.")
    with zipfile.ZipFile(file) as archive:
        _check_members(archive.infolist(), size)
        with _weights(archive, file, size) as window, hdf5.open_root(window) as root:
            extras.version(root)
            contents = keyed.read(root)
            config = vetting.parse(b"".join(_pieces(archive, _CONFIG)))
            contents.model_config, contents.compile_config = config, config.pop("compile_config", None) or {}
            if _METADATA in archive.namelist():
                contents.keras_version = vetting.parse(b"".join(_pieces(archive, _METADATA))).get("keras_version")
            contents.vocabularies = _vocabularies(archive, size)
            contents.idf_weights = _idf_weights(root) if contents.vocabularies else {}
            yield contents


def _vocabularies(archive: zipfile.ZipFile, size: int) -> dict[str, bytes]:
    names = {match[1]: name for name in archive.namelist() if (match := _VOCABULARY.fullmatch(name))}
    total = sum(archive.getinfo(name).file_size for name in names.values())
    if total > max(_GREATEST_EXPANSION * size, _HARMLESS_SIZE):
        raise ValueError(f"its vocabularies declare {total} bytes, in an archive of {size}.")
    return {keyed.standard_path(path): b"".join(_pieces(archive, name)) for path, name in names.items()}


def _idf_weights(root: hdf5.Group) -> dict[str, Any]:
    owners = (group for group in root.walk() if "vars" in group and hdf5.IDF_WEIGHTS in group.group("vars"))
    return {keyed.standard_path(group.path[1:]): group.dataset(f"vars/{hdf5.IDF_WEIGHTS}").numpy() for group in owners}


def _check_members(members: list[zipfile.ZipInfo], size: int) -> None:
    names = [member.orig_filename for member in members]
    if len(set(names)) < len(names):
        raise ValueError("two members of the archive have the same name.")
    if missing := {_CONFIG, _WEIGHTS} - set(names):
        raise ValueError(f"the archive lacks {' and '.join(sorted(missing))}.")
    for name, member in zip(names, members, strict=True):
        if name.startswith("/") or ".." in name.split("/") or any(sign in name for sign in "\\:\0"):
            raise ValueError(f"the member {name!r} does not have a plain relative name.")
        if stat.S_ISLNK(member.external_attr >> 16):
            raise ValueError(f"the member {name!r} is a link, which could lead out of the file.")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise ValueError(f"the member {name!r} is encrypted, or compressed in an unusual way.")
        if member.file_size > max(_GREATEST_EXPANSION * size, _HARMLESS_SIZE):
            raise ValueError(f"the member {name!r} declares {member.file_size} bytes, in an archive of {size}.")


def _pieces(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """Read a member in small pieces, so that `zipfile` never inflates much more than its declared size."""
    with archive.open(name) as member:
        yield from iter(lambda: member.read(1 << 20), b"")


@contextmanager
def _weights(archive: zipfile.ZipFile, file: Any, size: int) -> Iterator[FileSlice]:
    member = archive.getinfo(_WEIGHTS)
    if member.compress_type == zipfile.ZIP_STORED:
        signature, name, extra = _HEADER.unpack(FileSlice(file, 0, size).at(member.header_offset, _HEADER.size))
        start = member.header_offset + _HEADER.size + name + extra
        if signature != b"PK\x03\x04" or start + member.file_size > size:
            raise ValueError(f"the member {_WEIGHTS!r} is damaged.")
        window = FileSlice(file, start, member.file_size)
        if window.crc32() != member.CRC:
            raise ValueError(f"the member {_WEIGHTS!r} is damaged: its checksum (CRC-32) does not match.")
        yield window
        return
    with tempfile.TemporaryFile() as nameless:
        nameless.writelines(_pieces(archive, _WEIGHTS))
        nameless.flush()
        yield FileSlice(nameless, 0, nameless.tell())
