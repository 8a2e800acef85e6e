import json

import numpy as np
import pytest

from mirrored import layers, ops
from mirrored.layers import Dense, Input
from mirrored.models import Model, Sequential
from tests.helpers import compiled


def copy_of(model):
    copy = type(model).from_config(json.loads(json.dumps(model.get_config())))
    copy.set_weights(model.get_weights())
    return copy


def test_operators_dicts_and_sharing_survive_a_config(rng):
    a, b, shared = Input((3,), name="a"), Input((3,), name="b"), Dense(3)
    inner = Sequential([Input((3,)), shared])
    y = np.arange(3.0) * inner(shared(a)) - ops.mean(b[..., 1:], axis=(1,), keepdims=True)
    model = Model([a, b], {"y": y})
    x = {"b": rng.normal(size=(4, 3)), "a": rng.normal(size=(4, 3))}
    expected = np.arange(3) * shared(shared(x["a"])).numpy() - x["b"][:, 1:].mean(1, keepdims=True)
    for each in (model, copy_of(model)):
        assert len(each.weights) == 2
        np.testing.assert_allclose(each(x)["y"], expected, atol=1e-5)


def test_a_long_chain_needs_no_recursion():
    y = x = Input((1,))
    for _ in range(1100):
        y = y + 1
    assert float(copy_of(Model(x, y))(np.zeros(1))) == 1100


def test_sequential_grows_and_shrinks(rng):
    model = Sequential([Dense(4), Dense(2, name="top")])
    assert not model.built
    model(rng.normal(size=(5, 3)))
    assert (model.input_shape, model.output_shape, model.count_params()) == ((None, 3), (None, 2), 26)
    assert model.pop().name == "top"
    model.add(Dense(7))
    assert model.output_shape == (None, 7)
    assert Sequential([Dense(2, input_dim=3)]).count_params() == 8


def test_a_model_can_start_and_end_inside_another(rng):
    model = Sequential([Input((3,)), Dense(4), Dense(5), Dense(2)])
    middle = Model(model.layers[1].input, model.layers[1].output)
    x = rng.normal(size=(2, 4))
    np.testing.assert_array_equal(copy_of(middle)(x), model.layers[1](x))


def test_subclasses():
    class Wired(Model):
        def __init__(self, units):
            x = Input((3,))
            super().__init__(inputs=x, outputs=Dense(units)(x))

    class Plain(Model):
        def __init__(self):
            super().__init__()
            self.dense, self.input_shape = Dense(2), "mine"

        def call(self, x):
            return self.dense(x)

    assert copy_of(Wired(5)).output_shape == (None, 5)
    plain = Plain()
    plain.build((None, 3))
    assert plain.count_params() == 8


def test_mistakes_are_explained():
    a, b = Input((3,), name="a"), Input((3,), name="b")
    with pytest.raises(ValueError, match=r"'b'.*not among"):
        Model(a, a + b)
    with pytest.raises(ValueError, match=r"'a' must have shape \(None, 3\), but got \(2, 4\)"):
        Model(a, Dense(1)(a))(np.ones((2, 4)))
    with pytest.raises(ValueError, match=r"\['b'\] are missing"):
        Model([a, b], a + b)({"a": np.ones((2, 3))})
    with pytest.raises(TypeError, match="symbolic"):
        np.sum(np.asarray(a))


def test_summary():
    lines = []
    Sequential([Input((3,)), Dense(400, name="d"), layers.BatchNormalization()]).summary(print_fn=lines.append)
    assert ["d", "(Dense)", "(None,", "400)", "1,600"] in [line.split() for line in lines[0].splitlines()]
    assert "Non-trainable params: 800" in lines[0]


@pytest.mark.parametrize("count", [1, 3])
def test_compiled_equals_eager(backend, count, rng):
    tokens = Input((6,), dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(9, 8, mask_zero=True)(tokens))
    x = layers.Add()([x, layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)])
    image = layers.Conv2D(4, 2, activation="relu")(layers.Reshape((6, 4, 2))(x))
    image = layers.MaxPooling2D()(layers.BatchNormalization()(image, training=True))
    both = layers.Concatenate()([layers.Flatten()(image), layers.GlobalAveragePooling1D()(x)])
    model, data = Model(tokens, Dense(3)(both)), rng.integers(0, 9, (7, 6), dtype=np.int32)
    np.testing.assert_allclose(compiled(model, data, backend=backend, count=count), model(data), atol=1e-5)
