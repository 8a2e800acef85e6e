"""Single layers at many settings, each in mirrored and in PyTorch. Both get the same input, with channels last."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from mirrored import layers, ops


class Case(NamedTuple):
    """`ours()` and `theirs()` make the layer. The input is floats, or if `ids` is given, integers below that."""

    name: str
    shape: tuple[int, ...]
    ours: Callable[[], Callable]
    theirs: Callable[[], Callable]
    ids: int = 0


class Sizes(NamedTuple):
    batch: int
    side: int  # of an image
    tokens: int  # in a batch of sequences
    divisor: int  # of lengths and vocabularies


FULL, TINY = Sizes(64, 56, 16_384, 1), Sizes(2, 10, 16, 64)


class ChannelsLast(nn.Sequential):
    """PyTorch's order of axes over the same memory, which is its fast `channels_last` format."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.movedim(-1, 1)).movedim(1, -1)


def _images(sizes: Sizes, channels: int, rank: int) -> tuple[int, ...]:
    """Sequences, images or volumes, with about as many pixels in each case."""
    side = round(sizes.side ** (2 / rank))
    return (sizes.batch, *[side + side % 2 * (rank == 3)] * rank, channels)


def _conv(
    sizes: Sizes, ins: int, outs: int, size: int, stride: int = 1, dilation: int = 1, groups: int = 1, rank: int = 2
) -> Case:
    how = {"strides": stride, "padding": "same" if size % 2 else "valid", "dilation_rate": dilation, "use_bias": False}
    if groups == ins > 1 and rank < 3:
        ours = partial(getattr(layers, f"DepthwiseConv{rank}D"), size, depth_multiplier=outs // ins, **how)
    else:
        ours = partial(getattr(layers, f"Conv{rank}D"), outs, size, groups=groups, **how)
    padding, theirs = dilation * (size // 2) if size % 2 else 0, getattr(nn, f"Conv{rank}d")
    return Case(
        f"{rank}-D {ins}->{outs} size {size} stride {stride} dilation {dilation} groups {groups}",
        _images(sizes, ins, rank),
        ours,
        lambda: ChannelsLast(theirs(ins, outs, size, stride, padding, dilation, groups, bias=False)),
    )


def _transposed(sizes: Sizes, ins: int, outs: int, size: int, stride: int, rank: int = 2) -> Case:
    padding, theirs = (size - stride + 1) // 2, getattr(nn, f"ConvTranspose{rank}d")
    return Case(
        f"{rank}-D {ins}->{outs} size {size} stride {stride}",
        _images(sizes._replace(side=sizes.side // 2), ins, rank),
        partial(getattr(layers, f"Conv{rank}DTranspose"), outs, size, stride, "same", use_bias=False),
        lambda: ChannelsLast(theirs(ins, outs, size, stride, padding, (size - stride) % 2, bias=False)),
    )


def _pool(sizes: Sizes, kind: str, channels: int, size: int, stride: int, rank: int = 2) -> Case:
    padding, theirs = size // 2 * (size > stride), getattr(nn, f"{'Max' if kind == 'Max' else 'Avg'}Pool{rank}d")
    return Case(
        f"{rank}-D {kind.lower()} of {channels} size {size} stride {stride}",
        _images(sizes, channels, rank),
        partial(getattr(layers, f"{kind}Pooling{rank}D"), size, stride, "same" if padding else "valid"),
        lambda: ChannelsLast(theirs(size, stride, padding)),
    )


def convolutions(sizes: Sizes) -> Iterator[Case]:
    yield from (_conv(sizes, 64, 64, size, stride) for size, stride in product(range(1, 10), (1, 2)))
    yield from (_conv(sizes, 64, 64, 3, dilation=dilation) for dilation in (2, 4))
    yield from (_conv(sizes, 128, 128, 3, stride, groups=groups) for groups, stride in product((2, 8, 32), (1, 2)))
    yield from (_conv(sizes, *widths, size) for widths, size in product(((3, 64), (21, 50), (100, 77)), (1, 3, 7)))
    yield from (_conv(sizes, ins, outs, size) for ins, outs, size in ((64, 3, 3), (58, 58, 1), (32, 1, 1)))
    yield from (_conv(sizes, 3, 96, size, stride) for size, stride in ((4, 4), (8, 8), (11, 4)))
    yield from (_conv(sizes, *how, rank=1) for how in ((1, 64, 81, 4), (64, 64, 3), (64, 64, 9, 2), (64, 64, 3, 1, 64)))
    yield from (_conv(sizes, *how, rank=3) for how in ((1, 32, 3), (32, 32, 3), (32, 64, 3, 2)))


def transposed(sizes: Sizes) -> Iterator[Case]:
    yield from (_transposed(sizes, 128, 64, size, stride) for size, stride in ((2, 2), (3, 1), (3, 2), (4, 2), (5, 2)))
    yield from (_transposed(sizes, 64, outs, 4, 2) for outs in (1, 3))
    yield from (_transposed(sizes, 128, 64, *how) for how in ((16, 8, 1), (2, 2, 3)))


def pools(sizes: Sizes) -> Iterator[Case]:
    for kind in "Max", "Average":
        yield from (_pool(sizes, kind, 64, size, stride) for size, stride in ((2, 2), (3, 1), (3, 2), (7, 7), (9, 1)))
        yield from (_pool(sizes, kind, *how) for how in ((21, 2, 2), (64, 4, 4, 1), (64, 2, 2, 3)))


def depthwise(sizes: Sizes) -> Iterator[Case]:
    yield from (_conv(sizes, 96, 96, size, stride, groups=96) for size, stride in product(range(1, 10), (1, 2)))
    yield from (_conv(sizes, 96, 96, 3, dilation=dilation, groups=96) for dilation in (2, 4))
    yield from (_conv(sizes, ins, outs, 3, groups=ins) for ins, outs in ((3, 24), (32, 64), (58, 58), (77, 77)))
    yield from (_conv(sizes._replace(side=7), 960, 960, size, groups=960) for size in (3, 5, 7))
    yield from (_conv(sizes, 96, 96, size, groups=96, rank=rank) for size, rank in ((13, 2), (4, 1), (31, 1), (3, 3)))


def dense(sizes: Sizes) -> Iterator[Case]:
    words = [(768, count // sizes.divisor) for count in (30_522, 32_000, 50_257)]
    for ins, outs in (768, 3072), (1000, 1000), (1001, 999), (768, 10), (13, 512), *words:
        shape = (sizes.tokens // 2, ins)
        yield Case(f"{ins}->{outs}", shape, partial(layers.Dense, outs), partial(nn.Linear, ins, outs))


def embeddings(sizes: Sizes) -> Iterator[Case]:
    for words, width in (256, 64), (30_522, 768), (50_257, 300), (500_000, 33):
        table = words // sizes.divisor, width
        ours, theirs = partial(layers.Embedding, *table), partial(nn.Embedding, *table)
        yield Case(f"{table[0]} words of {width}", (sizes.tokens,), ours, theirs, ids=table[0])


def normalization(sizes: Sizes) -> Iterator[Case]:
    for width in (64, 100, 768, 1001, 4096):
        yield Case(f"layer {width}", (sizes.tokens, width), layers.LayerNormalization, partial(nn.LayerNorm, width))
    for width in (24, 64, 100, 256):
        shape = (sizes.batch, sizes.side, sizes.side, width)
        yield Case(f"batch {width}", shape, layers.BatchNormalization, lambda w=width: ChannelsLast(nn.BatchNorm2d(w)))
        grouped = partial(layers.GroupNormalization, 4)
        yield Case(f"group {width}", shape, grouped, lambda w=width: ChannelsLast(nn.GroupNorm(4, w)))


class TorchAttention(nn.Module):
    def __init__(self, heads: int, key_heads: int, size: int, length: int, kind: str) -> None:
        super().__init__()
        self.heads, self.size, self.kind = (heads, key_heads, key_heads), size, kind
        self.qkv, self.out = nn.Linear(heads * size, sum(self.heads) * size), nn.Linear(heads * size, heads * size)
        self.register_buffer("mask", torch.arange(length)[None] < 3 * length // 4 if kind == "padded" else None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.size)).transpose(1, 2).split(self.heads, 1)
        dropout, causal, shared = 0.1 * (self.kind == "dropout"), self.kind == "causal", self.kind == "shared"
        y = F.scaled_dot_product_attention(q, k, v, self.mask, dropout, causal, enable_gqa=shared)
        return self.out(y.transpose(1, 2).flatten(2))


def _our_attention(heads: int, key_heads: int, size: int, length: int, kind: str) -> layers.Layer:
    class SelfAttention(layers.Layer):
        def __init__(self) -> None:
            super().__init__()
            if key_heads < heads:
                self.attend = layers.GroupQueryAttention(size, heads, key_heads)
            else:
                self.attend = layers.MultiHeadAttention(heads, size, dropout=0.1 * (kind == "dropout"))

        def call(self, x, training=False):
            mask = (ops.arange(length) < 3 * length // 4)[None, None] if kind == "padded" else None
            return self.attend(x, x, attention_mask=mask, use_causal_mask=kind == "causal", training=training)

    return SelfAttention()


def attention(sizes: Sizes) -> Iterator[Case]:
    settings = [(size, 512, "plain") for size in (32, 48, 80, 128, 256)]
    settings += product([64], (128, 197, 512, 2048, 8192), ("plain", "causal", "padded", "dropout", "shared"))
    for size, full_length, kind in settings:
        heads, length = 768 // size, max(2, full_length // sizes.divisor)
        how = heads, heads // 4 if kind == "shared" else heads, size, length, kind
        shape = (max(1, sizes.tokens // length), length, heads * size)
        name = f"{kind}, heads of {size}, length {length}"
        yield Case(name, shape, partial(_our_attention, *how), partial(TorchAttention, *how))


class TorchSequences(nn.Module):
    def __init__(self, kind: str, units: int) -> None:
        super().__init__()
        self.layer = getattr(nn, kind)(units, units, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x)[0]


def recurrent(sizes: Sizes) -> Iterator[Case]:
    for kind, (units, full_length) in product(("LSTM", "GRU"), ((64, 512), (250, 128), (1024, 128))):
        length = full_length // sizes.divisor
        ours = partial(getattr(layers, kind), units, return_sequences=True)
        name = f"{kind} of {units}, length {length}"
        yield Case(name, (sizes.batch, length, units), ours, partial(TorchSequences, kind, units))


def sorting(sizes: Sizes) -> Iterator[Case]:
    for width in (8, 1000, 50_257 // sizes.divisor):
        shape = (max(1, 64 * sizes.tokens // width), width)
        yield Case(f"sort {width}", shape, lambda: ops.sort, lambda: lambda x: x.sort(stable=True)[0])
        yield Case(f"top 5 of {width}", shape, lambda: lambda x: ops.top_k(x, 5)[0], lambda: lambda x: x.topk(5)[0])


FAMILIES = {
    family.__name__: family
    for family in (
        convolutions,
        depthwise,
        transposed,
        pools,
        dense,
        embeddings,
        normalization,
        attention,
        recurrent,
        sorting,
    )
}
