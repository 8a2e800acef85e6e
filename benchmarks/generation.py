"""GPT-2 124M with random weights, sampling with a key-value cache, beside PyTorch with a static cache in a CUDA graph.

Both compute in float16 and sample on the device. Each row starts from one token, and goes on until the cache is full.
"""

import argparse
import timeit

import numpy as np

import mirrored
from mirrored import layers, ops

WORDS, WIDTH, HEADS, BLOCKS = 50_257, 768, 12, 12


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.norms = [layers.LayerNormalization(epsilon=1e-5) for _ in range(2)]
        self.project, self.merge = layers.Dense(3 * WIDTH), layers.Dense(WIDTH)
        self.expand, self.contract = layers.Dense(4 * WIDTH), layers.Dense(WIDTH)

    def call(self, x, cache, at, visible):
        query, *new = ops.split(ops.reshape(self.project(self.norms[0](x)), (len(x), 1, 3 * HEADS, -1)), 3, axis=2)
        cache = [ops.slice_update(old, (0, at, 0, 0), part) for old, part in zip(cache, new, strict=True)]
        x = x + self.merge(ops.reshape(ops.dot_product_attention(query, *cache, mask=visible), x.shape))
        return x + self.contract(ops.gelu(self.expand(self.norms[1](x)), approximate=True)), cache


class GPT2(layers.Layer):
    def __init__(self, length):
        super().__init__()
        self.words, self.positions = layers.Embedding(WORDS, WIDTH), layers.Embedding(length, WIDTH)
        self.blocks, self.norm = [Block() for _ in range(BLOCKS)], layers.LayerNormalization(epsilon=1e-5)

    def call(self, tokens, caches, at):
        """The logits for the next tokens, and the caches with these ones in them."""
        x, new_caches = self.words(tokens) + self.positions(at), []
        visible = ops.arange(self.positions.input_dim) <= at
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block(x, cache, at, visible)
            new_caches.append(cache)
        return self.norm(x) @ ops.transpose(self.words.embeddings), new_caches


def our_sampler(length):
    """A function from each row's first token to all its tokens."""
    mirrored.mixed_precision.set_global_policy("mixed_float16")
    model, generator = GPT2(length), mirrored.random.SeedGenerator(0)

    def step(at, tokens, token, caches):
        logits, caches = model(token, caches, at)
        token = mirrored.random.categorical(logits, 1, seed=generator)
        return at + 1, ops.slice_update(tokens, (0, at), token), token[:, 0], caches

    @mirrored.function
    def generate(first):
        caches = [[ops.zeros((len(first), length, HEADS, WIDTH // HEADS), "float16")] * 2] * BLOCKS
        start = 0, ops.zeros((len(first), length), "int32"), first, caches
        return ops.while_loop(lambda at, *_: at < length, step, start)[1]

    return lambda first: np.asarray(generate(first))


def milliseconds_a_token(sample, batch_size, length):
    first = np.random.default_rng(0).integers(0, WORDS, batch_size, dtype="int32")
    assert sample(first).shape == (batch_size, length)  # this compiles
    return 1e3 * min(timeit.repeat(lambda: sample(first), number=1, repeat=3)) / length


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--no-peer", action="store_true", help="leave PyTorch out")
    arguments = parser.parse_args()
    samplers = {"mirrored": our_sampler(arguments.length)}
    if not arguments.no_peer:
        from torch_generation import sampler

        samplers["PyTorch"] = sampler(arguments.length)
    for batch_size in arguments.batch_sizes:
        for name, sample in samplers.items():
            cost = milliseconds_a_token(sample, batch_size, arguments.length)
            print(f"batch {batch_size}, {name}: {cost:.3f} ms a token, {1e3 * batch_size / cost:,.0f} tokens a second")


if __name__ == "__main__":
    main()
