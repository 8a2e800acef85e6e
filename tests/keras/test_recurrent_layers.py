import inspect
from types import SimpleNamespace

import numpy as np
import pytest

import mirrored
from mirrored import GradientTape, ops, tree
from mirrored.layers import recurrent
from tests.helpers import compiled

keras = pytest.importorskip("keras")
jax = pytest.importorskip("jax")

OURS = SimpleNamespace(**vars(mirrored.layers) | {name: getattr(recurrent, name) for name in recurrent.__all__})


def minimal_cell(L):
    k = mirrored if L is OURS else keras

    class Minimal(L.Layer):
        state_size = 3

        def build(self, input_shape):
            self.kernel = self.add_weight(shape=(input_shape[-1], 3))
            self.recurrent_kernel = self.add_weight(shape=(3, 3))

        def call(self, inputs, states):
            h = k.ops.sin(k.ops.matmul(inputs, self.kernel) + k.ops.matmul(states[0], self.recurrent_kernel))
            return h, [h]

    return Minimal()


ALL = {"return_sequences": True, "return_state": True}
# How to make the layer, how many initial states to give it, and whether to give it a mask.
CASES = {
    "simple": (lambda L: L.SimpleRNN(3, "relu", go_backwards=True, **ALL), 1, True),
    "lstm": (lambda L: L.LSTM(3, "softsign", "hard_sigmoid", use_bias=False, **ALL), 2, True),
    "gru": (lambda L: L.GRU(3, recurrent_dropout=1e-9, **ALL), 1, False),
    "gru_reset_before": (lambda L: L.GRU(3, reset_after=False, recurrent_dropout=1e-9), 0, True),
    "zero_output": (lambda L: L.RNN(L.LSTMCell(3), zero_output_for_mask=True, go_backwards=True), 0, True),
    "stack": (lambda L: L.RNN([L.GRUCell(2), L.LSTMCell(3)], **ALL), 0, True),
    "own_cell": (lambda L: L.RNN(minimal_cell(L), **ALL), 1, True),
    "both_ways": (lambda L: L.Bidirectional(L.LSTM(3, **ALL), None), 4, True),
    "ave": (lambda L: L.Bidirectional(L.SimpleRNN(3), "ave", backward_layer=L.GRU(3, go_backwards=True)), 0, False),
    "mul": (lambda L: L.Bidirectional(L.SimpleRNN(3, return_sequences=True), "mul"), 0, False),
    "distributed": (lambda L: L.TimeDistributed(L.Dense(3, "softmax")), 0, True),
    "distributed_statistics": (lambda L: L.TimeDistributed(L.BatchNormalization()), 0, False),
}


@pytest.mark.filterwarnings("ignore:.*destroy the mask")
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_match_keras(rng, name):
    make, state_count, masked = CASES[name]
    ours, theirs = make(OURS), make(keras.layers)
    x, *states = (rng.normal(size=shape).astype("float32") for shape in [(5, 4, 2)] + [(5, 3)] * state_count)
    mask = rng.random((5, 4)) > 0.3
    for layer in (ours, theirs):
        layer.build(x.shape)
    weights = [rng.uniform(0.1, 0.8, w.shape) * rng.choice([-1, 1], w.shape) for w in theirs.weights]
    for layer in (ours, theirs):
        layer.set_weights(weights)

    def options(mask, states):
        return {"training": True} | ({"mask": mask} if masked else {}) | ({"initial_state": states} if states else {})

    def our_results(x, mask, *states):
        with GradientTape() as tape:
            outputs = tree.flatten(ours(x, **options(mask, list(states))))
            loss = sum(ops.sum(ops.sin(y)) for y in outputs)
        return outputs, tape.gradient(loss, [ours.trainable_weights, x, states])

    def their_loss(trainable, x, states):
        others = [variable.value for variable in theirs.non_trainable_variables]
        outputs = tree.flatten(theirs.stateless_call(trainable, others, x, **options(mask, states))[0])
        return sum(keras.ops.sum(keras.ops.sin(y)) for y in outputs), outputs

    their_gradients = jax.jit(jax.grad(their_loss, (0, 1, 2), has_aux=True))
    gradients, outputs = their_gradients([w.value for w in theirs.trainable_variables], x, states)
    found = compiled(our_results, x, mask, *states, count=3)
    for a, b in zip(tree.flatten(found), tree.flatten([outputs, gradients]), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", recurrent.__all__)
def test_signatures_and_config_keys_match_keras(name):
    def described(L):
        cls = getattr(L, name)
        first = {
            "RNN": L.GRUCell(2),
            "StackedRNNCells": [L.GRUCell(2)],
            "Bidirectional": L.GRU(2),
            "TimeDistributed": L.Dense(2),
        }.get(name, 2)
        parameters = [(p.name, p.default) for p in inspect.signature(cls.__init__).parameters.values()]
        return parameters, set(cls(first).get_config()) - {"activity_regularizer"}

    assert described(OURS) == described(keras.layers)


def test_the_forget_bias_starts_as_in_keras():
    layers = [
        L.LSTM(2, bias_initializer=k.initializers.Constant(3)) for L, k in ((OURS, mirrored), (keras.layers, keras))
    ]
    for layer in layers:
        layer.build((None, 4, 2))
    np.testing.assert_array_equal(*(layer.cell.bias.numpy() for layer in layers))
