"""The archive format that CIFAR-10 and CIFAR-100 share."""

import pickle
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from mirrored.datasets.sources import checked_file
from mirrored.graph.tensor import Array

Part = dict[bytes, Any]


def read(name: str, sha256: str, members: Sequence[str]) -> list[Part]:
    """These members of the archive, in this order."""
    import tarfile

    parts = {}
    with tarfile.open(checked_file(name, sha256)) as archive:
        for member in archive:
            if (base := PurePosixPath(member.name).name) in members and (stream := archive.extractfile(member)):
                parts[base] = pickle.load(stream, encoding="bytes")  # safe, because the hash has been checked
    return [parts[base] for base in members]


def samples(parts: list[Part], label_key: str, label_dtype: str) -> tuple[Array, Array]:
    planes = np.concatenate([part[b"data"] for part in parts]).reshape(-1, 3, 32, 32)
    labels = np.concatenate([part[label_key.encode()] for part in parts])
    return np.ascontiguousarray(planes.transpose(0, 2, 3, 1)), labels.astype(label_dtype)[:, None]
