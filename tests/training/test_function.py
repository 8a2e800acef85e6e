"""`mirrored.function`."""

import gc
import pickle
import types
import warnings
import weakref
from collections import namedtuple
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mirrored
from mirrored import layers, ops, optimizers
from mirrored.backends.numpy.backend import NumpyBackend
from mirrored.devices.memory import OutOfMemoryError, budget_of
from mirrored.runtime.function import Function
from tests.helpers import replicas
from tests.test_promises import assert_close, assert_mirrored
from tests.training.models import batches_of, classifier, table, trained

X, Y = table()
Pair = namedtuple("Pair", "first second")


def unbuilt():
    mirrored.utils.set_random_seed(3)
    stack = [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.25), layers.Dense(3, "softmax")]
    return mirrored.Sequential(stack)


def training_step(model, optimizer):
    @mirrored.function
    def step(x, y):
        with mirrored.GradientTape() as tape:
            loss = ops.mean(mirrored.losses.sparse_categorical_crossentropy(y, model(x, training=True)))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return step


def counted(f, **options):
    """The compiled function, and a list with an item for each trace."""
    traces = []

    def body(x, *constants):
        traces.append(1)
        return f(x, *constants)

    return mirrored.function(body, **options), traces


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("accumulation", [None, 2])
def test_a_loop_learns_what_fit_does(backend, count, accumulation):
    wanted = unbuilt()
    wanted.compile(
        optimizers.SGD(0.05, 0.9, gradient_accumulation_steps=accumulation), "sparse_categorical_crossentropy"
    )
    with replicas("cpu"):
        wanted_losses = [wanted.train_on_batch(*batch) for batch in batches_of(X, Y) * 3]
    model = unbuilt()
    model.optimizer = optimizers.SGD(0.05, 0.9, gradient_accumulation_steps=accumulation)
    step = training_step(model, model.optimizer)
    with replicas(backend, count):
        losses = [step(*batch) for batch in batches_of(X, Y) * 3]  # the last batch has two rows
    assert_close([*model.get_weights(), list(map(float, losses))], [*wanted.get_weights(), wanted_losses])
    assert_mirrored(model, count)


@pytest.mark.parametrize("options", [{"shard_weights": True, "recompute": True}, {"batch_split": [1, 5, 2]}])
def test_functions_share_a_model_under_any_strategy(options):
    def results(strategy):
        mirrored.utils.set_random_seed(3)
        model = mirrored.Sequential([layers.Dense(600, "tanh"), layers.Dense(600, "tanh"), layers.Dense(3, "softmax")])
        step, squash, forward = training_step(model, optimizers.SGD(0.01)), *map(mirrored.function, (ops.tanh, model))
        with strategy:
            return [np.asarray(result) for _ in range(2) for result in (step(squash(X), Y), forward(X))]

    assert_close(results(mirrored.MirroredStrategy(["cpu"] * 3, **options)), results(replicas("cpu")))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("rows", [1, 2, 7])
def test_nests_and_whole_arguments(backend, count, rows, rng):
    @mirrored.function(whole=["table", "scale"])
    def f(batch, table, *, scale, name):
        product = batch["x"] @ table[0] * scale + batch["pair"].second[:, None]
        return {
            "rows": Pair(product, product[::-1]),
            "total": [ops.sum(product, 0) + table[1]],
            "name": name,
            "no": None,
        }

    x, table = rng.normal(size=(rows, 4)), [rng.normal(size=(4, rows)), rng.normal(size=rows)]
    with replicas(backend, count):
        found = f({"x": pd.DataFrame(x), "pair": Pair(None, np.arange(rows))}, table, scale=2, name="a")
    product = x @ table[0] * 2 + np.arange(rows)[:, None]
    assert (list(found), found["name"], found["no"]) == (["rows", "total", "name", "no"], "a", None)
    assert found["rows"].first.dtype == "float32"
    assert_close(
        map(np.asarray, [*found["rows"], *found["total"]]), [product, product[::-1], product.sum(0) + table[1]]
    )


