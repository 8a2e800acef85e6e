"""Keras programs for any back end. As a script, it trains from the weights in a folder, on three replicas of a kind."""

import sys
from pathlib import Path

import numpy as np

import mirrored
from tests.helpers import replicas

ROWS = 10


def on_mirrored():
    mirrored.config.set_tf32(False)
    mirrored.set_as_keras_backend()
    import keras

    return keras


def images(keras):
    layers, inputs = keras.layers, keras.Input((8, 8, 3))
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, 2, "same", use_bias=False)(layers.Resizing(10, 12)(inputs)))
    x = layers.AveragePooling2D(2)(x + layers.SeparableConv2D(4, 3, padding="same", activation="gelu")(x))
    return keras.Model(inputs, layers.Dense(2, kernel_regularizer="l2")(layers.Flatten()(x)))


def sequences(keras):
    layers, inputs = keras.layers, keras.Input((6,), dtype="int32")
    x = layers.Embedding(5, 4, mask_zero=True)(inputs)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))
    x = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x)
    return keras.Model(inputs, layers.Dense(2)(layers.GRU(3)(x)))


def noisy(keras):
    layers = keras.layers
    stack = [layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3), layers.GaussianNoise(1)]
    return keras.Sequential([keras.Input((4,)), *stack, layers.Dense(2)])


def hub(keras, family):
    """A tiny backbone of one of KerasHub's families, with a head."""
    import keras_hub

    text = {"vocabulary_size": 5, "num_layers": 2, "hidden_dim": 8, "intermediate_dim": 12, "dropout": 0.0}
    grouped = {"num_query_heads": 4, "num_key_value_heads": 2}
    options = {
        "Bert": {**text, "num_heads": 2},
        "GPT2": {**text, "num_heads": 2},
        "Llama": {**text, **grouped},
        "Gemma": {**text, **grouped, "head_dim": 4},
        "ViT": {
            "image_shape": (8, 8, 3),
            "patch_size": 4,
            "num_layers": 2,
            "num_heads": 2,
            "hidden_dim": 8,
            "mlp_dim": 8,
        },
    }[family]
    backbone = getattr(keras_hub.models, f"{family}Backbone")(**options)
    states = backbone.output["sequence_output"] if family == "Bert" else backbone.output
    return keras.Model(backbone.input, keras.layers.Dense(2)(keras.ops.mean(states, 1)))


def build(keras, name):
    own = {"images": images, "sequences": sequences}
    return own[name](keras) if name in own else hub(keras, name)


def data_for(keras, model):
    rng = np.random.default_rng(0)

    def draw(x):
        shape = (ROWS, *(size or 6 for size in x.shape[1:]))
        if "float" in x.dtype:
            return rng.normal(size=shape).astype("float32")
        # No row is all padding: KerasHub answers those by other code on JAX than elsewhere.
        present = np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (ROWS, 1))
        return present * (1 if x.name in ("padding_mask", "segment_ids") else rng.integers(1, 5, shape))

    inputs = model.inputs[0] if len(model.inputs) == 1 else model.input
    return keras.tree.map_structure(draw, inputs), rng.normal(size=(ROWS, 2)).astype("float32")


def train(keras, model, **options):
    """The losses, and then the weights, after some steps with a short last batch."""
    model.compile(keras.optimizers.SGD(0.05, 0.5), "mse")
    history = model.fit(*data_for(keras, model), batch_size=options.pop("batch_size", 4), verbose=0, **options)
    return [np.array(history.history["loss"]), *model.get_weights()]


def train_noisy(strategy=None):
    keras = on_mirrored()
    keras.utils.set_random_seed(0)
    model = noisy(keras)
    with strategy or mirrored.MirroredStrategy():
        return train(keras, model, epochs=5, batch_size=3)


def in_a_cluster():
    alone = train_noisy(mirrored.MirroredStrategy(["cpu"]))
    with (strategy := mirrored.MultiWorkerMirroredStrategy()):
        table = on_mirrored().Variable(np.zeros((128, 128), "float32"))
        table.assign(np.eye(128))  # as loading does
    assert table.storage.deferred
    np.testing.assert_array_equal(table, np.eye(128))
    return alone, train_noisy(strategy)


if __name__ == "__main__":
    keras = on_mirrored()
    for path in Path(sys.argv[1]).glob("*.weights.h5"):
        model = build(keras, name := path.name.split(".")[0])
        model.load_weights(path)
        with replicas(sys.argv[2], 3):
            np.savez(path.with_name(name), *train(keras, model, epochs=2, shuffle=False))
