"""What sharding and recomputation save, and what they cost, on GPTs in mixed_bfloat16 with Adam.

python benchmarks/large.py memory         # from `model.plan`: needs no GPU, and takes no memory
python benchmarks/large.py largest        # likewise: the largest model for 2, 4 and 8 cards of 24 GB
python benchmarks/large.py sharding       # forced, beside mirroring, on four slices of one GPU
python benchmarks/large.py recomputation  # forced, on one GPU
python benchmarks/large.py checkpoint     # the same in PyTorch
python benchmarks/large.py start          # 1.3 billion parameters, to the end of the first step. Run it twice.
python benchmarks/large.py fit            # 2.7 billion parameters on four slices, with 16 GB for each
python benchmarks/large.py refusal        # the same on one such slice
"""

import argparse
import resource
import statistics
import time
from collections.abc import Callable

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


def random_ids(rows: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, WORDS, (rows, TOKENS), dtype="int32")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def step_seconds(model: mirrored.Model, batch: int, steps: int) -> float:
    """The median of three calls of `fit`, once it is compiled. One call alone may fall into a slow spell."""
    ids = random_ids(batch * steps)
    model.fit(ids[:batch], ids[:batch], batch, verbose=0)
    return statistics.median(seconds(lambda: model.fit(ids, ids, batch, verbose=0)) for _ in range(3)) / steps


def compare(devices: list[mirrored.Device], option: str, steps: int) -> None:
    """GPT-2 with 8 rows a replica, without the option and with it."""
    results, batch = [], 8 * len(devices)
    for is_on in (False, True):
        with MirroredStrategy(devices, **{option: is_on}):
            model = gpt(*SIZES[0])
            results.append((step_seconds(model, batch, steps), model.plan(batch).temporary_bytes))
        del model
        mirrored.release_memory()
    report(option, *results)


def report(name: str, without: tuple[float, int], with_it: tuple[float, int]) -> None:
    for label, (step, nbytes) in ((f"without {name}", without), (f"with {name}", with_it)):
        print(f"{label}: {step * 1e3:.1f} ms a step, {nbytes / 1e6:,.0f} MB of temporaries")
    print(f"{with_it[0] / without[0]:.1%} of the time, {with_it[1] / without[1]:.1%} of the memory", flush=True)


def sharding() -> None:
    compare(mirrored.device("gpu:0").split(4), "shard_weights", steps=10)


def recomputation() -> None:
    compare([mirrored.device("gpu:0")], "recompute", steps=20)


def checkpoint() -> None:
    from torch_checkpoint import measure  # only this part needs PyTorch

    report("torch.utils.checkpoint", *(measure(random_ids(8), is_on, seconds) for is_on in (False, True)))


def first_step(blocks: int, width: int, batch: int) -> mirrored.Model:
    """Says how long that takes from before the model is built, and the most that the host has held."""
    start, ids = time.perf_counter(), random_ids(batch)
    model = gpt(blocks, width)
    loss = model.train_on_batch(ids, ids)
    host, count = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, model.count_params()
    print(f"{count / 1e9:.2f} billion parameters: a loss of {loss:.4f} after {time.perf_counter() - start:.1f} s")
    print(f"The host held at most {host / GB:.1f} GB, and the state is {12 * count / GB:.1f} GB", flush=True)
    return model


def start() -> None:
    first_step(24, 2048, batch=4)


def fit() -> None:
    card = mirrored.device("gpu:0")
    mirrored.set_memory_limit(4 * 16 * GB, [card])  # slices share their card's limit
    with MirroredStrategy(card.split(4)):
        model = first_step(32, 2560, batch=4)
        print(f"{step_seconds(model, batch=4, steps=3):.2f} s a step", flush=True)
        print(model.plan(4))


def refusal() -> None:
    card = mirrored.device("gpu:0")
    mirrored.set_memory_limit(16 * GB, [card])
    with MirroredStrategy(card.split(4)[:1]):
        began = time.perf_counter()
        try:
            first_step(32, 2560, batch=4)
        except MemoryError as error:
            print(f"After {time.perf_counter() - began:.0f} s: {error}")


if __name__ == "__main__":
    parts = (memory, largest, sharding, recomputation, checkpoint, start, fit, refusal)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=[part.__name__ for part in parts])
    mirrored.mixed_precision.set_global_policy("mixed_bfloat16")
    globals()[parser.parse_args().part]()