def test_no_arrays_and_no_results(backend):
    total = mirrored.Variable(1.0)

    @mirrored.function
    def double():
        total.assign(total * 2)

    add = mirrored.function(lambda variable, amount: variable.assign_add(amount))
    with replicas(backend, 2):
        assert double() is None
        results = [add(total, 2), add(total, np.array(0.5)), add(total, 2)]
    assert [*map(float, results), float(total)] == [4, 4.5, 6.5, 6.5]


def test_constants_choose_the_program():
    @dataclass(frozen=True)
    class Options:
        factor: float

    f, traces = counted(lambda x, c: x * (c.factor if isinstance(c, Options) else c))
    ones = np.ones(2, "int32")
    for _ in range(2):
        results = [f(ones, c) for c in (1, 1.0, 0.0, -0.0, float("nan"), Options(2), Options(3))]
        assert [repr(y.item(0)) for y in results] == ["1", "1.0", "0.0", "-0.0", "nan", "2", "3"]
    assert len(traces) == 7
    f(ones[:1], 1), f(ones.astype("uint8"), 1), f(ones + 1, 1)
    assert len(traces) == 9


def test_constants_that_keep_changing_get_one_warning_and_whole_numbers_none():
    with pytest.warns(UserWarning, match=r"compiled 10 times.*constants\[0\]") as caught:
        assert [float(f(X, n)) for f in [counted(lambda x, n: ops.max(x) * n)[0]] for n in range(40)][-1] == 3 * 39
    assert [warning.filename for warning in caught] == [__file__]
    f, traces = counted(lambda x, n: ops.max(x) * n, whole="constants")
    assert [float(f(X, n / 2)) for n in range(12)] == [1.5 * n for n in range(12)]
    assert len(traces) == 1


def test_it_is_traced_anew_when_what_it_read_has_changed():
    factor, options, model = 2, types.SimpleNamespace(shift=0), classifier()
    f = mirrored.function(lambda x, options: ops.max(x) * factor + options.shift)
    assert float(f(X, options)) == 6
    factor = 3
    assert float(f(X, options)) == 9
    options.shift = 1
    assert float(f(X, options)) == 10

    step = training_step(model, optimizers.SGD(0.1))
    step(X, Y)
    model.layers[0].trainable, before = False, model.get_weights()
    step(X, Y)
    assert [np.array_equal(*pair) for pair in zip(before, model.get_weights(), strict=True)] == [1, 1, 0, 0]


class Runner:
    def __init__(self, factor):
        self.factor, self.steps, self.traces, self.weight = factor, 0, [], mirrored.Variable(1.0)

    @property
    def doubled(self):
        return 2 * self.factor

    @mirrored.function
    def run(self, x):
        self.traces.append(1)
        return ops.max(x) * self.doubled * self.weight


def test_a_method_sees_its_own_instance_and_does_not_keep_it():
    first, second = Runner(1), Runner(2)
    for first.steps in range(3):  # an attribute that it does not read
        assert [float(first.run(X)), float(second.run(X))] == [6, 12]
    first.factor = 5
    assert (float(first.run(X)), len(first.traces)) == (30, 2)
    gone = [weakref.ref(first), weakref.ref(first.weight.storage)]
    del first
    gc.collect()
    assert [reference() for reference in gone] == [None, None]


