"""A model in Keras's layers compiles to as cheap a step as the same model in ours."""

from collections import Counter

import keras
import numpy as np
import pytest

import mirrored
from mirrored.graph import attention
from tests.helpers import replicas


def images(k):
    x = inputs = k.Input((16, 16, 8))
    for normalization in (k.layers.BatchNormalization(), k.layers.GroupNormalization(4)):
        x = k.layers.ReLU()(normalization(k.layers.Conv2D(16, 3, use_bias=False)(x)))
    return k.Model(inputs, k.layers.Dense(8)(k.layers.GlobalAveragePooling2D()(x)))


def text(k):
    inputs = k.Input((32,), dtype="int32")
    x = k.layers.Embedding(8, 32, mask_zero=True)(inputs)
    x = k.layers.LayerNormalization()(x + k.layers.MultiHeadAttention(2, 16, dropout=0.1)(x, x, use_causal_mask=True))
    return k.Model(inputs, k.layers.Dense(8)(k.layers.GlobalAveragePooling1D()(x)))


def instructions(k, build, rng):
    k.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = build(k)
    finally:
        k.mixed_precision.set_global_policy("float32")
    model.compile("adam", k.losses.SparseCategoricalCrossentropy(from_logits=True))
    x = rng.integers(8, size=(16, *model.input.shape[1:])).astype(model.input.dtype)
    with replicas("cpu"):
        model.train_on_batch(x, np.arange(16, dtype="int32") % 8)
    function = getattr(model, "_runner", model)._programs.function("train")
    return function.step_for(function.latest_specs).program.instructions


@pytest.mark.parametrize("build", [images, text])
def test_the_same_products_and_passes_over_memory(build, rng, monkeypatch):
    monkeypatch.setattr(attention, "_LONGEST_WHOLE", 4)
    monkeypatch.setattr(attention, "_BLOCK_QUERIES", 16)
    ours, theirs = (instructions(k, build, rng) for k in (mirrored, keras))

    def heavy(program):
        return Counter(each.op for each in program if each.primitive.is_heavy)

    def traffic(program):
        return sum(buffer.nbytes for each in program for buffer, _ in each.accesses())

    assert heavy(theirs) == heavy(ours)
    assert traffic(theirs) <= 1.03 * traffic(ours)
