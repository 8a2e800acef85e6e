"""Models that take strings: they must give what the same model gives on the numbers."""

import pickle

import numpy as np
import pandas as pd
import pytest

import mirrored
from mirrored import GradientTape, Input, Model, Sequential, layers, ops, utils
from mirrored.callbacks import BackupAndRestore, LambdaCallback
from mirrored.layers import Dense, Embedding, Hashing, StringLookup, TextVectorization
from tests.helpers import replicas

WORDS = ["good", "bad", "film", "très", "猫", "<pad>"]
_rng = np.random.default_rng(0)
TEXTS = [" ".join(_rng.choice(WORDS, _rng.integers(1, 7))) for _ in range(23)]
LABELS = np.array(["good" in text for text in TEXTS], "float32")


def vectorizer(**options):
    layer = TextVectorization(**options)
    layer.adapt(TEXTS)
    return layer


def classifier(*start):
    utils.set_random_seed(0)
    model = Sequential([*start, Embedding(8, 4, mask_zero=True), layers.GlobalAveragePooling1D(), Dense(1)])
    model.compile(mirrored.optimizers.SGD(0.5), "mse")
    return model


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("declared", [None, (), (1,)])
def test_fit_on_strings_is_fit_on_their_numbers(backend, declared, count):
    layer, how = vectorizer(), {"batch_size": 5, "epochs": 2, "validation_split": 0.2, "verbose": 0}
    plain = classifier()
    wanted = plain.fit(layer(TEXTS), LABELS, **how).history
    with replicas(backend, count):
        model = classifier(layer) if declared is None else classifier(Input(declared, dtype="string"), layer)
        got = model.fit(TEXTS, LABELS, **how).history
    np.testing.assert_allclose([got["loss"], got["val_loss"]], [wanted["loss"], wanted["val_loss"]], atol=1e-6)
    assert model.layers[0].output.shape == (None, None)


def test_every_container_of_strings():
    model = classifier(Input((1,), dtype=str), vectorizer(output_sequence_length=6))
    wanted = model(TEXTS)
    arrays = [np.array(TEXTS, dtype) for dtype in (str, object, np.dtypes.StringDType())]
    columns = [pd.Series(TEXTS, range(23, 0, -1), dtype) for dtype in (object, "string", "category")]
    lists = [tuple(TEXTS), [[text] for text in TEXTS], [text.encode() for text in TEXTS]]
    for x in (*arrays, *columns, *lists, pd.DataFrame({"review": TEXTS})):
        np.testing.assert_allclose(model.predict(x, verbose=0), wanted, atol=1e-6)
        np.testing.assert_allclose(model(x), wanted, atol=1e-6)
    np.testing.assert_allclose(model.predict(iter([TEXTS[:9], TEXTS[9:]]), verbose=0), wanted, atol=1e-6)
    np.testing.assert_allclose(model.predict_on_batch(TEXTS[:1]), wanted[:1], atol=1e-6)


def table_model():
    text, pair = Input((), dtype="string", name="text"), Input((2,), dtype="string", name="pair")
    user, size = Input((1,), name="user"), Input((1,), name="size")
    features = [
        vectorizer(output_mode="tf_idf", ngrams=2, standardize=None)(text),
        Sequential([vectorizer(), Embedding(8, 2, mask_zero=True), layers.GlobalAveragePooling1D()])(text),
        StringLookup(vocabulary=WORDS[2:], output_mode="one_hot", num_oov_indices=2)(pair[:, 1]),
        Hashing(5, output_mode="count")(pair),
        Hashing(7, output_mode="one_hot", salt=3)(user),
        size,
    ]
    model = Model({"text": text, "pair": pair, "user": user, "size": size}, Dense(1)(layers.concatenate(features)))
    model.compile("sgd", "mse")
    return model


TABLE = {
    "text": TEXTS,
    "pair": _rng.choice(WORDS, (23, 2)),
    "user": _rng.integers(2**40, 2**41, 23),
    "size": _rng.normal(size=23),
}


def test_a_table_on_several_replicas(backend):
    model = table_model()
    with replicas(backend, 4):
        model.fit(TABLE, LABELS, batch_size=7, verbose=0)
        np.testing.assert_allclose(model.predict(TABLE, batch_size=11, verbose=0), model(TABLE), atol=1e-5)
    assert model.plan(8).launches


def test_a_table_runs_through_the_cuda_back_end(machine):
    machine(2, computes=True)
    model = table_model()
    with replicas("gpu", 2):
        np.testing.assert_allclose(model.predict(TABLE, batch_size=11, verbose=0), model(TABLE), atol=1e-5)