def test_inside_a_step_a_layer_or_another_function_it_is_part_of_that(backend):
    squared = mirrored.function(lambda x, power=2: x**power)

    class Squaring(layers.Layer):
        @mirrored.function
        def call(self, x, training=False):
            return squared(x) if training else x

    class Own(mirrored.Sequential):
        train_step = mirrored.function(mirrored.Sequential.train_step)

    @mirrored.function
    def slope(x):
        with mirrored.GradientTape() as tape:
            y = Squaring()(x, training=True) + squared(x, 3)
        return tape.gradient(y, x)

    def train(cls, layer):
        mirrored.utils.set_random_seed(1)
        model = cls([mirrored.Input((4,)), layers.Dense(2, "tanh"), layer, layers.Dense(1)])
        model.compile("sgd", "mse")
        return trained(model, X, Y).get_weights()

    with replicas(backend, 2):
        assert_allclose(slope(X), 2 * X + 3 * X**2)
        assert_close(train(Own, layers.Lambda(squared)), train(mirrored.Sequential, Squaring()), tolerance=0)
    assert_array_equal(Squaring()(X, training=True), X**2)


def test_masks_pass_in_and_out(backend):
    embedding, pooling = layers.Embedding(4, 2, mask_zero=True), layers.GlobalAveragePooling1D()
    tokens = np.array([[1, 2, 0], [3, 0, 0], [1, 1, 2]])
    with replicas(backend, 2):
        pooled = mirrored.function(pooling)(mirrored.function(embedding)(tokens))
    assert_allclose(pooled, pooling(embedding(tokens)), rtol=1e-6)


def test_float64_stays_where_a_model_needs_it():
    model = mirrored.Sequential([layers.IntegerLookup(vocabulary=[20_000_000, 20_000_001])])
    assert mirrored.function(lambda x: model(x))(np.array([[20_000_001.0]])).item() == 2
    wide = layers.Identity(dtype="float64")
    assert mirrored.function(lambda x, layer: layer(x))(np.array([1 + 1e-12]), wide).item() == 1 + 1e-12


@pytest.fixture
def transfers(monkeypatch):
    """The sizes of the copies to and from the host."""
    sizes = []

    def noting(method):
        return lambda self, replica, block, array: (sizes.append(array.nbytes), method(self, replica, block, array))

    for name in ("write", "download"):
        monkeypatch.setattr(NumpyBackend, name, noting(getattr(NumpyBackend, name)))
    return sizes


@pytest.mark.parametrize("count", [1, 3])
def test_results_stay_on_the_devices(count, transfers):
    @mirrored.function(whole="total")
    def f(x, total):
        return x * 2 - total, total + ops.mean(x, 0)

    wanted, kept = (X, X[0]), []
    with replicas("cpu", count):
        x, total = f(*wanted)
        transfers.clear()
        for _ in range(4):
            kept.append(x)
            x, total = f(x, total)
        assert transfers == []
        # What every replica has whole can be split where it is. What is split must be gathered.
        rows, sums = f(total, 0), f(X[:1], x)
    for earlier in [*kept, x]:
        wanted = wanted[0] * 2 - wanted[1], wanted[1] + wanted[0].mean(0)
        assert_close([np.asarray(earlier)], wanted[:1], 1e-4)
    assert_close([np.asarray(rows[0]), np.asarray(sums[1])], [2 * wanted[1], wanted[0] + X[0]], 1e-4)
    assert_array_equal(pickle.loads(pickle.dumps(x)), x)
    assert_array_equal(mirrored.Variable(x) + 1, x + 1)


def test_it_runs_where_its_model_does(monkeypatch):
    used, load = [], NumpyBackend.load
    monkeypatch.setattr(
        NumpyBackend, "load", lambda self, *rest: (used.append(len(self.devices)), load(self, *rest))[1]
    )
    with replicas("cpu", 3):
        model = classifier()
    f = mirrored.function(lambda x: model(x))
    first = f(X)
    with replicas("cpu", 2):
        assert_allclose(f(X), first, rtol=1e-5)
    f(X[:9]), model.predict_on_batch(X)
    assert used == [3, 2, 2, 2]


def test_it_travels_to_other_processes():
    f = mirrored.function(lambda x: x + 1)
    f(X)
    assert_array_equal(pickle.loads(cloudpickle.dumps(f))(X), X + 1)
    assert pickle.loads(pickle.dumps(Runner.run)) is Runner.run


