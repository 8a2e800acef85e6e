"""Keras's own models, exported to ONNX through our back end."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.exporting.running import assert_agree, exported, op_types


def test_sequences_of_any_length(rng, tmp_path):
    tokens, extra = keras.Input((None,), dtype="int32", name="tokens"), keras.Input((3,), name="extra")
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(layers.Embedding(5, 4, mask_zero=True)(tokens))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))
    model = keras.Model({"tokens": tokens, "extra": extra}, layers.concatenate([layers.GRU(2)(x), extra]))
    run = exported(model, tmp_path)
    for shape in ((1, 1), (3, 9)):
        data = {"tokens": rng.integers(0, 5, shape, "int32"), "extra": rng.normal(size=(shape[0], 3)).astype("float32")}
        assert_agree(run, model, data)
    assert "Scan" in op_types(run.proto.graph)


def test_images_of_any_size(rng, tmp_path):
    stack = [layers.Conv2D(4, 3, 2, "same"), layers.BatchNormalization(), layers.UpSampling2D(), layers.MaxPooling2D(2)]
    model = keras.Sequential([keras.Input((None, None, 3)), *stack, layers.GlobalAveragePooling2D()])
    run = exported(model, tmp_path, format="onnx")
    for shape in ((1, 2, 5, 3), (3, 9, 14, 3)):
        assert_agree(run, model, rng.normal(size=shape).astype("float32"))


def test_a_functional_model_of_one_tensor(rng, tmp_path):
    x = keras.Input((3,))
    model = keras.Model(x, layers.Dense(2)(x))
    assert_agree(exported(model, tmp_path), model, rng.normal(size=(5, 3)).astype("float32"))


def test_a_subclass_and_what_it_cannot_export(rng, tmp_path):
    class Scaled(keras.Model):
        def call(self, x):
            return x * 2

    model, x = Scaled(), rng.normal(size=(2, 3)).astype("float32")
    model(x)
    assert_agree(exported(model, tmp_path), model, np.tile(x, (2, 1)))
    noisy = keras.Sequential([keras.Input((3,)), layers.Lambda(lambda x: x + keras.random.normal((3,)), name="noise")])
    with pytest.raises(ValueError, match=r"noise' (draws random|keeps state)"):
        noisy.export(tmp_path / "noisy.onnx", format="onnx")
