"""A compiled step follows the Python values that it was traced from, and is not traced again without cause."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

import mirrored
from mirrored import Input, Sequential, layers, ops
from tests.helpers import replicas

GAIN = 1.0


class Tuned(layers.Layer):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.factors, self.table, self.options = [1.0], np.ones(2), SimpleNamespace(shift=0.0)
        self.traces, self.unread = 0, 0

    def call(self, x):
        self.traces += 1
        return x * self.factors[-1] * self.table * GAIN + self.options.shift + self.offset


@pytest.mark.parametrize(
    "change",
    [
        lambda dense, tuned, patch: setattr(dense, "activation", None),
        lambda dense, tuned, patch: setattr(dense, "activation", "relu"),
        lambda dense, tuned, patch: setattr(tuned, "offset", 2),
        lambda dense, tuned, patch: patch.setattr(Tuned, "offset", 2),
        lambda dense, tuned, patch: patch.setitem(globals(), "GAIN", 2),
        lambda dense, tuned, patch: tuned.factors.append(2),
        lambda dense, tuned, patch: tuned.table.fill(2),
        lambda dense, tuned, patch: setattr(tuned.options, "shift", 2),
    ],
)
def test_every_row_sees_a_change(change, backend, rng, monkeypatch):
    model, x = Sequential([Input((2,)), layers.Dense(2, "softmax"), Tuned()]), rng.normal(size=(33, 2))
    with replicas(backend, 2):
        before = model.predict(x[:32], verbose=0)
        change(*model.layers, monkeypatch)
        after = model.predict(x, verbose=0)
    assert np.abs(after[:32] - before).max() > 0.1
    np.testing.assert_allclose(after, model(x), atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.loss, "delta", 0.1),
        lambda model: setattr(model.loss, "reduction", "sum"),
        lambda model: setattr(model.optimizer, "clipnorm", 1e-3),
        lambda model: setattr(model.layers[0].kernel.regularizer, "l2", 5.0),
        lambda model: setattr(model.layers[1], "rate", 0.9),
    ],
)
def test_training_sees_a_change(change, rng):
    model = Sequential([Input((2,)), layers.Dense(4, kernel_regularizer="l2"), layers.Dropout(0.1)])
    model.compile("sgd", mirrored.losses.Huber())
    x, y = rng.normal(size=(8, 2)), rng.normal(size=(8, 4))
    model.train_on_batch(x, y)
    unchanged = copy.deepcopy(model)
    change(model)
    fresh = copy.deepcopy(model)
    for each in (model, fresh, unchanged):
        each.train_on_batch(x, y)
    np.testing.assert_array_equal(model.get_weights()[0], fresh.get_weights()[0])
    assert not np.allclose(model.get_weights()[0], unchanged.get_weights()[0])


def test_a_large_array_that_changes_in_place():
    model, x = Sequential([tuned := Tuned()]), np.ones((3, 20_000))
    tuned.table = np.ones(20_000)
    model.predict(x[:2], batch_size=2, verbose=0)
    tuned.table *= 2
    np.testing.assert_array_equal(model.predict(x, batch_size=2, verbose=0), 2 * x)


def test_a_change_between_batches_is_reported():
    model, callback = Sequential([tuned := Tuned()]), mirrored.callbacks.Callback()
    callback.on_predict_batch_end = lambda batch, logs: setattr(tuned, "offset", 1.0)
    with pytest.warns(UserWarning, match="changed between two batches"):
        model.predict(np.ones((5, 2)), batch_size=2, verbose=0, callbacks=[callback])


def test_what_a_trace_did_not_read_or_changed_itself_costs_no_trace(rng):
    tuned, x = Tuned(), rng.normal(size=(9, 2))
    models = [Sequential([Input((2,)), layers.Dense(2), tuned]) for _ in range(2)]
    counts = []
    for model in models:
        model.compile("adam", "mse", metrics=["mae"])
    for _ in range(3):
        for model in models:
            model.fit(x, x, batch_size=4, epochs=2, validation_data=(x, x), verbose=0)
            model.optimizer.learning_rate = 0.1 * len(counts)
            model.set_weights(model.get_weights())
        tuned.unread += 1
        counts.append(tuned.traces)
    assert len(set(counts)) == 1


def test_a_large_table_is_not_read_at_each_call():
    class Table(dict):
        reads = 0

        def values(self):
            Table.reads += 1
            return super().values()

    model, x = Sequential([Input((2,)), layers.Dense(2)]), np.ones((2, 2))
    model.tables = {"words": Table((str(n), [n]) for n in range(1000))}
    model.compile("sgd", "mse")
    counts = []
    for _ in range(3):
        model.train_on_batch(x, x), model.predict(x, verbose=0), model(x), model.weights
        counts.append(Table.reads)
    assert len(set(counts)) == 1
    model.tables["words"]["7"] = late = layers.Dense(1)
    assert late in model.layers


def test_nor_is_a_table_of_many_short_rows():
    class Row(list):
        reads = 0

        def __iter__(self):
            Row.reads += 1
            return super().__iter__()

    model = Sequential([Input((2,)), layers.Dense(2)])
    model.table = [[0] * 100, *(Row(range(100)) for _ in range(100))]
    model.predict_on_batch(np.ones((2, 2)))
    before = Row.reads
    model.predict_on_batch(np.ones((2, 2)))
    assert Row.reads == before
    model.table[50][7] = late = layers.Dense(1)
    assert late in model.layers


def test_a_metric_resets_the_plain_variables_that_it_updates(backend):
    class Rows(mirrored.Metric):
        def __init__(self):
            super().__init__(name="rows")
            self.counts, self.weight = {"rows": mirrored.Variable(0.0)}, mirrored.Variable(1.0)

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.counts["rows"].assign_add(ops.sum(ops.ones_like(y_pred)) * self.weight)

        def result(self):
            return self.counts["rows"]

    model, x, metric = Sequential([layers.Dense(1)]), np.ones((8, 1)), Rows()
    model.compile("sgd", "mse", metrics=[Rows()])
    with replicas(backend, 2):
        assert model.fit(x, x, batch_size=4, epochs=3, verbose=0).history["rows"] == [8, 8, 8]
    assert float(metric(x, x)) == 8
    metric.reset_state()
    assert [float(variable) for variable in metric.variables] == [0, 1]
