"""Random models, written as Keras 2 wrote them, compute what NumPy computes from Keras 2's formulas."""

import numpy as np
import pytest

from mirrored import load_model
from tests.saving import keras2_files as files
from tests.saving.keras2_files import layer

STEPS, WIDTH = 4, 3  # every block keeps this shape, so any two of its weights could be mixed up unnoticed

ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "softsign": lambda x: x / (1 + abs(x)),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
}


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def dense(name, rng):
    activation = pick(rng, ACTIVATIONS)
    entry = files.dense(name, rng, activation=activation)
    kernel, bias = entry.weights.values()
    if rng.random() < 0.3:
        entry = layer("TimeDistributed", name, {"kernel": kernel, "bias": bias}, layer=entry.as_json())
    return entry, lambda x: ACTIVATIONS[activation](x @ kernel + bias)


def convolution(name, rng):
    kernel, padding, rate = rng.normal(size=(3, WIDTH, WIDTH)) / 3, pick(rng, ["same", "causal"]), pick(rng, [1, 2])
    options = {"filters": WIDTH, "kernel_size": [3], "padding": padding, "dilation_rate": [rate], "use_bias": False}

    def run(x):
        padded = np.pad(x, [(0, 0), (rate, rate) if padding == "same" else (2 * rate, 0), (0, 0)])
        return sum(padded[:, tap * rate :][:, :STEPS] @ kernel[tap] for tap in range(3))

    return layer("Conv1D", name, {"kernel": kernel}, **options), run


def pooling(name, rng):
    entry = layer("AveragePooling1D", name, pool_size=[2], strides=[1], padding="same")
    return entry, lambda x: (x + x[:, [*range(1, STEPS), -1]]) / 2


def batch_norm(name, rng):
    gamma, beta, mean, variance = values = rng.uniform(0.5, 1.5, (4, WIDTH))
    weights = dict(zip(["gamma", "beta", "moving_mean", "moving_variance"], values, strict=True))
    entry = layer("BatchNormalization", name, weights, axis=pick(rng, [-1, [2]]), epsilon=0.01)
    return entry, lambda x: (x - mean) / np.sqrt(variance + 0.01) * gamma + beta


def elementwise(name, rng):
    activation = pick(rng, ACTIVATIONS)
    choices = [
        (layer("Activation", name, activation=activation), ACTIVATIONS[activation]),
        (layer("LeakyReLU", name, alpha=0.1), lambda x: np.maximum(x, 0.1 * x)),
        (layer("ThresholdedReLU", name, theta=0.3), lambda x: x * (x > 0.3)),
        (layer("ReLU", name, max_value={"type": "ndarray", "value": 0.5}), lambda x: x.clip(0, 0.5)),
        (layer("Dropout", name, rate=0.5, noise_shape=None, seed=None), lambda x: x),
    ]
    return pick(rng, choices)


def lstm_step(gate, inputs, recurrent, bias, h, c):
    i, f, candidate, o = np.split(inputs + h @ recurrent + bias, 4, -1)
    c = gate(f) * c + gate(i) * np.tanh(candidate)
    return gate(o) * np.tanh(c), c


def gru_step(gate, inputs, recurrent, bias, h, c):
    """With one bias it resets first. With two, it resets after the product."""
    first, second = bias if bias.ndim == 2 else (bias, 0)
    (z, r, candidate), (hz, hr, held) = np.split(inputs + first, 3, -1), np.split(h @ recurrent + second, 3, -1)
    z, r = gate(z + hz), gate(r + hr)
    held = r * held if bias.ndim == 2 else (r * h) @ recurrent[:, -WIDTH:]
    return z * h + (1 - z) * np.tanh(candidate + held), c


