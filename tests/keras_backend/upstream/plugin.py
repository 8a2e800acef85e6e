"""The conftest.py of Keras's tests, as run.py runs them: it chooses the tests, and writes down their outcomes."""

import json
import zlib
from contextlib import suppress
from pathlib import Path

with suppress(ImportError):
    import torch  # noqa: F401  (before TensorFlow, after which importing it can crash)

import keras
import pytest
from keras.src import backend
from keras.src.backend import common, config
from keras.src.backend.common import backend_utils, dtypes, masking, standardization

CHOICE = json.loads(Path("choice.json").read_text())
OUTCOMES = {}

# Tests from before the release of 3.16 look in `keras.src.backend` for names that have since moved out of it.
for home in (backend.ops, common, config, dtypes, masking, standardization, backend_utils, keras):
    for name in dir(home):
        if not name.startswith("_") and (not hasattr(backend, name) or (home is backend.ops and name == "numpy")):
            setattr(backend, name, getattr(home, name))
backend.random_seed_dtype, keras.src.ops.random = backend.random.seed_dtype, keras.src.random


def skip_if_backend(name, reason):
    return pytest.mark.skipif(config.backend() == name, reason=reason)


def pytest_configure(config):
    for marker in ("requires_trainable_backend", "multi_device"):
        config.addinivalue_line("markers", marker)


def pytest_collection_modifyitems(items):
    if "only" in CHOICE:
        items[:] = [item for item in items if item.nodeid in CHOICE["only"]]
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % CHOICE.get("every", 1) == 0]
    for item in items:
        if "multi_device" in item.keywords:
            item.add_marker(pytest.mark.skip(reason="It needs JAX's devices."))


def pytest_runtest_logreport(report):
    if (report.when == "call" or not report.passed) and OUTCOMES.get(report.nodeid, [""])[0] != "failed":
        crash = getattr(report.longrepr, "reprcrash", None)
        OUTCOMES[report.nodeid] = report.outcome, " ".join(crash.message.split())[:300] if crash else ""


def pytest_collectreport(report):
    if report.failed:
        OUTCOMES[report.nodeid] = "failed", report.longreprtext.splitlines()[-1]


def pytest_sessionfinish():
    Path("outcomes.json").write_text(json.dumps(OUTCOMES))
