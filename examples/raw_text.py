"""Tell from a raw sentence whether it comes from Python's language reference or from its standard library."""

import importlib
import inspect
import re
from pydoc_data.topics import topics  # the text behind `help("while")`, which comes with Python

import numpy as np

import mirrored
from mirrored import MirroredStrategy, layers

MODULES = (
    "argparse asyncio decimal difflib http.server logging mailbox pathlib smtplib socket tarfile threading zipfile"
)


def sentences(texts):
    found = (sentence for text in texts for sentence in re.split(r"(?<=\.) ", " ".join(text.split())))
    return sorted({sentence for sentence in found if len(sentence) > 30})


def docstrings(module):
    classes = [item for _, item in inspect.getmembers(module, inspect.isclass)]
    functions = [item for owner in (module, *classes) for _, item in inspect.getmembers(owner, inspect.isfunction)]
    return [item.__doc__ or "" for item in (module, *classes, *functions)]


reference = sentences(topics.values())
library = sentences(text for name in MODULES.split() for text in docstrings(importlib.import_module(name)))
order = np.random.default_rng(0).permutation(len(reference) + len(library))
x, y = np.array(reference + library, object)[order], (order < len(reference)).astype("float32")
held_out = len(x) // 10

vectorize = layers.TextVectorization(max_tokens=5000, output_sequence_length=40)
vectorize.adapt(x[held_out:])

mirrored.utils.set_random_seed(0)
with MirroredStrategy():
    model = mirrored.Sequential(
        [
            mirrored.Input((), dtype="string"),
            vectorize,
            layers.Embedding(vectorize.vocabulary_size(), 16, mask_zero=True),
            layers.GlobalAveragePooling1D(),
            layers.Dense(1, "sigmoid"),
        ]
    )
    model.compile(mirrored.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
    model.fit(x[held_out:], y[held_out:], batch_size=64, epochs=3)

model.save("sentences.keras")
model = mirrored.load_model("sentences.keras")  # the file has the vocabulary
samples = ["The expression is evaluated, and the name is bound to it.", "Close the socket and log a message."]
for sample, (chance,) in zip(samples, model.predict(samples, verbose=0), strict=True):
    print(f"{chance:4.0%} from the reference: {sample}")
print(f"Held-out accuracy: {model.evaluate(x[:held_out], y[:held_out], verbose=0)[1]:.2%}")
