"""Files of every format cross over to real Keras, and back."""

import numpy as np
import pytest

import mirrored
from tests.keras.quick import keras_on_numpy

keras = keras_on_numpy()
pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.filterwarnings("error:.*(Skipping|afresh|not the state)"),
]


def bare_ops(K):
    x = K.Input((4, 3))
    y = K.ops.mean(K.layers.Dense(3)(x) * 2, axis=1, keepdims=True) - abs(x) / 3
    y = K.ops.concatenate([y[:, 1:, ...], K.ops.einsum("bti,btj->bij", x, y)], axis=1)
    y = K.ops.reshape(K.ops.clip(K.ops.pad(y, [(0, 0), (0, 1), (0, 0)]), -1, 1), (-1, 21))
    y = (y + 3).reshape((-1, 1, 21)).squeeze(1)  # the op `Add`, next to the layer of that name
    return K.Model(x, K.layers.Add()([y, K.ops.cast(y > 3, "float32")]))


def sequences(K):
    L, x = K.layers, K.Input((4, 3))
    y = L.Bidirectional(L.LSTM(2, return_sequences=True))(L.TimeDistributed(L.Dense(3))(x))
    y = L.LayerNormalization(axis=[1, 2])(L.MultiHeadAttention(2, 2)(y, y))
    return K.Model(x, L.GRU(2)(y))


def nested(K):
    L, x, inner = K.layers, K.Input((4, 3)), K.Input((4, 3))
    shared = L.Dense(3)
    block = K.Model(inner, L.BatchNormalization()(L.Dense(3, trainable=False)(inner)))
    return K.Model(x, K.Sequential([L.Flatten(), L.Dense(2)])(shared(block(block(shared(x))))))


def stack(K):
    return K.Sequential([K.Input((4, 3)), K.layers.Dense(4, "relu"), K.layers.Dense(2)])


def half(K):
    return K.Sequential([K.Input((4, 3)), K.layers.Dense(4, dtype="mixed_float16"), K.layers.Dense(2)])


def subclass_of(K):
    class Net(K.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.out, self.blocks = K.layers.Dense(2), [K.layers.Dense(3), K.layers.Dense(3)]

        def call(self, x):
            return self.out(self.blocks[1](self.blocks[0](x)))

    return Net


def subclass(K):
    model = subclass_of(K)()
    model(np.zeros((1, 4, 3), "float32"))
    return model


def cross(saved, reader, make, path):
    if "weights" not in path.name:
        saved.save(str(path))
        return reader.models.load_model(str(path), {"Net": subclass_of(reader)})
    saved.save_weights(str(path))
    (model := make(reader)).load_weights(str(path))
    return model


@pytest.mark.parametrize(("writer", "reader"), [(mirrored, keras), (keras, mirrored)], ids=["to", "from"])
@pytest.mark.parametrize("make", [bare_ops, sequences, nested, stack, half, subclass])
def test_predictions_cross_over(make, writer, reader, tmp_path, rng):
    saved, x = make(writer), rng.normal(size=(5, 4, 3)).astype("float32")
    saved.set_weights([rng.uniform(0.1, 1, w.shape) - 0.5 * (w.ndim > 1) for w in saved.get_weights()])
    expected = saved.predict(x, verbose=0)
    # Keras does not build a subclass from a `.h5` file, and does not record how in one.
    for name in ("m.keras", "m.weights.h5", "m.h5")[: 2 if make is subclass else 3]:
        loaded = cross(saved, reader, make, tmp_path / name)
        np.testing.assert_allclose(
            loaded.predict(x, verbose=0), expected, atol=5e-3 if make is half else 1e-5, err_msg=name
        )
        assert len(loaded.trainable_weights) == len(saved.trainable_weights)


def test_json_crosses_over():
    assert mirrored.models.model_from_json(nested(keras).to_json()).count_params() == nested(keras).count_params()
    assert keras.models.model_from_json(nested(mirrored).to_json()).count_params() == nested(keras).count_params()


def test_a_wrapper_from_keras_loads_into_the_plain_model(tmp_path, rng):
    def plain(K):
        return K.Sequential([K.Input((3,)), K.layers.Dense(3), K.layers.BatchNormalization(), K.layers.Dense(3)])

    x, model = keras.Input((3,)), plain(mirrored)
    wrapper = keras.Model(x, keras.layers.Lambda(lambda x: x)(plain(keras)(x)))
    wrapper.set_weights([rng.normal(size=w.shape) for w in wrapper.weights])
    wrapper.save(str(tmp_path / "m.h5"))
    model.load_weights(tmp_path / "m.h5")
    np.testing.assert_equal(model.get_weights(), wrapper.get_weights())
    with pytest.raises(ValueError, match=r"is code.*load_weights"):
        mirrored.load_model(tmp_path / "m.h5")
