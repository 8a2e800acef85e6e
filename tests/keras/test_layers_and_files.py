"""Each model is written once, for either library, and its file crosses over in both directions."""

import numpy as np
import pytest

from mirrored import layers, models
from tests.keras.quick import keras_on_numpy

keras = keras_on_numpy()


def images(L, M):
    x = L.Input((8, 7, 4))
    y = L.Conv2D(4, 3, strides=2, padding="same", groups=2, activation="relu")(L.Rescaling(0.5, 1.0)(x))
    y = L.BatchNormalization(momentum=0.5)(y)
    z = L.ReLU(2.0, 0.1)(L.Conv2D(4, 2, dilation_rate=2, padding="same", use_bias=False)(y))
    z = L.MaxPooling2D(padding="same")(L.Add()([z, y]))
    z = L.Concatenate()([L.Flatten()(z), L.GlobalAveragePooling2D()(L.AveragePooling2D(2)(y))])
    return M.Model(x, L.Softmax()(L.Dense(3, activity_regularizer="l2")(L.Dropout(0.0)(z))))


def tokens(L, M):
    x = L.Input((5,), dtype="int32")
    y = L.LayerNormalization()(L.Embedding(4, 6, mask_zero=True)(x))
    q = L.Dense(6)(y)  # Keras's attention strips the masks off its inputs, so they get no other use
    z, _ = L.MultiHeadAttention(2, 3, 4)(q, q, use_causal_mask=True, return_attention_scores=True)
    z = L.BatchNormalization()(L.Maximum()([L.Multiply()([y, z]), y]))
    return M.Model(x, L.GlobalAveragePooling1D()(L.Dense(3, "gelu")(z)))


def ended_masks(L, M):
    """Attention strips the mask off `y`, so what the first pool sees depends on the order of the calls."""
    x = L.Input((5,), dtype="int32")
    y, pool = L.Embedding(4, 6, mask_zero=True)(x), L.GlobalAveragePooling1D
    return M.Model(x, L.Concatenate()([pool()(y), pool()(L.MultiHeadAttention(1, 2)(y, y))]))


def nested(L, M):
    inner = L.Input((4, 3))
    block = M.Model(inner, L.MultiHeadAttention(2, 2)(L.BatchNormalization()(inner), inner))
    frozen = L.Conv1D(3, 2, padding="causal", trainable=False)
    stem = M.Sequential([L.Input((12,)), L.Reshape((4, 3)), frozen, L.Dense(3), L.Activation("tanh")])
    x = L.Input((12,))
    return M.Model(x, block(block(stem(x))))


def stack(L, M):
    return M.Sequential([L.Input((3,)), L.Dense(4, "relu", kernel_regularizer="l1"), L.Dense(2)])


def randomized(model, rng):
    model.set_weights([rng.uniform(0.1, 1, w.shape) - 0.5 * (w.ndim > 1) for w in model.get_weights()])
    model.compile("adam", "mse", metrics=["mae"])
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("writer", ["mirrored", "keras"])
@pytest.mark.parametrize("make", [images, tokens, ended_masks, nested, stack])
def test_files_cross_over(make, writer, tmp_path, rng):
    ours, theirs = (layers, models), (keras.layers, keras.models)
    writing, reading = (ours, theirs) if writer == "mirrored" else (theirs, ours)
    saved = randomized(make(*writing), rng)
    saved.save(str(tmp_path / "m.h5"))
    loaded = reading[1].load_model(str(tmp_path / "m.h5"))
    shape = (6, *saved.input_shape[1:])
    x = (
        rng.integers(0, 4, shape, dtype="int32")
        if make in (tokens, ended_masks)
        else rng.normal(size=shape).astype("float32")
    )
    x[:, 0] = 1  # Keras gives NaN for a sequence that is all padding
    assert [layer.name for layer in loaded.layers] == [layer.name for layer in saved.layers]
    for training in (False, True):
        np.testing.assert_allclose(loaded(x, training=training), saved(x, training=training), atol=1e-5)
    np.testing.assert_allclose(float(sum(loaded.losses)), float(sum(saved.losses)), rtol=1e-5)
    for got, expected in zip(loaded.get_weights(), saved.get_weights(), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
