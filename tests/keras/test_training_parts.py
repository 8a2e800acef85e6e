"""Losses, metrics and optimizers give the numbers of real Keras, and read and write its configs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mirrored import losses, metrics, optimizers
from mirrored.variables import Variable

keras = pytest.importorskip("keras")


def batch(rng, name):
    scores = rng.random((6, 4, 3), "float32")
    labels = rng.integers(3, size=(6, 4))
    targets = labels if name.startswith("Sparse") else np.eye(3, dtype="float32")[labels]
    return targets, scores


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MeanSquaredError", {}),
        ("MeanSquaredError", {"reduction": "mean_with_sample_weight"}),
        ("MeanAbsoluteError", {"reduction": None}),
        ("BinaryCrossentropy", {"label_smoothing": 0.2}),
        ("BinaryCrossentropy", {"from_logits": True, "reduction": "sum"}),
        ("CategoricalCrossentropy", {"label_smoothing": 0.2}),
        ("CategoricalCrossentropy", {"from_logits": True}),
        ("SparseCategoricalCrossentropy", {}),
        ("SparseCategoricalCrossentropy", {"from_logits": True, "ignore_class": 1}),
        ("SparseCategoricalCrossentropy", {"label_smoothing": 0.2, "ignore_class": 0}),
    ],
)
def test_losses(rng, name, options):
    ours, theirs = getattr(losses, name)(**options), getattr(keras.losses, name)(**options)
    assert ours.get_config() == theirs.get_config()
    y, p = batch(rng, name)
    for weights in None, rng.random((6, 4), "float32"), rng.random((6, 1), "float32"):
        assert_allclose(ours(y, p, weights), theirs(y, p, weights), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Accuracy", {}),
        ("BinaryAccuracy", {"threshold": 0.3}),
        ("CategoricalAccuracy", {}),
        ("SparseCategoricalAccuracy", {}),
        ("MeanSquaredError", {}),
        ("MeanAbsoluteError", {}),
        ("BinaryCrossentropy", {"label_smoothing": 0.1}),
        ("CategoricalCrossentropy", {"from_logits": True}),
        ("SparseCategoricalCrossentropy", {}),
        ("Mean", {}),
        ("Sum", {}),
    ],
)
def test_metrics(rng, name, options):
    theirs = getattr(keras.metrics, name)(**options)
    ours = metrics.get(keras.metrics.serialize(theirs))
    assert keras.metrics.get(metrics.serialize(ours)).get_config() == theirs.get_config()
    for weights in None, rng.random((6, 4), "float32"), rng.random(6, "float32"):
        y, p = batch(rng, name)
        arguments = {"Mean": (p,), "Sum": (p,), "Accuracy": (y, p.round())}.get(name, (y, p))
        assert_allclose(ours(*arguments, sample_weight=weights), theirs(*arguments, sample_weight=weights), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"clipvalue": 0.3}),
        ("SGD", {"momentum": 0.9, "clipnorm": 1.0, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "global_clipnorm": 1.0}),
        ("Adam", {}),
        ("Adam", {"amsgrad": True, "beta_2": 0.5, "gradient_accumulation_steps": 2}),
        ("AdamW", {"epsilon": 0.1, "learning_rate": 0.1}),
        ("RMSprop", {}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
    ],
)
def test_optimizers(rng, name, options):
    ours, theirs = getattr(optimizers, name)(**options), getattr(keras.optimizers, name)(**options)
    assert ours.get_config() | {"name": None} == theirs.get_config() | {"name": None}
    starts = [rng.normal(size=shape).astype("float32") for shape in ((3, 2), (2,))]
    our_weights, their_weights = [Variable(w) for w in starts], [keras.Variable(w) for w in starts]
    for _ in range(5):
        gradients = [rng.normal(size=w.shape).astype("float32") for w in starts]
        ours.apply(gradients, our_weights)
        theirs.apply([keras.ops.array(g) for g in gradients], their_weights)
    for a, b in zip(our_weights + ours.variables, their_weights + theirs.variables, strict=True):
        assert_allclose(a.numpy(), b.numpy(), rtol=1e-5, atol=1e-7)


def test_loss_scale_configs_go_both_ways():
    theirs = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.5), 64.0, 10)
    ours = optimizers.get(keras.optimizers.serialize(theirs))
    back = keras.optimizers.get(optimizers.serialize(ours))
    assert (back.initial_scale, back.dynamic_growth_steps, float(back.learning_rate)) == (64, 10, 0.5)