def test_bad_data_raise_and_change_nothing(backend):
    model = classifier()
    step, before = training_step(model, optimizers.Adam()), model.get_weights()
    with replicas(backend, 2):
        with pytest.raises(ValueError, match="Label 3"):
            float(step(X, Y + 1))
        assert_close(model.get_weights(), before, tolerance=0)
        assert np.isfinite(float(step(X, Y)))


def test_on_cards_results_feed_the_next_call_and_errors_come_late(machine):
    record = machine(2, computes=True)
    model, wanted = classifier(), classifier()
    step, squash = training_step(model, optimizers.SGD(0.1)), mirrored.function(ops.tanh)
    with mirrored.MirroredStrategy():
        losses = [step(squash(x), y) for x, y in batches_of(X[:24], Y[:24])]
        failed = step(X[:8], Y[:8] + 3)
        with pytest.raises(ValueError, match=r"(?s)Label.*previous call of `step`"):
            step(X[:8], Y[:8])
        with pytest.raises(ValueError, match="Label"):
            float(failed)
        losses.append(step(squash(X[24:32]), Y[24:32]))
    with replicas("cpu"):
        wanted_losses = [wanted.train_on_batch(np.tanh(x), y)[0] for x, y in batches_of(X[:32], Y[:32])]
    assert_close([*model.get_weights(), list(map(float, losses))], [*wanted.get_weights(), wanted_losses])
    assert not record.races


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: mirrored.function(lambda x, w: x)(X, [X.T]), ValueError, r"`x` has 50; `w\[0\]` has 4.*whole"),
        (lambda: mirrored.function(lambda x: x)(X[:0]), ValueError, "`x` is empty"),
        (lambda: mirrored.function(lambda x: x)(np.array(["a"])), ValueError, "`x` must hold real numbers"),
        (lambda: mirrored.function(lambda x: x)(X, X), TypeError, "<lambda>.*too many"),
        (lambda: mirrored.function(lambda x: x, whole="y"), ValueError, r"has \['x'\], but got \['y'\]"),
        (lambda: mirrored.function("x"), TypeError, "takes a function"),
        (lambda: mirrored.function(lambda x: x if ops.sum(x) else 0)(X), TypeError, "has no value yet"),
        (lambda: mirrored.function(lambda x: types.SimpleNamespace(y=x))(X), TypeError, "returned a SimpleNamespace"),
    ],
)
def test_mistakes(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_a_batch_that_does_not_fit_gets_advice():
    f = mirrored.function(lambda x, table: ops.sum(ops.tanh(x @ table) @ ops.transpose(table)), whole="table")
    x, table = np.ones((4096, 4), "float32"), np.ones((4, 4096), "float32")
    gc.collect()
    mirrored.set_memory_limit(budget_of(mirrored.device("cpu")).used + (32 << 20), ["cpu"])
    try:
        with replicas("cpu"), warnings.catch_warnings(action="error"):
            with pytest.raises(OutOfMemoryError, match="would fit") as caught:
                f(x, table)
            assert float(f(x[: caught.value.batch_size], table)) > 0
    finally:
        mirrored.set_memory_limit(None, ["cpu"])


@pytest.mark.parametrize("depth", range(1, 10))
def test_a_function_is_traced_once_however_deep_its_helpers_go(depth, monkeypatch):
    class Settings:
        factor = 2.0

        def apply(self, x):
            return x * self.factor

    def wrapped(inner, settings, method):
        return lambda x: method(inner(x)) * settings.factor / 4

    helper, traces, trace = ops.negative, [], Function._trace
    for _ in range(depth):
        helper = wrapped(helper, Settings(), Settings().apply)
    monkeypatch.setattr(Function, "_trace", lambda *arguments: traces.append(1) or trace(*arguments))
    step = mirrored.function(helper)
    assert [np.asarray(step(np.ones(2))).tolist() for _ in range(3)] == [[-1, -1]] * 3
    assert len(traces) == 1
