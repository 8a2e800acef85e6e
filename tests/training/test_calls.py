"""Calls of models, layers and ops outside a step, on fake cards. NumPy, under `device("cpu")`, is the reference."""

import gc
import math
import multiprocessing
import pickle
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mirrored
from mirrored import layers, ops
from mirrored.devices import cards
from mirrored.runtime import offloading, pending
from mirrored.training.functions.purity import pure_functions

SCALE = 2.0
SEEN = []


@pytest.fixture
def gpus(machine, monkeypatch):
    """Two cards, for which small tensors count as large."""
    monkeypatch.setattr(offloading, "HEAVY", 1000)
    monkeypatch.setattr(pending, "_LARGE", 16)
    return machine(2, computes=True)


@pytest.fixture
def x(rng):
    return rng.normal(size=(6, 16)).astype("float32")


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-5, atol=1e-5)


def on_both(script, scope):
    """What `script` returns in `scope` must be what it returns in NumPy."""
    results = []
    for each in (mirrored.device("cpu"), scope):
        mirrored.utils.set_random_seed(0)
        with each:
            results.append(mirrored.tree.flatten(script()))
    for expected, actual in zip(*results, strict=True):
        close(actual, expected)


def mlp(*middle):
    return mirrored.Sequential([mirrored.Input((16,)), layers.Dense(16, "relu"), *middle, layers.Dense(4, "softmax")])


class Residual(mirrored.Model):
    def __init__(self):
        super().__init__()
        self.blocks, self.factor = [layers.Dense(16) for _ in range(2)], 0.5

    def call(self, x, training=False):
        skips = []
        for block in self.blocks:
            skips.append(x)
            x += ops.nn.relu(block(x)) * self.factor * SCALE / math.sqrt(x.shape[-1])
        self.add_loss(ops.mean(x))
        return layers.add([x, skips.pop()])


@pytest.mark.parametrize("count", [1, 2])
def test_training_calls_update_statistics_draw_anew_and_leave_their_losses(gpus, x, count):
    def script():
        regularized = layers.Dense(16, activity_regularizer="l2")
        model = mlp(layers.BatchNormalization(), layers.Dropout(0.5), regularized, layers.GaussianNoise(0.1))
        outputs = [(model(x, training=flag), model.losses) for flag in (True, True, False, True)]
        loss = mirrored.losses.SparseCategoricalCrossentropy()(np.zeros(6), model(x * 1000))  # needs the logits
        return outputs, loss / 1000, model.get_weights(), mirrored.random.normal((3,))

    on_both(script, mirrored.MirroredStrategy(range(count), sync_batch_norm=False))
    assert len(gpus.replays) == 5
    assert gpus.contexts == set(range(count))


def test_masks_go_in_and_come_out(gpus, rng):
    tokens = rng.integers(0, 4, (5, 7))

    def script():
        embedding, lstm = (
            layers.Embedding(4, 16, mask_zero=True),
            layers.LSTM(8, return_sequences=True, dropout=0.3, recurrent_dropout=0.3),
        )
        model = mirrored.Sequential([mirrored.Input((None,), dtype="int32"), embedding, lstm])
        return model(tokens, training=True), model(tokens).mask, lstm(embedding(tokens)), lstm(embedding(tokens)).mask

    on_both(script, mirrored.device(0))
    assert len(gpus.replays) == 4


def test_attention_is_one_program_though_its_dropout_is_never_built(gpus, x):
    def script():
        inputs = mirrored.Input((2, 8))
        return mirrored.Model(inputs, layers.MultiHeadAttention(2, 8)(inputs, inputs) + inputs)(x.reshape(6, 2, 8))

    on_both(script, mirrored.device(0))
    assert len(gpus.replays) == 1


def test_a_repeated_call_runs_no_python_and_follows_changes(gpus, x, monkeypatch):
    def script():
        monkeypatch.setitem(globals(), "SCALE", 2.0)
        model = Residual()
        results = [model(x), model(x), model.losses]
        model.factor = 3.0
        results.append(model(x))
        monkeypatch.setitem(globals(), "SCALE", -1.0)
        results.append(model(x))
        model.blocks[0].kernel.assign(np.eye(16))
        model.blocks.reverse()
        results.append(model(x))
        graphs, blamed = len(gpus.graphs), []
        with monkeypatch.context() as patch:
            patch.setattr("mirrored.layers.layer.masks.pass_masks", blamed.append)
            results += [model(x + 1), model.losses]
        assert len(gpus.graphs) == graphs
        assert bool(blamed) != bool(gpus.replays)
        return results

    on_both(script, mirrored.device(0))


