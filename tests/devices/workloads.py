"""A small model, and real processes, for the tests of devices."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import mirrored
from mirrored import layers

ROOT = Path(__file__).parents[2]


def small_model(width=16):
    model = mirrored.Sequential([mirrored.Input((8,)), layers.Dense(width, "tanh"), layers.Dense(3)])
    model.compile("sgd", "mse")
    return model


def small_data(rows=24):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 8)).astype("float32"), rng.normal(size=(rows, 3)).astype("float32")


def fitted(**options):
    model = small_model()
    model.fit(*small_data(), 8, shuffle=False, verbose=0, **options)
    return model


def python(*arguments, **options):
    """A Python process that can import the package and the tests, with pipes for its input and output."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, "-u", *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
    )


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
