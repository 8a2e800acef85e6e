"""Losses, metrics and optimizers give the numbers of real Keras, and read and write its configs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mirrored import losses, metrics, optimizers
from mirrored.variables import Variable
from tests.keras.quick import keras_on_numpy

keras = keras_on_numpy()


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
        ("Huber", {"delta": 0.4}),
        ("LogCosh", {}),
        ("MeanSquaredLogarithmicError", {}),
        ("MeanAbsolutePercentageError", {}),
        ("KLDivergence", {}),
        ("Poisson", {}),
        ("CosineSimilarity", {}),
        ("Hinge", {}),
        ("SquaredHinge", {}),
        ("CategoricalHinge", {}),
        ("BinaryFocalCrossentropy", {"label_smoothing": 0.1}),
        ("BinaryFocalCrossentropy", {"apply_class_balancing": True, "gamma": 1.5, "from_logits": True}),
        ("CategoricalFocalCrossentropy", {"label_smoothing": 0.1}),
        ("CategoricalFocalCrossentropy", {"alpha": [0.2, 0.5, 0.3], "from_logits": True}),
        ("Dice", {}),
        ("Tversky", {"alpha": 0.3, "beta": 0.8, "axis": -1}),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning:keras")
def test_losses(rng, name, options):
    ours, theirs = getattr(losses, name)(**options), getattr(keras.losses, name)(**options)
    assert ours.get_config().items() >= theirs.get_config().items()
    assert keras.losses.get(losses.serialize(ours)).get_config() == theirs.get_config()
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
        ("RootMeanSquaredError", {}),
        ("MeanAbsolutePercentageError", {}),
        ("MeanSquaredLogarithmicError", {}),
        ("LogCoshError", {}),
        ("CosineSimilarity", {}),
        ("KLDivergence", {}),
        ("Poisson", {}),
        ("Hinge", {}),
        ("SquaredHinge", {}),
        ("CategoricalHinge", {}),
        ("TopKCategoricalAccuracy", {"k": 2}),
        ("SparseTopKCategoricalAccuracy", {"k": 2}),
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
        ("TruePositives", {}),
        ("FalsePositives", {"thresholds": [0.2, 0.7]}),
        ("TrueNegatives", {"thresholds": 0.3}),
        ("FalseNegatives", {}),
        ("Precision", {}),
        ("Precision", {"top_k": 2, "class_id": 1}),
        ("Recall", {"thresholds": [0.2, 0.7], "class_id": 2}),
        ("Recall", {"top_k": 1, "thresholds": 0.6}),
        ("AUC", {}),
        ("AUC", {"curve": "PR", "from_logits": True}),
        ("AUC", {"curve": "PR", "summation_method": "minoring", "label_weights": [1, 2, 0.5]}),
        ("AUC", {"thresholds": [0.6, 0.1, 0.3], "summation_method": "majoring"}),
        ("AUC", {"multi_label": True, "label_weights": [1, 2, 0.5]}),
        ("F1Score", {}),
        ("F1Score", {"average": "micro", "threshold": 0.4}),
        ("F1Score", {"average": "macro"}),
        ("FBetaScore", {"average": "weighted", "beta": 2.0}),
        ("R2Score", {}),
        ("R2Score", {"class_aggregation": None}),
        ("R2Score", {"class_aggregation": "variance_weighted_average", "num_regressors": 2}),
        ("MeanIoU", {"num_classes": 4}),
        ("IoU", {"num_classes": 3, "target_class_ids": [0, 2], "ignore_class": 1}),
        ("OneHotIoU", {"num_classes": 3, "target_class_ids": [1]}),
        ("OneHotMeanIoU", {"num_classes": 3}),
        ("BinaryIoU", {"threshold": 0.4}),
    ],
)
def test_metrics_that_count(rng, name, options):
    keras.utils.clear_session(free_memory=False)  # for the default name
    theirs = getattr(keras.metrics, name)(**options)
    assert getattr(metrics, name)(**options).name == theirs.name
    ours = metrics.get(keras.metrics.serialize(theirs))
    back = keras.metrics.get(metrics.serialize(ours))
    assert str(back.get_config() | {"dtype": None}) == str(theirs.get_config() | {"dtype": None})  # may hold arrays
    for weights in None, None if name == "BinaryIoU" else rng.integers(4, size=24):
        y, p = (array.reshape(24, 3) for array in batch(rng, name))
        if name in ("IoU", "MeanIoU"):
            y, p = y.argmax(-1), p.argmax(-1)
        assert_allclose(ours(y, p, weights), theirs(y, p, weights), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ExponentialDecay", (0.1, 3, 0.5)),
        ("ExponentialDecay", (0.1, 3, 0.5, True)),
        ("InverseTimeDecay", (0.1, 3, 0.5)),
        ("InverseTimeDecay", (0.1, 3, 0.5, True)),
        ("PolynomialDecay", (0.1, 7)),
        ("PolynomialDecay", (0.1, 4, 0.01, 0.5, True)),
        ("PiecewiseConstantDecay", ([2, 6], [0.1, 0.05, 0.01])),
        ("CosineDecay", (0.1, 7, 0.1)),
        ("CosineDecay", (0.01, 5, 0.1, "warm", 0.2, 3)),
        ("CosineDecayRestarts", (0.1, 3, 2.0, 0.8, 0.1)),
        ("CosineDecayRestarts", (0.1, 4, 1.0, 0.5)),
    ],
)
def test_schedules(name, arguments):
    ours, theirs = (getattr(k.schedules, name)(*arguments) for k in (optimizers, keras.optimizers))
    assert ours.get_config() == theirs.get_config()
    assert_allclose([float(ours(step)) for step in range(12)], [theirs(step) for step in range(12)], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adagrad", {"learning_rate": 0.1, "initial_accumulator_value": 0.3}),
        ("Adadelta", {"learning_rate": 1.0, "epsilon": 0.01}),
        ("Adamax", {"learning_rate": 0.1, "beta_2": 0.7}),
        ("Nadam", {"learning_rate": 0.1}),
        ("Nadam", {"learning_rate": 0.1, "gradient_accumulation_steps": 2}),
        ("Lion", {"learning_rate": 0.1, "weight_decay": 0.1}),
        ("Adam", {"learning_rate": 0.1, "use_ema": True, "ema_momentum": 0.6, "gradient_accumulation_steps": 2}),
        ("SGD", {"learning_rate": 0.1, "use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": 2}),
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
