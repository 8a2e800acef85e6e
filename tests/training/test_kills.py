import pickle
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import pytest

from mirrored.distribute.strategy import MirroredStrategy
from mirrored.saving.state import read_extra
from tests.helpers import replicas
from tests.training.resumable import EPOCHS, STEPS, run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")


def allow(process, steps):
    print("\n" * steps, end="", file=process.stdin, flush=True)


@contextmanager
def job(folder, backend, every, steps=0):
    """The script, waiting for a line of input after that many steps."""
    device = replicas(backend).devices[0].name
    command = [sys.executable, "-m", "tests.training.resumable", str(folder), device, str(every)]
    with Popen(command, cwd=Path(__file__).parents[2], stdin=PIPE, stdout=PIPE, text=True) as process:
        try:
            allow(process, steps - 1)
            assert [process.stdout.readline() for _ in range(steps)] == ["step\n"] * steps
            yield process
        finally:
            process.kill()


def finish_and_compare(folder, backend, every, reference):
    """Returns how many steps were left."""
    with job(folder, backend, every) as process:
        steps = process.communicate(timeout=120)[0].count("step")
        assert process.returncode == 0
    with MirroredStrategy([replicas(backend).devices[0].name] * 2):
        np.testing.assert_equal(pickle.loads((folder / "result").read_bytes()), run(reference))
    assert not (folder / "backup").exists()
    return steps


def test_kills_in_training_and_in_backups_lose_nothing(tmp_path, rng):
    folder, torn = tmp_path / "killed", 0
    for attempt in range(6):
        with job(folder, "cpu", every=1, steps=int(rng.integers(1, 3))) as process:
            before, deadline = set(folder.glob("backup/.*")), time.monotonic() + 2
            allow(process, 2)
            if attempt % 2:
                time.sleep(rng.uniform(0, 0.08))
                continue
            while time.monotonic() < deadline and not set(folder.glob("backup/.*")) - before:
                pass
        torn += any(folder.glob("backup/.*"))
    assert torn
    assert finish_and_compare(folder, "cpu", 1, tmp_path / "whole") < EPOCHS * STEPS


def test_sigterm_backs_up_the_step_that_it_came_in(tmp_path, backend):
    folder = tmp_path / "ended"
    with job(folder, backend, every=1000, steps=7) as process:
        process.terminate()
        assert not process.communicate(timeout=120)[0]
        assert process.returncode == 128 + signal.SIGTERM
    assert read_extra(folder / "backup/latest.weights.h5")["steps"] == 7
    assert finish_and_compare(folder, backend, 1000, tmp_path / "whole") == EPOCHS * STEPS - 7