def one_direction(kind, gate, rng):
    """The weights as the file has them, and what they compute."""
    step, gates = (lstm_step, 4) if "LSTM" in kind else (gru_step, 3)
    (kernel, recurrent), biases = rng.normal(size=(2, WIDTH, gates * WIDTH)), rng.normal(size=(2, gates * WIDTH))
    bias = biases if kind == "CuDNNGRU" else biases.sum(0)
    stored = kernel, recurrent, bias
    if "CuDNN" in kind:
        stored = files.for_cudnn(kernel, gates), files.for_cudnn(recurrent, gates), biases.ravel()

    def run(x):
        h, c, outputs = np.zeros_like(x[:, 0]), 0, []
        for t in range(STEPS):
            h, c = step(ACTIVATIONS[gate], x[:, t] @ kernel, recurrent, bias, h, c)
            outputs.append(h)
        return np.stack(outputs, 1)

    return dict(zip(["kernel", "recurrent_kernel", "bias"], stored, strict=True)), run


def recurrent(name, rng):
    kind, gate = pick(rng, ["LSTM", "GRU", "CuDNNLSTM", "CuDNNGRU"]), "sigmoid"
    options = {"units": WIDTH, "return_sequences": True, "go_backwards": False}
    if "CuDNN" not in kind:
        gate = pick(rng, ["hard_sigmoid", "sigmoid"])
        options |= {"recurrent_activation": gate, "implementation": 1} | (
            {"reset_after": False} if kind == "GRU" else {}
        )
    (first, forward), (second, backward) = one_direction(kind, gate, rng), one_direction(kind, gate, rng)
    if rng.random() < 0.6:
        return layer(kind, name, first, **options), forward
    halves = {"forward": first, "backward": second}
    weights = {f"{half}_inner/{key}": array for half, arrays in halves.items() for key, array in arrays.items()}
    entry = layer("Bidirectional", name, weights, layer=layer(kind, "inner", **options).as_json(), merge_mode="sum")
    return entry, lambda x: forward(x) + backward(x[:, ::-1])[:, ::-1]


def chain(prefix, rng, count):
    blocks = [dense, dense, convolution, pooling, batch_norm, elementwise, recurrent, recurrent]
    entries, functions = zip(*(pick(rng, blocks)(f"{prefix}{i}", rng) for i in range(count)), strict=True)
    for entry in entries:
        entry.config["trainable"] = bool(rng.random() < 0.7)

    def run(x):
        for function in functions:
            x = function(x)
        return x

    return list(entries), run


def join(name, first, second, rng):
    def merge(kind):
        return layer(kind, name, node=[[first, 0, 0, {}], [second, 0, 0, {}]])

    def operation(function):
        return layer("TFOpLambda", name, node=[[first, 0, 0, {"y": [second, 0, 0], "name": None}]], function=function)

    choices = [(merge("Add"), np.add), (merge("Subtract"), np.subtract), (merge("Maximum"), np.maximum)]
    return pick(rng, [*choices, (operation("__operators__.add"), np.add), (operation("math.multiply"), np.multiply)])


def random_file(path, rng, x):
    """Writes a stack, or a graph with a nested model and a skip connection. Returns its outputs for `x`."""
    version = pick(rng, ["2.1.6", "2.2.4", "2.3.1", "2.2.4-tf", "2.4.0", "2.15.0"])
    stem, run_stem = chain(pick(rng, ["stem_", "stem/", "a/b/"]), rng, rng.integers(1, 4))
    if rng.random() < 0.3:
        files.write(path, stem, version=version, model=files.sequential(x.shape[1:], stem, as_list=version < "2.2"))
        return run_stem(x)
    inner, run_inner = chain(pick(rng, ["inner_", "inner/"]), rng, rng.integers(2, 4))
    joint, combine = join("joint", "stack", stem[-1].name, rng)
    files.write(path, [*stem, files.sequential(x.shape[1:], inner), joint], x.shape[1:], version)
    return combine(run_inner(run_stem(x)), run_stem(x))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(24))
def test_a_random_file_keeps_its_meaning(seed, tmp_path):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(5, STEPS, WIDTH))
    expected = random_file(tmp_path / "old.h5", rng, x)
    model = load_model(tmp_path / "old.h5")
    np.testing.assert_allclose(model(x), expected, atol=2e-5, rtol=2e-5)
    model.save(again := tmp_path / pick(rng, ["new.h5", "new.keras"]))
    np.testing.assert_array_equal(load_model(again)(x), model(x))
