"""What sharding and recomputation save, and what they cost, on GPTs in mixed_bfloat16 with Adam.

python benchmarks/large.py memory     # from `model.plan`: needs no GPU, and takes no memory
python benchmarks/large.py largest    # likewise: the largest model for 2, 4 and 8 cards of 24 GB
python benchmarks/large.py speed      # on four slices of one GPU
python benchmarks/large.py fit        # 2.7 billion parameters on four slices, with 16 GB for each
"""

import argparse
import resource
import time

import numpy as np

import mirrored
from mirrored import MirroredStrategy, layers, ops

TOKENS, WORDS, GB = 1024, 50_257, 10**9
# Blocks and widths, from 124 million parameters to 10 billion.
SIZES = [(12, 768), (24, 1024), (24, 1536), (24, 2048), (30, 2048), (28, 2560), (32, 2560), (32, 3072), (32, 3584)]
SIZES += [(32, 4096), (36, 4096), (40, 4096), (48, 4096)]


class Tokens(layers.Layer):
    """A table of words and one of positions. The first also gives the logits."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.words, self.positions = layers.Embedding(WORDS, width), layers.Embedding(TOKENS, width)

    def call(self, x, as_logits=False):
        return (
            x @ ops.transpose(self.words.embeddings)
            if as_logits
            else self.words(x) + self.positions(ops.arange(TOKENS))
        )


def gpt(blocks: int, width: int) -> mirrored.Model:
    ids, tokens = mirrored.Input((TOKENS,), dtype="int32"), Tokens(width)
    x = tokens(ids)
    for _ in range(blocks):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(width // 64, 64)(y, y, use_causal_mask=True)
        x = x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x)))
    model = mirrored.Model(ids, tokens(layers.LayerNormalization()(x), as_logits=True))
    model.compile(mirrored.optimizers.Adam(1e-4), mirrored.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def memory() -> None:
    model = gpt(*SIZES[0])
    for cards, options in [
        (1, {}),
        (1, {"recompute": True}),
        (4, {}),
        *((n, {"shard_weights": True}) for n in (2, 4, 8)),
    ]:
        with MirroredStrategy(mirrored.list_devices()[:1], **options):
            plan = model.plan(8, f"{cards}xpcie4")
        figures = (
            f"{nbytes / 1e6:6,.0f} MB" for nbytes in (plan.variable_bytes, plan.temporary_bytes, plan.bytes_sent)
        )
        print("{} cards: {} of variables, {} of temporaries, {} sent".format(cards, *figures), options)


def largest() -> None:
    limit = 22 * GB  # the rest is for CUDA itself, scratch memory and the data
    counts = [12 * blocks * width**2 + WORDS * width for blocks, width in SIZES]
    for cards in (1, 2, 4, 8):
        # A parameter takes 18 bytes with its 16-bit copy, its gradient and Adam's state, so larger ones cannot fit.
        at = sum(18 * count <= cards * limit for count in counts) - 1
        with MirroredStrategy(mirrored.list_devices()[:1], shard_weights=True, recompute=True):
            while gpt(*SIZES[at]).plan(cards, f"{cards}xpcie4").bytes_per_device > limit:
                at -= 1
        print(
            f"{cards} cards: {counts[at] / 1e9:.1f} billion parameters fit, {counts[at + 1] / 1e9:.1f} do not",
            flush=True,
        )


def step_seconds(model: mirrored.Model, batch: int, steps: int) -> tuple[float, float]:
    """To the end of the first step, and of each later one."""
    ids = np.random.default_rng(0).integers(0, WORDS, (batch * steps, TOKENS), dtype="int32")
    start = time.perf_counter()
    model.train_on_batch(ids[:batch], ids[:batch])
    warm = time.perf_counter()
    model.fit(ids, ids, batch, verbose=0)
    return warm - start, (time.perf_counter() - warm) / steps


def speed() -> None:
    slices, times = mirrored.device("gpu:0").split(4), {}
    for option in ("", "shard_weights", "recompute"):
        with MirroredStrategy(slices, **({option: True} if option else {})):
            times[option] = step_seconds(gpt(*SIZES[0]), batch=32, steps=20)[1]
        print(
            f"{option or 'mirrored'}: {times[option] * 1e3:.1f} ms a step, {times[option] / times['']:.2f} of mirrored"
        )


def fit() -> None:
    card = mirrored.device("gpu:0")
    mirrored.set_memory_limit(4 * 16 * GB, [card])  # slices share their card's limit
    with MirroredStrategy(card.split(4)):
        model = gpt(32, 2560)
        print(model.plan(4))
        first, later = step_seconds(model, batch=4, steps=5)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"first step {first:.1f} s, then {later:.2f} s; the host held at most {host / GB:.1f} GB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, largest, speed, fit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    mirrored.mixed_precision.set_global_policy("mixed_bfloat16")
    parts[parser.parse_args().part]()
