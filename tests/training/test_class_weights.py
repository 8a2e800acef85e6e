"""`class_weight` trains as the matching `sample_weight` does."""

import numpy as np
import pytest

import mirrored
from mirrored import layers, losses, ops


class Undeclared(mirrored.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


def own_loss(y_true, y_pred):
    return ops.sparse_categorical_crossentropy(y_true, y_pred)


@pytest.mark.parametrize("wrap", [lambda model: model, Undeclared])
@pytest.mark.parametrize("shape", [(6,), (6, 3), (6, 3, 3)])
@pytest.mark.parametrize(
    ("loss", "encode"),
    [
        ("sparse_categorical_crossentropy", lambda y: y),
        (losses.SparseCategoricalCrossentropy(), lambda y: y[..., None]),
        (own_loss, lambda y: y),
        ("categorical_crossentropy", lambda y: np.eye(3)[y]),
        ("hinge", lambda y: 2 * np.eye(3)[y] - 1),
        ("binary_crossentropy", lambda y: 0.1 + 0.9 * np.eye(3)[y]),
        ("mse", lambda y: 0.1 + 0.7 * np.eye(3)[y]),
    ],
)
def test_each_label_gets_the_weight_of_its_class(loss, encode, shape, wrap, rng):
    x, labels = rng.normal(size=(*shape, 2)), rng.integers(0, 3, shape)
    model = wrap(mirrored.Sequential([mirrored.Input(x.shape[1:]), layers.Dense(3, "softmax")]))
    model.compile("sgd", loss)
    expected = model.test_on_batch(x, encode(labels), np.where(labels == 1, 5, 1))
    assert model.train_on_batch(x, encode(labels), class_weight={0: 1, 1: 5}) == pytest.approx(expected, rel=1e-6)


def test_a_binary_mask_with_no_channel_axis(rng):
    x, labels = rng.normal(size=(4, 3, 3, 2)), rng.integers(0, 2, (4, 3, 3))
    model = mirrored.Sequential([mirrored.Input((3, 3, 2)), layers.Dense(1, "sigmoid")])
    model.compile("sgd", "binary_crossentropy")
    p = model(x).numpy()[..., 0]
    expected = np.mean(np.where(labels, -5 * np.log(p), -np.log(1 - p)))
    assert model.train_on_batch(x, labels, class_weight={1: 5}) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("class_weight", "message"), [({1: 5}, "not one-hot"), ({0.5: 5}, "class numbers"), ({"cat": 5}, "class numbers")]
)
def test_what_has_no_single_class_is_refused(class_weight, message):
    model = mirrored.Sequential([mirrored.Input((2,)), layers.Dense(3, "sigmoid")])
    model.compile("sgd", "binary_crossentropy")
    with pytest.raises(ValueError, match=message):
        model.train_on_batch(np.ones((1, 2)), np.array([[1, 1, 0]]), class_weight=class_weight)
