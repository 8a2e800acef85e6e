"""Train a small GPT on Python's language reference, then sample from it in one compiled loop with a key-value cache."""

import argparse
from pydoc_data.topics import topics  # the text behind `help("while")`, which comes with Python

import numpy as np

import mirrored
from mirrored import MirroredStrategy, layers, ops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--characters", type=int, default=400_000, help="how much of the text to train on")
options = parser.parse_args()
LENGTH, WIDTH, HEADS, BLOCKS = 64, 64, 4, 2

text = " ".join(" ".join(topics.values()).split())[: options.characters]
alphabet, ids = np.unique(list(text), return_inverse=True)
windows = np.lib.stride_tricks.sliding_window_view(ids.astype("int32"), LENGTH + 1)[::LENGTH]


class Block(layers.Layer):
    """A transformer block for tokens from position `start` on. `cache` has the keys and values of earlier ones."""

    def __init__(self):
        super().__init__()
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.project, self.merge = layers.Dense(3 * WIDTH), layers.Dense(WIDTH)
        self.expand, self.contract = layers.Dense(4 * WIDTH, "gelu"), layers.Dense(WIDTH)

    def call(self, x, cache, start):
        query, *new = ops.split(ops.reshape(self.project(self.norms[0](x)), (*x.shape[:2], 3 * HEADS, -1)), 3, axis=2)
        cache = [ops.slice_update(old, (0, start, 0, 0), part) for old, part in zip(cache, new, strict=True)]
        visible = ops.arange(LENGTH) <= start + ops.arange(x.shape[1])[:, None]
        x = x + self.merge(ops.reshape(ops.dot_product_attention(query, *cache, mask=visible), x.shape))
        return x + self.contract(self.expand(self.norms[1](x))), cache


class GPT(mirrored.Model):
    def __init__(self):
        super().__init__()
        self.characters, self.positions = layers.Embedding(len(alphabet), WIDTH), layers.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = [Block() for _ in range(BLOCKS)], layers.Dense(len(alphabet))

    def call(self, tokens):
        return self.advance(tokens, empty_caches(len(tokens)), 0)[0]

    def advance(self, tokens, caches, start):
        x, new_caches = self.characters(tokens) + self.positions(start + ops.arange(tokens.shape[1])), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block(x, cache, start)
            new_caches.append(cache)
        return self.head(x), new_caches


def empty_caches(rows):
    return [[ops.zeros((rows, LENGTH, HEADS, WIDTH // HEADS))] * 2] * BLOCKS


@mirrored.function(whole=["temperature"])
def generate(prompts, temperature):
    """Continues each row until all of them have ended a sentence, or are full."""

    def choose(logits):
        return mirrored.random.categorical(logits[:, -1] / temperature, 1, seed=generator)

    def goes_on(at, tokens, *_):
        return (at < LENGTH) & ~ops.all(ops.any(tokens == full_stop, axis=1))

    def step(at, tokens, token, caches):
        logits, caches = model.advance(token, caches, at)
        return at + 1, ops.slice_update(tokens, (0, at), token), choose(logits), caches

    logits, caches = model.advance(prompts, empty_caches(len(prompts)), 0)
    tokens = ops.pad(prompts, [(0, 0), (0, LENGTH - prompts.shape[1])])
    return ops.while_loop(goes_on, step, (prompts.shape[1], tokens, choose(logits), caches))[1]


mirrored.utils.set_random_seed(0)
generator, full_stop = mirrored.random.SeedGenerator(), int(np.searchsorted(alphabet, "."))
prompts = np.searchsorted(alphabet, [list("The name "), list("A class i")]).astype("int32")
with MirroredStrategy():
    model = GPT()
    model.compile(mirrored.optimizers.Adam(5e-3), mirrored.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(windows[:, :-1], windows[:, 1:], batch_size=32, epochs=options.epochs)
    for row in np.asarray(generate(prompts, 0.7)):
        print("".join(alphabet[row]).rstrip())
