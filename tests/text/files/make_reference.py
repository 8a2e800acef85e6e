"""Records what Keras's string layers give on TensorFlow, which the tests do not install.

Run it in this folder with `KERAS_BACKEND=tensorflow`. The files here came from Keras 3.16.0 and TensorFlow 2.22.1.
"""

import json
from pathlib import Path

import keras
import tensorflow as tf

TEXTS = [
    "The cat sat; the DOG didn't!",
    "  the\tcat\r\nand\x0bthe\x0chat  ",
    "ÉCOLE école Straße «cat»\u00a0dog\u3000猫 が 🐈",
    "",
    "?!",
    'a b a b a [UNK] "dog" \\ _x_ ~`^ \x1c',
]
NEW_TEXTS = ["the bird and the Cat", "école 猫 a b", "", "zebra"]
WORDS = [["red", "green"], ["red", ""], ["blå", "[UNK]"], ["green", "red"]]
NEW_WORDS = [["red", "pink"], ["", "blå"], ["grey", "grey"], ["[UNK]", "x" * 70]]
KEYS = [["A"], [""], ["猫"], ["seventeen letters"], ["k" * 40], ["long " * 30]]

CASES = [
    *(
        ("TextVectorization", options, TEXTS, TEXTS + NEW_TEXTS)
        for options in (
            {},
            {"max_tokens": 6, "output_sequence_length": 4},
            {"standardize": None, "ngrams": 2},
            {"standardize": "lower", "split": "character", "output_sequence_length": 9, "ngrams": [1, 3]},
            {"standardize": "strip_punctuation", "split": None},
            {"output_mode": "multi_hot", "max_tokens": 30, "pad_to_max_tokens": True},
            {"output_mode": "count", "ngrams": [2]},
            {"output_mode": "tf_idf", "max_tokens": 7},
            {"output_mode": "count", "split": None},
        )
    ),
    ("TextVectorization", {"split": None, "ngrams": 2}, WORDS, NEW_WORDS),
    (
        "TextVectorization",
        {"vocabulary": ["cat", "the"], "output_mode": "tf_idf", "idf_weights": [1.5, 4]},
        None,
        TEXTS,
    ),
    *(
        ("StringLookup", options, WORDS, data)
        for options, data in (
            ({}, NEW_WORDS),
            ({"mask_token": "", "num_oov_indices": 3}, NEW_WORDS),
            ({"num_oov_indices": 4, "salt": 7, "oov_token": "?"}, NEW_WORDS),
            ({"output_mode": "one_hot"}, [["red"], ["pink"]]),
            ({"output_mode": "one_hot", "mask_token": ""}, NEW_WORDS),
            ({"output_mode": "multi_hot", "mask_token": "", "max_tokens": 3}, NEW_WORDS),
            ({"output_mode": "count", "num_oov_indices": 2}, ["red", "red", "pink"]),
            ({"output_mode": "tf_idf", "max_tokens": 8, "pad_to_max_tokens": True}, NEW_WORDS),
        )
    ),
    ("StringLookup", {"vocabulary": ["a", "b"], "invert": True, "mask_token": ""}, None, [[0, 1, 2], [3, 4, -1]]),
    ("Hashing", {"num_bins": 2**40}, None, KEYS),
    ("Hashing", {"num_bins": 1000, "salt": [133, 137], "mask_value": ""}, None, KEYS),
    ("Hashing", {"num_bins": 5, "output_mode": "one_hot"}, None, KEYS),
    ("Hashing", {"num_bins": 4, "output_mode": "count", "salt": 3}, None, NEW_WORDS),
    ("Hashing", {"num_bins": 97, "mask_value": 0}, None, [[0, 1], [-5, 2**40 + 1]]),
    ("Hashing", {"num_bins": 6, "output_mode": "multi_hot"}, None, [[0.5, 1.0], [-5.9, 7.0]]),
]


def plain(values):
    return (
        [plain(value) for value in values] if isinstance(values, list) else getattr(values, "decode", lambda: values)()
    )


def record(name, options, adapted_to, data):
    layer = getattr(keras.layers, name)(**options)
    if adapted_to:
        layer.adapt(adapted_to)
    vocabulary = list(map(str, layer.get_vocabulary())) if name != "Hashing" else None
    output = plain(layer(data).numpy().tolist())
    return {"layer": name, "options": options, "adapt": adapted_to, "x": data, "vocabulary": vocabulary, "y": output}


def save_model():
    words = keras.layers.TextVectorization(output_sequence_length=5)
    weighted = keras.layers.TextVectorization(6, output_mode="tf_idf")
    colours = keras.layers.StringLookup(mask_token="")
    for layer, data in ((words, TEXTS), (weighted, TEXTS), (colours, WORDS)):
        layer.adapt(data)
    text, colour = keras.Input((1,), dtype="string"), keras.Input((2,), dtype="string")
    ids = keras.layers.Concatenate()([words(text), colours(colour), keras.layers.Hashing(9)(colour)])
    features = [keras.layers.Flatten()(keras.layers.Embedding(30, 2)(ids)), keras.layers.Flatten()(weighted(text))]
    model = keras.Model([text, colour], keras.layers.Dense(2)(keras.layers.Concatenate()(features)))
    model.save("keras.keras")
    x = [[[line] for line in NEW_TEXTS], NEW_WORDS]
    return {"x": x, "y": model([tf.constant(part) for part in x]).numpy().tolist()}


if __name__ == "__main__":
    lines = [json.dumps(case) for case in (save_model(), *(record(*case) for case in CASES))]
    Path("reference.jsonl").write_text("\n".join(lines) + "\n")