def test_an_attribute_that_keeps_changing_stops_the_compiling(gpus, x):
    model = Residual()
    for step in range(14):
        model.factor, graphs = step / 10, len(gpus.graphs)
        with mirrored.device("cpu"):
            expected = model(x)
        close(model(x), expected)
    assert len(gpus.graphs) == graphs


def test_python_that_looks_at_values_or_has_effects_runs_every_time(gpus, x, capsys):
    class Curious(Residual):
        def call(self, x):
            self.hidden = self.blocks[0](x)
            print(f"{ops.max(self.hidden):.2f}")
            sign = 1 if ops.sum(self.hidden) > 0 else -1
            return self.blocks[1](self.hidden * sign + np.asarray(self.hidden).mean())[1:, ::2]

    class Branching(Residual):
        def call(self, x):
            return self.blocks[0](x) if float(ops.sum(x)) > 0 else self.blocks[1](x)

    def script():
        curious, branching = Curious(), Branching()
        return [(curious(x * k), curious.hidden, branching(x * k)) for k in (1, -1, 2, -2)]

    on_both(script, mirrored.device(0))
    printed = capsys.readouterr().out.split()
    assert len(printed) == 8
    assert printed[:4] == printed[4:]
    assert len(gpus.replays) >= 12


def _appends(self, x):
    self.history.append(1)


def _appends_by_alias(self, x):
    history = self.history
    history.append(1)


def _extends_in_place(self, x):
    history = self.history
    history += [1]


def _counts(self, x):
    self.count += 1


def _stores(self, x):
    SEEN[0] = x


def _catches(self, x):
    try:
        return float(x)
    except TypeError:
        return 0.0


def _fills_its_own(self, x):
    outputs = {}
    outputs["mean"] = [mirrored.ops.mean(x) * np.sqrt(k) for k in range(self.count)]
    return outputs


@pytest.mark.parametrize(
    ("call", "is_pure"),
    [
        *[(call, False) for call in (_appends, _appends_by_alias, _extends_in_place, _counts, _stores, _catches)],
        (lambda self, x: print(x), False),
        (lambda self, x: SEEN.append(x), False),
        (lambda self, x: x + np.random.default_rng().random(), False),
        (lambda self, x: x + self.rng.random(), False),
        (lambda self, x: x * time.time(), False),
        (lambda self, x: self.helper(x), False),
        (lambda self, x: self.inner(x), True),
        (lambda self, x: self.patched(x), False),
        (lambda self, x: layers.Dense(3)(x), False),
        (lambda self, x: self.inner.set_weights([]), False),
        (lambda self, x: self.inner.losses, False),
        (lambda self, x: mirrored.utils.set_random_seed(0), False),
        (lambda self, x: ops.custom_gradient(_appends)(x), False),
        (lambda self, x: mirrored.random.dropout(x, 0.5) * SCALE, True),
        (_fills_its_own, True),
    ],
)
def test_which_python_counts_as_having_effects(call, is_pure):
    layer = type("Custom", (layers.Layer,), {"call": call, "helper": _counts})()
    layer.history, layer.count, layer.rng, layer.inner = [], 0, np.random.default_rng(), layers.ReLU()
    if "patched" in call.__code__.co_names:
        layer.patched = types.MethodType(_appends, layer)
    layer.built = layer.inner.built = True
    assert (pure_functions(layer) is not None) == is_pure


@pytest.mark.parametrize("wrap", [layers.Lambda, layers.Activation])
def test_a_function_with_effects_in_a_built_in_layer_runs_every_time(gpus, x, wrap):
    calls = []
    model = mlp(wrap(lambda x: (calls.append(1), x)[1]))
    calls.clear()
    model(x), model(x), model(x)
    assert len(calls) == 3


def test_bad_input_raises_at_the_call_and_as_in_numpy(gpus, rng):
    model = mirrored.Sequential([mirrored.Input((7,)), layers.Embedding(4, 16), layers.Dense(8)])
    tokens = rng.integers(0, 4, (5, 7))
    good = model(tokens)
    for bad in (tokens + 3, tokens[:, :2]):
        with pytest.raises(ValueError, match="Layer") as expected, mirrored.device("cpu"):
            model(bad)
        with pytest.raises(ValueError, match="Layer") as raised:
            model(bad)
        assert str(raised.value) == str(expected.value)
    with pytest.raises(IndexError):
        good[5]
    with pytest.raises(ValueError, match="out of range"):
        ops.take(good, ops.argmax(good * 2) + 10**6)
    close(model(tokens), good)
    assert len(gpus.replays) >= 3


