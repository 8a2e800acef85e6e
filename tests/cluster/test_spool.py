"""Values that wait on disk for their first step."""

import errno
import gc
from unittest import mock

import numpy as np
import pytest

from mirrored.graph import dtypes
from mirrored.runtime import spool
from mirrored.runtime.storage import Storage


def spooled(value, parts=()):
    spool.spool(storage := Storage(value), value, parts)
    return storage


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool"])
def test_values_come_back_and_their_files_go(rng, dtype, monkeypatch):
    monkeypatch.setattr(spool, "_FILE_BYTES", 50_000)
    values = [value.T for value in rng.integers(0, 3, (4, 150, 130)).astype(dtypes.to_numpy(dtype))]
    first, second = spooled(values[0]), spooled(values[1], values[2:])
    assert first.deferred
    assert len(spool._files) > 1
    assert first.description == spooled(values[0].copy()).description != spooled(values[1]).description
    np.testing.assert_equal([second.parts(), second.get(), first.get()], [values[2:], values[1], values[0]])
    del second
    gc.collect()
    assert not spool._files


def test_with_a_full_disk_a_value_stays_in_ram(rng):
    with mock.patch.object(spool._File, "append", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        storage = spooled(value := rng.normal(size=5000))
    assert storage.get() is value
