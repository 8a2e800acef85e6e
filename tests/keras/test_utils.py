import inspect

import numpy as np
import pytest

import mirrored
from mirrored import utils

keras = pytest.importorskip("keras")


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in found if p.kind != p.VAR_KEYWORD and p.name != "encoding"]


def test_signatures():
    names = "get_file image_dataset_from_directory timeseries_dataset_from_array PyDataset pad_sequences normalize"
    for name in [
        *names.split(),
        "img_to_array",
        "array_to_img",
        "save_img",
        "to_categorical",
        "clear_session",
        "pack_x_y_sample_weight",
        "plot_model",
        "model_to_dot",
        "text_dataset_from_directory",
        "split_dataset",
        "Progbar",
        "get_source_inputs",
    ]:
        assert parameters(getattr(utils, name)) == parameters(getattr(keras.utils, name))
    assert parameters(utils.load_img) == [*parameters(keras.utils.load_img), ("upright", None)]
    for name in ("fit", "train_on_batch", "test_on_batch", "predict_on_batch"):
        assert parameters(getattr(mirrored.Model, name)) == parameters(getattr(keras.Model, name))


def test_every_utility_is_there_or_names_its_alternative():
    advised = " ".join(utils._INSTEAD).split()
    assert {name for name in dir(keras.utils) if not name.startswith("_")} <= {*utils.__all__, *advised}


@pytest.mark.parametrize("dtype", [None, float, int, bool, str, "bfloat16", np.uint8, np.dtype("float64")])
def test_dtypes(dtype):
    for name in "standardize_dtype", "is_float_dtype", "is_int_dtype":
        assert getattr(mirrored.backend, name)(dtype) == getattr(keras.backend, name)(dtype)


def test_files_are_split_as_in_keras(tmp_path):
    from keras.src.utils import dataset_utils

    for number in range(20):
        path = tmp_path / "ba"[number % 2] / ["", "sub", "sub-2/x"][number % 3] / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    paths, labels, names = dataset_utils.index_directory(tmp_path, "inferred", (".txt",), seed=3)
    paths, labels = dataset_utils.get_training_or_validation_split(paths, labels, 0.3, "validation")
    _, ours = utils.text_dataset_from_directory(tmp_path, seed=3, validation_split=0.3, subset="both")
    assert (ours.file_paths, ours[0][1].tolist(), ours.class_names) == (paths, labels.tolist(), names)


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


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_single_images(channels, rng, tmp_path):
    pytest.importorskip("PIL")
    x = rng.normal(size=(9, 14, channels))

    def results(library):
        library.save_img(tmp_path / "a.png", x)
        library.save_img(tmp_path / "a.jpg", x)
        images = [
            library.array_to_img(np.abs(x) * (900 if channels == 1 else 50), scale=False),
            library.load_img(tmp_path / "a.jpg"),
            library.load_img(tmp_path / "a.png", "grayscale", (5, 4)),
            library.load_img(tmp_path / "a.png", "rgba", (6, 4), "bicubic", keep_aspect_ratio=True),
            library.load_img(tmp_path / "a.png", "rgb", (2, 7), "bilinear", keep_aspect_ratio=True),
        ]
        return [library.img_to_array(image) for image in images]

    for got, wanted in zip(results(utils), results(keras.utils), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_words": 20, "skip_top": 5, "maxlen": 6},
        {"num_words": 20, "start_char": None, "oov_char": None, "seed": 1},
    ],
)
def test_imdb(options, rng, tmp_path, monkeypatch):
    reviews = np.array([rng.integers(1, 30, rng.integers(1, 9)).tolist() for _ in range(20)], object)
    path, labels = tmp_path / "imdb.npz", np.arange(20)
    np.savez(path, x_train=reviews[:12], y_train=labels[:12], x_test=reviews[12:], y_test=labels[12:])
    monkeypatch.setattr(mirrored.datasets.imdb, "checked_file", lambda *_: path)
    monkeypatch.setattr(inspect.getmodule(keras.datasets.imdb.load_data), "get_file", lambda **_: path)
    ours, theirs = (
        [array.tolist() for array in sum(K.datasets.imdb.load_data(**options), ())] for K in (mirrored, keras)
    )
    assert ours == theirs