def test_ops_wait_until_they_are_read_and_share_a_program_by_structure(gpus, x, rng):
    w = mirrored.Variable(rng.normal(size=(16, 16)))
    for scale in (1.0, 2.0, -3.0):
        before, replays = w.numpy(), len(gpus.replays)
        hidden = ops.matmul(x, w)
        total = ops.sum(ops.tanh(hidden * scale), axis=1)
        w.assign(before + 1)
        assert len(gpus.replays) == replays
        close(total, np.tanh(x @ before * scale).sum(1))
        close(hidden, x @ before)
        assert len(gpus.replays) == replays + 1
    assert len(gpus.graphs) == 1


def test_rows_of_a_result_compile_nothing_and_a_long_chain_runs_unread(gpus, x, monkeypatch):
    model = mlp()
    y = model(x)
    close([row.sum() for row in y], np.ones(6))
    assert len(gpus.graphs) == 1
    monkeypatch.setattr(pending, "_MOST_DEPTH", 4)
    total = ops.matmul(x, np.eye(16))
    for _ in range(20):
        total = total + 1
    assert len(gpus.replays) == 2
    close(total, x + 20)


def test_results_work_as_tensors_do(gpus, x):
    model = mlp()
    with mirrored.device("cpu"):
        expected = model(x)
    for make in (lambda: model(x), lambda: model(x) * 1):
        for read in (lambda y: pickle.loads(pickle.dumps(y)), mirrored.Variable, lambda y: y.tolist(), np.array):
            close(read(make()), expected)
        assert repr(make()).startswith("Tensor([[")
        assert float(make()[0, 0]) == pytest.approx(float(expected[0, 0]))
        y = make()
        with mirrored.GradientTape() as tape:
            total = ops.sum(y * y)
        close(tape.gradient(total, y), 2 * expected)
        close(mirrored.function(lambda y: y + 1)(make()), expected + 1)
    close(pickle.loads(pickle.dumps(model(x))).logits[1], expected.logits[1])


def test_small_work_and_initializers_do_not_start_cuda(machine, x):
    fake, model = machine(2, computes=True), mlp()
    assert float(ops.sum(model(x)) + ops.mean(ops.zeros((1000, 1000)) * 2)) == pytest.approx(6)
    mirrored.Variable(lambda shape, dtype: ops.matmul(*[np.ones(shape)] * 2), (700, 700))
    assert cards._startup().pid is None
    assert not fake.contexts


def test_a_call_runs_where_the_model_is_and_touches_no_other_card(machine, x):
    fake = machine(2, computes=True)
    with mirrored.device(1):
        model = mlp()
    close(model(x), model.predict_on_batch(x))
    assert (len(fake.replays), fake.contexts) == (2, {1})
    model.run_eagerly = True
    model(x)
    assert len(fake.replays) == 2


def test_threads_take_a_gpu_only_if_the_model_is_there(gpus, x):
    model, batches = mlp(), [x + k for k in range(8)]
    with ThreadPoolExecutor(4) as pool:
        expected = list(pool.map(model, batches))
        assert not gpus.contexts
        model(x)
        close(list(pool.map(lambda batch: np.asarray(model(batch) + 0), batches)), expected)
    assert len(gpus.replays) >= 9


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_use_the_model_and_its_results(gpus, x):
    model, context = mlp(), multiprocessing.get_context("fork")
    results, (receiver, sender) = [model(x), model(x) * 1], context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send([*results, model(x)]))
    child.start()
    child.join(30)
    assert child.exitcode == 0
    close(receiver.recv(), [model(x)] * 3)


def test_memory_goes_with_the_model_and_a_lack_of_it_is_no_error(gpus, x):
    model = mlp()
    expected = np.asarray(model(x))
    held = gpus.bytes_on(0)
    twin = pickle.loads(pickle.dumps(model))
    del model
    gc.collect()
    assert held > 0 == gpus.bytes_on(0)
    mirrored.set_memory_limit(64)
    with pytest.warns(UserWarning, match="runs in NumPy"):
        close(twin(x), expected)


def test_a_step_takes_the_memory_of_calls_if_it_has_to(gpus, rng):
    model, x = mlp(), rng.normal(size=(50_000, 16)).astype("float32")
    expected = np.asarray(model(x))
    mirrored.set_memory_limit(gpus.bytes_on(0) + (8 << 20), [0])
    close(model.predict_on_batch(x), expected)
