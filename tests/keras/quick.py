"""Real Keras with little compiling. JAX compiles every op on every new shape, and would take most of the time."""

import importlib
import os
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

_on_numpy = {}


def _take_out_keras():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "keras"}


@contextmanager
def numpy_copy_in_place():
    """Keras imports its own modules inside functions, so they must belong to the copy that is in use."""
    on_jax = _take_out_keras()
    sys.modules.update(_on_numpy)
    try:
        yield
    finally:
        _on_numpy.update(_take_out_keras())
        sys.modules.update(on_jax)


def keras_on_numpy():
    """A second copy of Keras, for test modules that need no gradients. A copy keeps its back end for good."""
    pytest.importorskip("keras")
    with numpy_copy_in_place(), mock.patch.dict(os.environ, KERAS_BACKEND="numpy"):
        return importlib.import_module("keras")


def draw_with_numpy(keras, patch):
    """Stand-ins for the initializers, for tests that set the weights that they compare."""
    rng = np.random.default_rng(0)

    def draw(_, shape, dtype=None):
        return rng.uniform(-0.5, 0.5, shape).astype(dtype or "float32")

    for name in ("VarianceScaling", "Orthogonal", "RandomUniform"):
        patch(getattr(keras.initializers, name), "__call__", draw)
    patch(keras.initializers.Zeros, "__call__", lambda _, shape, dtype=None: np.zeros(shape, dtype or "float32"))
    patch(keras.initializers.Ones, "__call__", lambda _, shape, dtype=None: np.ones(shape, dtype or "float32"))
