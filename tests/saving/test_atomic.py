import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import mirrored
from mirrored import Input, Sequential, layers, load_model
from mirrored.saving.atomic import replacing

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")

# Forks a saver for each line that it reads, which spares the test an interpreter's start for each kill.
SAVERS = """
import itertools, os, sys
import h5py, numpy as np, mirrored
model = mirrored.load_model(sys.argv[1])
for _ in sys.stdin:
    if pid := os.fork():
        os.waitpid(pid, 0)
        print("dead", flush=True)
        continue
    for value in itertools.count(1):
        model.set_weights([np.full(w.shape, value, "float32") for w in model.weights])
        model.save(sys.argv[1])
        if value == 1:
            print(os.getpid(), flush=True)
"""

FULL_DISK = """
import errno, resource, sys
import mirrored
model = mirrored.load_model(sys.argv[1])
for limit in (0, 300, 3000, 300_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        model.save(sys.argv[1])
    except OSError as error:
        print(error.errno == errno.EFBIG and sys.argv[1] in str(error))
"""


@pytest.fixture(params=["m.h5", "m.keras"])
def path(request, tmp_path):
    Sequential([Input((256,)), *(layers.Dense(256) for _ in range(4))]).save(tmp_path / request.param)
    return tmp_path / request.param


def start(script, path):
    root = Path(mirrored.__file__).parents[1]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script, str(path)], cwd=root, text=True, bufsize=1, **pipes)


def test_a_kill_leaves_a_whole_file_and_no_pile(path, rng):
    leftovers = []
    with start(SAVERS, path) as savers:
        for _ in range(10):
            savers.stdin.write("go\n")
            pid = int(savers.stdout.readline())
            time.sleep(rng.uniform(0.002, 0.04))
            os.kill(pid, 9)
            assert savers.stdout.readline() == "dead\n"
            model = load_model(path)
            assert len(np.unique(np.concatenate(model.get_weights(), axis=None))) == 1
            leftovers.append(len(list(path.parent.iterdir())) - 1)
    assert max(leftovers) == 1
    model.save(other := path.with_stem("other"))
    assert set(path.parent.iterdir()) == {path, other}


def test_a_full_disk_leaves_the_old_file_alone(path):
    before = path.read_bytes()
    with start(FULL_DISK, path) as process:
        assert process.stdout.read().split() == ["True"] * 4
    assert process.returncode == 0
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_save_in_progress_is_not_swept(tmp_path):
    with replacing(tmp_path / "a") as first:
        first.write_text("first")
        with replacing(tmp_path / "a") as second:
            second.write_text("second")
    assert (tmp_path / "a").read_text() == "first"


def test_another_machines_leftover_goes_only_when_it_is_old(tmp_path):
    fresh, old = (tmp_path / f".m.h5.{token}.elsewhere.mirrored-tmp" for token in "ab")
    fresh.touch()
    old.touch()
    os.utime(old, (0, 0))
    with replacing(tmp_path / "m.h5"):
        pass
    assert (fresh.exists(), old.exists()) == (True, False)


def test_links_and_permissions_are_kept(path):
    (link := path.with_stem("latest")).symlink_to(path)
    path.chmod(0o640)
    load_model(path).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
