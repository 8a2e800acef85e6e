"""The string layers as plain functions, against what Keras gave on TensorFlow: see `files/make_reference.py`."""

import json
from pathlib import Path

import numpy as np
import pytest

import mirrored
from mirrored import layers
from mirrored.layers import Hashing, StringLookup, TextVectorization
from tests.helpers import replicas

FILES = Path(__file__).parent / "files"
MODEL, *CASES = map(json.loads, (FILES / "reference.jsonl").read_text().splitlines())


def assert_same(got, wanted):
    if np.asarray(wanted).dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, rtol=1e-6)
    else:
        assert np.asarray(got).tolist() == wanted


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['layer']}{case['options']}")
def test_numbers_are_those_of_keras(case):
    layer = getattr(layers, case["layer"])(**case["options"])
    if case["adapt"]:
        layer.adapt(case["adapt"])
    if case["vocabulary"]:
        assert (layer.get_vocabulary(), layer.vocabulary_size()) == (case["vocabulary"], len(case["vocabulary"]))
    assert_same(layer(case["x"]), case["y"])
    assert_same(layers.deserialize(json.loads(json.dumps(layers.serialize(layer))))(np.array(case["x"])), case["y"])
    if len(case["x"]) == len(case["y"]) and not case["options"].get("invert"):
        with replicas("cpu", 3):
            assert_same(mirrored.Sequential([layer]).predict(case["x"], verbose=0), case["y"])


def test_a_model_that_keras_saved_has_its_vocabularies():
    model = mirrored.saving.load_model(FILES / "keras.keras")
    np.testing.assert_allclose(model.predict(MODEL["x"], verbose=0), MODEL["y"], atol=1e-6)


def test_any_string_is_a_token():
    odd = ["nul\0", "nul", "\ud800", "line\nbreak", "e\u0301", "é", "<pad>"]
    layer = StringLookup(vocabulary=odd)
    assert layer(odd).tolist() == list(range(1, 8))
    assert StringLookup(vocabulary=layer.get_vocabulary(), invert=True)(layer(odd)).tolist() == odd


def test_one_string_and_bytes():
    layer = TextVectorization(vocabulary=["café", "au"], encoding="cp1252")
    assert layer("Café au lait").tolist() == [2, 3, 1]
    assert layer(["café au".encode("cp1252")]).tolist() == [[2, 3]]
    assert StringLookup(vocabulary=["a"])("a").tolist() == 1
    with pytest.raises(ValueError, match=r"Cannot read b'caf\\xe9' as utf-8"):
        TextVectorization(vocabulary=["au"])([b"caf\xe9"])


def test_one_hot_keeps_the_axis_of_the_tokens():
    layer = TextVectorization(vocabulary=["a"], output_mode="one_hot")
    assert layer(["a b", "a"]).tolist() == [[[0, 1], [1, 0]], [[0, 1], [0, 0]]]
    assert layer(["a"]).shape == (1, 1, 2)


def test_adapt_takes_batches():
    texts, labels = ["a b", "b c", "b", "c d"], [0, 1, 0, 1]
    pairs = [(texts[:2], labels[:2]), (np.array(texts[2:]), np.array(labels[2:]))]
    for data, steps, words in ((iter(pairs), None, "bcda"), (iter(pairs), 1, "bca"), (iter(texts), None, "bcda")):
        layer = TextVectorization()
        layer.adapt(data, steps=steps)
        assert layer.get_vocabulary(False) == list(words)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("né\nb c\n\u2028".encode(), "utf-8"),
        ("\ufeffné\r\nb c\r\n\u2028\r\n\r\n".encode(), "utf-8"),
        ("[UNK]\rné\rb c\r\u2028\r".encode("utf-16"), "utf-16"),
    ],
)
def test_vocabulary_files(content, encoding, tmp_path):
    (path := tmp_path / "words.txt").write_bytes(content)
    layer = StringLookup(vocabulary=path, encoding=encoding)
    path.unlink()
    assert StringLookup.from_config(layer.get_config()).get_vocabulary() == ["[UNK]", "né", "b c", "\u2028"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"n\xe9", "as utf-8"), (b"a\nb\na", "repeats"), (b"\n", "one or more"), (b"a\0b\0", "UTF-16"), (None, "No such")],
)
def test_a_bad_vocabulary_file_is_named(content, message, tmp_path):
    if content:
        (tmp_path / "words.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message) as caught:
        TextVectorization(vocabulary=str(tmp_path / "words.txt"))
    assert "words.txt" in str(caught.value)


def test_stray_spaces_in_a_vocabulary_file_get_a_warning(tmp_path):
    (path := tmp_path / "words.txt").write_text("a\n \nb \n")
    with pytest.warns(UserWarning, match="Line 3 of .*words.txt, 'b '"):
        assert StringLookup(vocabulary=path).get_vocabulary(False) == ["a", " ", "b "]


def test_a_config_cannot_make_a_layer_read_a_file(tmp_path):
    (path := tmp_path / "private.txt").write_text("secret")
    with pytest.raises(ValueError, match="never name a file"):
        StringLookup.from_config({"vocabulary": str(path)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TextVectorization(standardize="upper"), "`standardize`"),
        (lambda: TextVectorization(ngrams=(1, 0)), "`ngrams`"),
        (lambda: TextVectorization(2), "`max_tokens=2`"),
        (lambda: TextVectorization(output_mode="count", output_sequence_length=3), "`output_sequence_length`"),
        (lambda: TextVectorization(ragged=True), "ragged"),
        (lambda: TextVectorization(encoding="utf-9"), "`encoding`"),
        (lambda: TextVectorization()(["a"]), "adapt"),
        (lambda: TextVectorization().adapt(["", "!"]), "no tokens"),
        (lambda: TextVectorization().adapt(["a", None]), "missing value in row 1"),
        (lambda: TextVectorization(vocabulary=["a"])([["a", "b"]]), "one string for each sample"),
        (lambda: TextVectorization(vocabulary=["a"], split=lambda texts: texts)(["a b"]), "`split` must give a list"),
        (lambda: TextVectorization(vocabulary=["a"], standardize=lambda texts: "a")(["a"]), "array of 1 strings"),
        (lambda: TextVectorization(vocabulary=["a", ""]), "mask token"),
        (lambda: StringLookup(vocabulary=["a"])([1, 2]), "expected strings"),
        (lambda: StringLookup(vocabulary=["a"])(["a", 2]), "row 1 has 2"),
        (lambda: StringLookup(vocabulary=["a"])([["a"], ["a", "b"]]), "rows of one shape"),
        (lambda: StringLookup(vocabulary=["a"], num_oov_indices=0)(["b"]), "no 'b' in its vocabulary"),
        (lambda: StringLookup(vocabulary=["a"], output_mode="tf_idf"), "`idf_weights`"),
        (lambda: StringLookup(2, vocabulary=["a", "b"]), "`max_tokens` is 2"),
        (lambda: Hashing(0), "`num_bins`"),
        (lambda: Hashing(3, salt=[1]), "`salt`"),
        (lambda: Hashing(3)([np.nan]), "NaN"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
