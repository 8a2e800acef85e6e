import gc
import os
import signal
import weakref

import numpy as np
import pytest

import mirrored
from mirrored import layers, optimizers
from mirrored.backends import backend_for
from mirrored.callbacks import Callback
from mirrored.runtime.step import Step
from mirrored.training.data import array_feed
from mirrored.training.loop import batches as loop
from tests.helpers import replicas

ROWS = 50


@pytest.fixture
def data(rng):
    return rng.normal(size=(ROWS, 4)).astype("float32"), rng.integers(0, 3, ROWS)


def classifier():
    mirrored.utils.set_random_seed(3)
    model = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(3, "softmax")])
    model.compile(optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def assert_same_weights(a, b):
    for x, y in zip(a.get_weights(), b.get_weights(), strict=True):
        np.testing.assert_array_equal(x, y)


class Echo(mirrored.Model):
    def train_step(self, data):
        return {"rows": data}


class Collect(Callback):
    def __init__(self):
        self.logs = []

    def on_train_batch_end(self, batch, logs=None):
        self.logs.append(logs)  # to be read only after later steps have run


def rows_seen(**options):
    model, seen = Echo(), Collect()
    model.compile()
    mirrored.utils.set_random_seed(0)
    model.fit(np.arange(ROWS), batch_size=7, verbose=0, callbacks=[seen], **options)
    return np.concatenate([logs["rows"] for logs in seen.logs])


@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize("room", [0, 10**6])
def test_each_epoch_sees_every_row_once_in_an_order_that_only_the_seed_decides(backend, count, room, monkeypatch):
    wanted = rows_seen(epochs=3).reshape(3, ROWS)
    assert (np.sort(wanted) == np.arange(ROWS)).all()
    assert len({tuple(order) for order in wanted}) == 3
    monkeypatch.setattr(array_feed, "CHUNK_BYTES", 8 * 14)
    with replicas(backend, count) as strategy:
        monkeypatch.setattr(backend_for(strategy.devices), "room_for_data", lambda: room)
        np.testing.assert_array_equal(rows_seen(epochs=3), wanted.ravel())
        np.testing.assert_array_equal(rows_seen(epochs=2, shuffle=False), np.tile(np.arange(ROWS), 2))
        np.testing.assert_array_equal(rows_seen(epochs=4, steps_per_epoch=3), wanted.ravel()[: ROWS + 28])


def test_data_that_fit_are_uploaded_once(backend, data, monkeypatch):
    with replicas(backend, 2) as strategy:
        devices, uploaded = backend_for(strategy.devices), []
        upload = devices.upload
        monkeypatch.setattr(devices, "room_for_data", lambda: 10**6)
        monkeypatch.setattr(devices, "upload", lambda *args: uploaded.append(len(args[1])) or upload(*args))
        classifier().fit(*data, epochs=4, validation_split=0.2, verbose=0)
    assert sum(uploaded) == 2 * ROWS


@pytest.mark.gpu
def test_rows_and_results_larger_than_a_pinned_buffer(rng):
    x = rng.normal(size=(5, 4_500_000))
    with replicas("gpu", 2):
        got = mirrored.Sequential([layers.Rescaling(2)]).predict(x, batch_size=3, verbose=0)
    np.testing.assert_array_equal(got, x.astype("float32") * 2)


def test_validation_split_holds_out_the_last_rows(data):
    (x, y), split, explicit = data, classifier(), classifier()
    history = split.fit(x, y, 8, 3, 0, validation_split=0.25, shuffle=False, validation_freq=2)
    explicit.fit(x[:37], y[:37], 8, 2, 0, shuffle=False)
    assert history.epoch == [0, 1, 2]
    assert [history.history[name] for name in ("val_loss", "val_accuracy")] == [
        [value] for value in explicit.evaluate(x[37:], y[37:], 8, 0)
    ]


def test_any_kind_of_array_trains_alike(rng):
    import pandas as pd

    x, y = rng.integers(0, 9, (ROWS, 4)), rng.integers(0, 3, ROWS)
    wanted = classifier()
    wanted.fit(x.astype("float32"), y, verbose=0)
    frame = pd.DataFrame(x, index=range(ROWS, 0, -1))
    for kind in (x.tolist(), x.astype("uint8"), x.astype(">f8"), np.asfortranarray(x), frame):
        model = classifier()
        model.fit(kind, y.tolist(), verbose=0)
        assert_same_weights(model, wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.zeros(3)}, "`x` has 50; `y` has 3"),
        ({"x": np.zeros((0, 4)), "y": np.zeros(0)}, "empty"),
        ({"x": [["a"] * 4] * ROWS}, "real numbers"),
        ({"x": np.zeros((ROWS, 5))}, r"shape"),
        ({"batch_size": 0}, "`batch_size` must be"),
        ({"epochs": 1.5}, "`epochs` must be"),
        ({"validation_split": 1.0}, "between 0 and 1"),
        ({"validation_data": np.zeros((2, 4))}, r"must be \(x, y\)"),
    ],
)
def test_bad_arguments_are_named(data, change, message):
    with pytest.raises(ValueError, match=message):
        classifier().fit(**{"x": data[0], "y": data[1], "verbose": 0, **change})


