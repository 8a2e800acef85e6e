"""Fine-tune DistilBERT, on raw strings, to tell Python's language reference from the documentation of NumPy."""

import argparse
import re
from pydoc_data.topics import topics

import numpy as np

import mirrored

mirrored.set_as_keras_backend()  # before Keras is imported

import keras  # noqa: E402
import keras_hub  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sentences", type=int, default=320, help="how many to train on")
parser.add_argument("--length", type=int, default=32, help="in tokens")
arguments = parser.parse_args()


def sentences(documents):
    text = " ".join(" ".join(documents).split())
    return sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,-]{40,150}\.", text)))


keras.utils.set_random_seed(0)
sources = [sentences(topics.values()), sentences(str(value.__doc__) for value in vars(np).values())]
count = min(map(len, sources))
texts, labels = np.array([text for source in sources for text in source[:count]]), np.repeat([0, 1], count)
test, train = np.split(np.random.default_rng(0).permutation(len(texts))[: 96 + arguments.sentences], [96])

with mirrored.MirroredStrategy():
    model = keras_hub.models.TextClassifier.from_preset("hf://distilbert/distilbert-base-uncased", num_classes=2)
    model.preprocessor.sequence_length = arguments.length
    model.backbone.token_embedding.trainable = False  # a few sentences have little to teach a whole vocabulary
    model.compile(keras.optimizers.Adam(1e-4))
    model.fit(texts[train], labels[train], batch_size=16, shuffle=False)
    _, accuracy = model.evaluate(texts[test], labels[test], batch_size=16, verbose=0)
print(f"Held-out accuracy: {accuracy:.2%}")
