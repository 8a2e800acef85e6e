"""A model in Keras's layers compiles to as cheap a step as the same model in ours, and is planned like it."""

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


def dense(k, **options):
    layers = [k.layers.Dense(16), k.layers.BatchNormalization(**options), k.layers.Dense(3)]
    model = k.Sequential([k.Input((5, 4)), *layers])
    model.compile(k.optimizers.SGD(0.1), k.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def test_plan_counts_what_it_does_for_our_model(rng):
    model, ours = dense(keras), dense(mirrored).plan(8, "2xpcie4")
    declared = model.plan(8, "2xpcie4")
    assert declared.bytes_sent == pytest.approx(ours.bytes_sent, rel=0.05)
    assert int(model.optimizer.iterations) == 0
    model.train_on_batch(rng.random((4, 5, 4), "float32"), rng.integers(3, size=(4, 5), dtype="int32"))
    assert repr(model.plan(8, "2xpcie4")) == repr(declared)


def test_plan_says_what_it_lacks():
    model = keras.Sequential([keras.layers.Dense(1)])
    with pytest.raises(ValueError, match="compile"):
        model.plan(8)
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="needs the shapes of a batch"):
        model.plan(8)


def test_scaling_leaves_the_model_as_it_was(rng):
    model = dense(keras)
    before = [variable.numpy() for variable in model.variables]
    report = mirrored.scaling(model, rng.random((8, 5, 4)), rng.integers(3, size=(8, 5)), 8, machine="2xpcie4")
    assert [row.devices for row in report.rows] == [1, 2]
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize("options", [{}, {"axis": 1, "center": False, "scale": False}])
def test_each_replica_can_keep_its_own_statistics(backend, rng, options):
    x, y, weights = rng.normal(size=(7, 5, 4)), rng.integers(3, size=(7, 5)), dense(mirrored, **options).get_weights()

    def trained(k, sync):
        model = dense(k, **options)
        model.set_weights(weights)
        with mirrored.MirroredStrategy(replicas(backend, 2).devices, sync_batch_norm=sync):
            model.fit(x, y, 7, epochs=3, shuffle=False, verbose=0)
        return np.concatenate([each.ravel() for each in model.get_weights()])

    apart = trained(keras, False)
    np.testing.assert_allclose(apart, trained(mirrored, False), atol=1e-5)
    assert np.abs(apart - trained(keras, True)).max() > 1e-3