@pytest.mark.parametrize("label", [3, -1])
def test_a_bad_label_keeps_the_weights_of_the_last_good_step(backend, data, label):
    (x, y), model, wanted = data, classifier(), classifier()
    bad = np.where(np.arange(ROWS) == 23, label, y)
    with replicas(backend, 3):
        wanted.fit(x[:16], y[:16], 8, shuffle=False, verbose=0)
        with pytest.raises(ValueError, match=f"{label}"):
            model.fit(x, bad, 8, shuffle=False, verbose=0)
        assert_same_weights(model, wanted)
        model.fit(x, y, 8, verbose=0)
    assert int(model.optimizer.iterations) == 2 + 7


def test_ctrl_c_leaves_a_whole_step(backend, data, monkeypatch):
    (x, y), model, wanted = data, classifier(), classifier()
    run, calls = Step.run, []

    def interrupted(step):
        calls.append(step)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        run(step)

    with replicas(backend, 2):
        wanted.fit(x[:24], y[:24], 8, shuffle=False, verbose=0)
        monkeypatch.setattr(Step, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            model.fit(x, y, 8, shuffle=False, verbose=0)
    assert_same_weights(model, wanted)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_logs_are_fetched_only_when_someone_looks(data, monkeypatch):
    class Counting(Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 4

    model, reads, read = classifier(), [], loop.read_logs
    monkeypatch.setattr(loop, "read_logs", lambda *args: (reads.append(1), read(*args))[1])
    model.fit(*data, 5, epochs=3, verbose=0, callbacks=[Counting()])
    assert (len(reads), int(model.optimizer.iterations)) == (0, 5)


def test_steps_are_traced_once_for_each_shape_and_again_when_layers_freeze(data):
    traces = []

    class Spy(layers.Layer):
        def call(self, x):
            traces.append(len(x))
            return x

    model = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(3), layers.Dense(3, "softmax"), Spy()])
    model.compile("adam", "sparse_categorical_crossentropy")
    traces.clear()
    for _ in range(2):
        model.fit(*data, 8, epochs=2, verbose=0)
    assert traces == [8, 2]
    model.layers[0].trainable = False
    before = model.get_weights()
    model.fit(*data, 8, verbose=0)
    assert [np.array_equal(a, b) for a, b in zip(before, model.get_weights(), strict=True)] == [1, 1, 0, 0]


def test_deleting_a_model_frees_its_memory(backend, data):
    with replicas(backend, 2):
        model = classifier()
        model.fit(*data, verbose=0)
    (step,) = list(model._programs.function("train")._steps.values())[:1]
    blocks = [weakref.ref(block) for block in step.blocks.values()]
    del model, step
    gc.collect()
    assert not any(block() is not None for block in blocks)
