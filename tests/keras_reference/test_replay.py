"""Every file of every case gives the numbers that Keras gave."""

from pathlib import Path

import pytest

import mirrored
from tests.helpers import replicas
from tests.keras_reference.replay import FILES, replay

PATHS = [path for name in FILES for path in sorted(Path(__file__).parent.glob(f"*/{name}"))]


def runs():
    """One replica adds little to three but for the file that every case has, so the CPU's time goes there."""
    for path in PATHS:
        for backend, count in (("cpu", 3), ("cpu", 1), ("gpu", 3), ("gpu", 1)):
            if (backend, count) != ("cpu", 1) or path.name == "model.h5":
                marks = [pytest.mark.gpu] * (backend == "gpu")
                yield pytest.param(
                    path, backend, count, marks=marks, id=f"{path.parent.name}/{path.name}-{backend}-{count}"
                )


def test_all_cases_are_here():
    assert sum(path.name == "model.h5" for path in PATHS) == 35


@pytest.mark.filterwarnings("error:.*starts afresh")
@pytest.mark.parametrize(("path", "kind", "count"), list(runs()))
def test_replay(path, kind, count):
    with replicas(kind, count):
        skipped = replay(mirrored, path, loosen=1.0)
    assert not skipped or path.name == "trained_keras2.h5"
