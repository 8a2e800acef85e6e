import inspect

import numpy as np
import pytest

import mirrored
from mirrored import utils

keras = pytest.importorskip("keras")


def parameters(function):
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values() if p.kind != p.VAR_KEYWORD]


def test_signatures():
    names = "get_file image_dataset_from_directory timeseries_dataset_from_array PyDataset pad_sequences normalize"
    for name in [*names.split(), "to_categorical", "clear_session", "pack_x_y_sample_weight"]:
        assert parameters(getattr(utils, name)) == parameters(getattr(keras.utils, name))
    for name in ("fit", "train_on_batch", "test_on_batch", "predict_on_batch"):
        assert parameters(getattr(mirrored.Model, name)) == parameters(getattr(keras.Model, name))


def test_every_utility_is_there_or_names_its_alternative():
    advised = " ".join(utils._INSTEAD).split()
    assert {name for name in dir(keras.utils) if not name.startswith("_")} <= {*utils.__all__, *advised}


def test_arrays(rng):
    ragged = [rng.normal(size=(length, 2)) for length in (1, 5, 3)]
    for name, *arguments in [
        ("pad_sequences", ragged, 4, "float32", "post", "pre", -1),
        ("pad_sequences", [["a"], ["b", "c"]], None, object, "pre", "post", ""),
        ("to_categorical", rng.integers(0, 4, (3, 2, 1))),
        ("normalize", ragged[1], 0, 1),
    ]:
        got, wanted = (getattr(library, name)(*arguments) for library in (utils, keras.utils))
        np.testing.assert_array_equal(got, wanted, strict=True)
