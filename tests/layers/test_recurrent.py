import json

import numpy as np
import pytest

import mirrored
from mirrored import GradientTape, Input, Model, Sequential, layers, ops
from mirrored.layers.recurrent import (
    GRU,
    LSTM,
    RNN,
    Bidirectional,
    GRUCell,
    LSTMCell,
    SimpleRNN,
    SimpleRNNCell,
    TimeDistributed,
)
from tests.helpers import compiled, program_of, replicas


class Through(layers.Layer):
    """A cell of a user's, which makes a built-in one go step by step."""

    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner, self.state_size = inner, inner.state_size

    def call(self, inputs, states):
        return self.inner(inputs, states)


def sequences(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def gradients_of(layer):
    def gradients(x):
        with GradientTape() as tape:
            y = ops.cast(layer(x, mask=x[:, :, 0] > -0.5, training=True), "float32")
            loss = ops.sum(ops.sin(y))
        return tape.gradient(loss, [x, *layer.trainable_weights])

    return gradients


def tagger():
    tokens = Input((None,), dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(tokens)
    _, *states = LSTM(3, return_state=True, dropout=0.2, recurrent_dropout=0.2)(x)
    x = Bidirectional(GRU(2, return_sequences=True, dropout=0.2))(x)
    x = LSTM(3, return_sequences=True)(x, initial_state=states)
    return Model(tokens, TimeDistributed(layers.Dense(5, "softmax"))(x))


def test_one_answer_on_any_number_of_replicas(backend, rng):
    x, y = rng.integers(0, 9, (9, 3)), rng.integers(0, 5, (9, 3))
    weights = []
    for strategy in (replicas("cpu"), replicas(backend), replicas(backend, 3)):
        mirrored.utils.set_random_seed(1)
        with strategy:
            model = tagger()
            model.compile(mirrored.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
            first = model.get_weights()
            model.fit(x, y, batch_size=7, epochs=10, verbose=0)
        weights.append(model.get_weights())
    for start, reference, *others in zip(first, *weights, strict=True):
        assert np.abs(reference - start).max() > 1e-4
        np.testing.assert_allclose(others, [reference] * 2, atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Bidirectional(LSTM(3, return_sequences=True, recurrent_dropout=0.2)),
        lambda: GRU(3, reset_after=False, dropout=0.2),
        lambda: RNN([GRUCell(3), Through(SimpleRNNCell(2))]),
    ],
)
def test_exchanges_do_not_grow_with_the_length(make):
    def sent(length):
        program = program_of(gradients_of(make()), np.zeros((7, length, 2), "float32"), count=3)
        copies = [i for i in program.instructions if len({b.replica for b in (*i.inputs, *i.outputs)}) > 1]
        return len(copies), sum(i.outputs[0].size for i in copies)

    assert sent(2) == sent(5) != (0, 0)


@pytest.mark.parametrize("kind", [SimpleRNN, LSTM, GRU])
def test_a_step_costs_one_product_each_way(kind):
    def products(length):
        program = program_of(gradients_of(kind(3, return_sequences=True)), np.zeros((4, length, 2), "float32"))
        return sum(instruction.op == "matmul" for instruction in program.instructions)

    assert products(5) - products(4) == 2


@pytest.mark.parametrize("kind", [SimpleRNNCell, LSTMCell, GRUCell])
def test_cells_give_the_same_inside_a_users_cell(rng, kind):
    x, cell = sequences(rng, 5, 4, 2), kind(3, dropout=0.3, recurrent_dropout=0.3, seed=4)
    key, results = cell.seed_generator.state.numpy(), []
    for each in (cell, Through(cell)):
        cell.seed_generator.state.assign(key)
        results.append(compiled(gradients_of(RNN(each, return_sequences=True)), x))
    assert len(results[0]) == 4
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_tape_can_be_asked_twice(rng):
    layer = LSTM(3)

    def twice(x):
        with GradientTape() as tape:
            y = layer(x)
        tape.gradient(y, x)
        return [tape.gradient(y, layer.cell.recurrent_kernel, ops.full(y.shape, scale)) for scale in (1.0, 2.0)]

    once, doubled = compiled(twice, sequences(rng, 4, 3, 2))
    assert np.abs(once).max() > 0.01
    np.testing.assert_allclose(2 * once, doubled, atol=1e-6)


def test_dropout_masks_hold_along_a_sequence_and_change_between_calls():
    x, eye, zero = np.ones((20, 3, 10), "float32"), np.eye(10), np.zeros((10, 10))
    layer = SimpleRNN(10, None, use_bias=False, dropout=0.5, return_sequences=True)
    layer.build(x.shape)
    layer.set_weights([eye, zero])
    first, second = (layer(x, training=True).numpy() for _ in range(2))
    assert set(first.flat) == {0, 2}
    assert (first == first[:, :1]).all()
    assert (first != second).any()
    np.testing.assert_array_equal(layer(x), x)

    layer = SimpleRNN(10, None, use_bias=False, recurrent_dropout=0.5)
    layer.build(x.shape)
    layer.set_weights([eye, eye])
    assert set(layer(x, training=True).numpy().flat) == {1, 1 + 2 + 4}


@pytest.mark.parametrize("batch_size", [4, None])
def test_a_stateful_layer_goes_on_where_it_stopped(backend, rng, batch_size):
    x = sequences(rng, 4, 6, 2)
    model = Sequential([Input((3, 2), batch_size=batch_size), LSTM(3, stateful=True, return_sequences=True)])
    whole = LSTM(3, return_sequences=True)
    expected = whole(x).numpy()
    model.set_weights(whole.get_weights())
    with replicas(backend, 3):
        for _ in range(2):
            halves = model.predict(np.concatenate(np.split(x, 2, 1)), batch_size=4, verbose=0)
            np.testing.assert_allclose(np.concatenate(np.split(halves, 2), 1), expected, atol=1e-5)
            np.testing.assert_allclose(model.layers[0].states[0], expected[:, -1], atol=1e-5)
            model.layers[0].reset_states()


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision_gradients_are_close(backend, rng, policy):
    x, exact, half = sequences(rng, 5, 4, 2), GRU(8), GRU(8, dtype=policy)
    expected = compiled(gradients_of(exact), x)
    assert half(x).dtype == policy.removeprefix("mixed_")
    half.set_weights(exact.get_weights())
    for found, wanted in zip(compiled(gradients_of(half), x, backend=backend, count=2), expected, strict=True):
        assert found.dtype == "float32"
        np.testing.assert_allclose(found, wanted, atol=0.03 * np.abs(wanted).max())


def test_the_cell_state_takes_additions_too_small_for_half_precision():
    layer = LSTM(1, "linear", dtype="mixed_bfloat16")
    layer.build((1, 64, 1))
    layer.set_weights([np.zeros((1, 4)), np.zeros((1, 4)), np.array([30, 30, 2**-10, 30])])
    y = layer(np.zeros((1, 64, 1)), initial_state=[np.ones((1, 1))] * 2)
    assert float(y) == 1 + 64 * 2**-10


def test_masks_pass_through_sequences_only(rng):
    tokens = np.array([[1, 2, 0], [0, 3, 4]])
    x = layers.Embedding(5, 2, mask_zero=True)(tokens)
    y, state = GRU(2, return_sequences=True, return_state=True)(x)
    for masked in (y, *Bidirectional(GRU(2, return_sequences=True), None)(x), TimeDistributed(layers.Dense(2))(x)):
        np.testing.assert_array_equal(masked.mask, tokens != 0)
    assert state.mask is None
    assert GRU(2)(x).mask is None


def test_symbolic_shapes():
    x = Input((None, 2))
    outputs = Bidirectional(LSTM(3, return_sequences=True, return_state=True))(x)
    assert [y.shape for y in outputs] == [(None, None, 6)] + [(None, 3)] * 4
    assert GRU(4, return_sequences=True, go_backwards=True).compute_output_shape((None, 9, 2)) == (None, 9, 4)
    assert TimeDistributed(layers.Conv1D(4, 3))(Input((None, 5, 2))).shape == (None, None, 3, 4)


def test_a_saved_model_predicts_the_same(rng, tmp_path):
    model, x = tagger(), rng.integers(0, 9, (4, 3))
    model.save(tmp_path / "model.h5")
    np.testing.assert_array_equal(mirrored.load_model(tmp_path / "model.h5")(x), model(x))


def test_configs_round_trip():
    stack = RNN([LSTMCell(2, dropout=0.1), GRUCell(3, reset_after=False)], return_state=True)
    for layer in (stack, Bidirectional(stack, "mul"), TimeDistributed(SimpleRNN(2, "relu", seed=3))):
        config = json.loads(json.dumps(layers.serialize(layer)))
        assert layers.serialize(layers.deserialize(config)) == config


def test_keras_2_conventions(rng):
    config = {"units": 3, "time_major": False, "implementation": 2, "batch_input_shape": [None, 4, 2], "name": "old"}
    layer = Bidirectional.from_config({"layer": {"class_name": "GRU", "config": config}})
    assert (layer.forward_layer.name, layer.backward_layer.go_backwards) == ("forward_old", True)
    x, states = sequences(rng, 5, 4, 2), list(sequences(rng, 2, 5, 3))
    np.testing.assert_array_equal(layer([x, *states]), layer(x, initial_state=states))


def test_a_frozen_layer_freezes_what_it_holds():
    frozen = [LSTM(2, return_sequences=True, trainable=False), TimeDistributed(layers.Dense(2), trainable=False)]
    model = Sequential([Input((3, 2)), *frozen, Bidirectional(GRU(2), trainable=False)])
    assert (len(model.weights), len(model.trainable_weights)) == (11, 0)


X = np.zeros((2, 3, 4), "float32")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: LSTM(0), "`units`"),
        (lambda: LSTM(2, dropout=2), "`dropout`"),
        (lambda: LSTM(2, time_major=True), "time_major"),
        (lambda: LSTM(2)(X[0]), "3 axes"),
        (lambda: LSTM(2)(X[:, :0]), "at least one time step"),
        (lambda: LSTM(2)(X, initial_state=np.zeros((2, 2))), "`initial_state`"),
        (lambda: LSTM(2)(X, mask=np.ones((2, 4))), "`mask`"),
        (lambda: list(map(LSTM(2), [X, X[..., :3]])), "expected size 4"),
        (lambda: list(map(GRU(2, stateful=True), [X, X[:1]])), "states for 2 rows"),
        (lambda: RNN(layers.Dense(2)), "`state_size`"),
        (lambda: RNN(LSTM(2)), "not a layer such as"),
        (lambda: Bidirectional(layers.Dense(2)), "recurrent layer"),
        (lambda: Bidirectional(GRU(2), "max"), "`merge_mode`"),
        (lambda: Bidirectional(GRU(2), backward_layer=GRU(2)), "same way"),
        (lambda: Bidirectional(GRU(2), backward_layer=GRU(2, go_backwards=True, return_state=True)), "return_state"),
        (lambda: Bidirectional(GRU(2), "sum", backward_layer=GRU(1, go_backwards=True))(X), "one shape"),
        (lambda: Bidirectional(GRU(2))(X, initial_state=[np.zeros((2, 2))]), "both directions"),
        (lambda: TimeDistributed(abs), "needs a layer"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
