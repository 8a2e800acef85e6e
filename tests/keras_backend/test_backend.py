"""The Keras back end from outside: choosing it, and comparing it with JAX's. Each test starts other processes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mirrored
from tests.cluster import jobs
from tests.keras_backend import programs

keras = pytest.importorskip("keras")

ROOT = Path(__file__).parents[2]


def python(*arguments, **variables):
    subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=os.environ | variables, check=True)


def test_inside(backend):
    """With the two environment variables in place of `set_as_keras_backend`."""
    chosen = {"KERAS_BACKEND": "mirrored", "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1", "PYTEST_ADDOPTS": ""}
    marks = "gpu" if backend == "gpu" else "not gpu"
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, Path(__file__).parent / "inside", **chosen)


def test_it_must_be_chosen_before_keras_is_imported():
    with pytest.raises(RuntimeError, match="before `import keras`"):
        mirrored.set_as_keras_backend()
    assert os.environ["KERAS_BACKEND"] != "mirrored"


@pytest.mark.parametrize("version", ["3.15.1", "3.17.0", "3.160.0", "2.16.0"])
def test_untested_versions_are_refused(version, monkeypatch):
    monkeypatch.delitem(sys.modules, "keras")
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    with pytest.raises(RuntimeError, match=f"Keras {version} is installed"):
        mirrored.set_as_keras_backend()


def assert_trains_as_on_jax(names, folder, backend):
    keras.utils.set_random_seed(0)
    models = {name: programs.build(keras, name) for name in names}
    for name, model in models.items():
        model.save_weights(folder / f"{name}.weights.h5")
    python("-m", programs.__name__, folder, backend)
    for name, model in models.items():
        expected = programs.train(keras, model, epochs=2, shuffle=False, batch_size=4)
        for ours, theirs in zip(np.load(folder / f"{name}.npz").values(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, err_msg=name)


def test_three_replicas_train_as_jax_does(backend, tmp_path):
    assert_trains_as_on_jax(["images", "sequences"], tmp_path, backend)


@pytest.mark.pretrained
def test_keras_hubs_families_train_as_on_jax(backend, tmp_path, monkeypatch):
    from keras.src.backend.common import masking

    for name in ("get_keras_mask", "set_keras_mask"):  # KerasHub 0.32 looks for them where Keras 3.15 had them
        monkeypatch.setattr(keras.src.backend, name, getattr(masking, name), raising=False)
    assert_trains_as_on_jax(["Bert", "GPT2", "Llama", "Gemma", "ViT"], tmp_path, backend)


def test_two_workers_give_one_answer(backend, tmp_path):
    job = jobs.launch(2, programs.in_a_cluster, folder=tmp_path, backend=backend)
    assert job.status == 0
    (alone, first), (_, second) = job.results
    for expected, a, b in zip(alone, first, second, strict=True):
        np.testing.assert_array_equal(a, b)
        np.testing.assert_allclose(a, expected, atol=1e-5)