def test_an_interrupted_fit_on_strings_resumes(tmp_path):
    def fit(*callbacks):
        model = classifier(vectorizer())
        model.fit(TEXTS, LABELS, batch_size=5, epochs=3, callbacks=callbacks, verbose=0)
        return model.get_weights()

    with pytest.raises(ZeroDivisionError):
        fit(BackupAndRestore(tmp_path), LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (2 - epoch)))
    for got, wanted in zip(fit(BackupAndRestore(tmp_path)), fit(), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_data_frame_feeds_inputs_by_name():
    word, size = Input((1,), dtype="string", name="word"), Input((1,), name="size")
    model = Model([word, size], StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(word) * size)
    for x in (pd.DataFrame({"size": [2.0, 3.0], "word": ["b", "z"]}), [["b", "z"], np.array([2, 3])]):
        assert model.predict(x, verbose=0).tolist() == [[0, 0, 2], [3, 0, 0]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["model.keras", "model.h5", "pickle", "clone"])
def test_a_saved_model_carries_its_vocabularies(name, tmp_path):
    model = table_model()
    wanted = model.predict(TABLE, verbose=0)
    if name == "pickle":
        loaded = pickle.loads(pickle.dumps(model))
    elif name == "clone":
        loaded = mirrored.models.clone_model(model)
        loaded.set_weights(model.get_weights())
    else:
        model.save(tmp_path / name)
        loaded = mirrored.saving.load_model(tmp_path / name)
    np.testing.assert_array_equal(loaded.predict(TABLE, verbose=0), wanted)


def lower(texts):
    return np.char.replace(texts, "-", " ")


def by_comma(texts):
    return [text.split(",") for text in texts]


def test_functions_of_ones_own_are_saved_by_name(tmp_path):
    model = Sequential([TextVectorization(standardize=lower, split=by_comma, vocabulary=["A b", "c"])])
    assert model.predict(["A-b,c"], verbose=0).tolist() == [[2, 3]]
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="'lower'"):
        mirrored.saving.load_model(tmp_path / "model.keras")
    loaded = mirrored.saving.load_model(tmp_path / "model.keras", {"lower": lower, "by_comma": by_comma})
    assert loaded.predict(["A-b,c"], verbose=0).tolist() == [[2, 3]]


def test_a_step_of_ones_own_may_read_strings_as_labels():
    class Tagger(Model):
        def __init__(self):
            super().__init__()
            self.words, self.tags = vectorizer(output_mode="multi_hot"), StringLookup(vocabulary=["no", "yes"])
            self.head = Dense(3)

        def train_step(self, data):
            x, y = data
            with GradientTape() as tape:
                loss = ops.mean(ops.sparse_categorical_crossentropy(self.tags(y), self.head(self.words(x)), True))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    model = Tagger()
    model.compile(mirrored.optimizers.SGD(2.0))
    model.fit(TEXTS, np.where(LABELS, "yes", "no"), epochs=40, verbose=0)
    np.testing.assert_array_equal(ops.argmax(model.head(model.words(TEXTS)), 1), LABELS + 1)


def test_each_text_is_split_once(tmp_path):
    seen = []
    layer = TextVectorization(split=lambda texts: seen.extend(texts) or np.char.split(texts), vocabulary=WORDS[:5])
    for number, (text, label) in enumerate(zip(TEXTS, LABELS, strict=True)):
        (folder := tmp_path / str(label)).mkdir(exist_ok=True)
        (folder / f"{number}.txt").write_text(text, "utf-8")
    dataset = utils.text_dataset_from_directory(tmp_path, batch_size=12, verbose=False)
    classifier(layer).fit(dataset, epochs=3, verbose=0)
    classifier().fit(dataset.map(lambda x, y: (layer(x), y)), verbose=0)
    assert len(seen) == len(set(TEXTS))


def test_a_new_vocabulary_takes_effect():
    layer = TextVectorization(vocabulary=["a", "b"])
    model = Sequential([layer])
    assert model.predict(["b a"], verbose=0).tolist() == [[3, 2]]
    layer.set_vocabulary(["b", "a"])
    assert model.predict(["b a"], verbose=0).tolist() == [[2, 3]]


def test_scaling_takes_strings():
    report = mirrored.scaling(classifier(vectorizer()), TEXTS, LABELS, 8, devices=["cpu"])
    assert report.batch_size == 8


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (lambda: classifier(vectorizer()), ["a", None], "`x` has a missing value in row 1"),
        (lambda: classifier(vectorizer()), pd.Series([np.nan, "a"]), "`x` has a missing value in row 0"),
        (lambda: classifier(vectorizer()), [1, 2], "must hold strings|expected strings"),
        (lambda: classifier(), ["a"], "real numbers here, but has text.*TextVectorization"),
        (lambda: classifier(Input((1,))), ["a"], 'dtype="string"'),
        (lambda: Sequential([StringLookup(vocabulary=["a"], num_oov_indices=0)]), ["b"], "In `x`.* no 'b'"),
        (lambda: Sequential([StringLookup(vocabulary=["a"], invert=True)]), [1], "cannot give strings"),
        (lambda: Sequential([layers.Discretization([0]), Hashing(3)]), [[1.0]], "columns of an input"),
        (lambda: Sequential([layers.Lambda(lambda x: x[::-1]), Hashing(3)]), ["a", "b"], "in their order"),
    ],
)
def test_errors(model, x, message):
    with pytest.raises(ValueError, match=message):
        model().predict(x, verbose=0)
