import numpy as np
import pytest
from numpy.testing import assert_allclose

from mirrored import losses, ops
from tests.helpers import compiled


def masked(values, mask):
    tensor = ops.convert_to_tensor(values) + 0
    tensor.mask = ops.cast(mask, "bool")
    return tensor


@pytest.mark.parametrize("count", [1, 3])
def test_a_mask_enters_the_divisor_and_weights_do_not(rng, backend, count):
    y, p = rng.normal(size=(2, 5, 4, 3)).astype("float32")
    weights, mask = rng.random(5, "float32"), rng.random((5, 4)) < 0.6

    def loss(y, p, weights, mask):
        return losses.MeanSquaredError()(y, masked(p, mask), weights)

    expected = (((y - p) ** 2).mean(-1) * weights[:, None] * mask).sum() / mask.sum()
    assert_allclose(compiled(loss, y, p, weights, mask, backend=backend, count=count), expected, rtol=1e-5)


def test_a_batch_that_is_all_masked_has_no_loss():
    assert losses.MeanAbsoluteError()(np.ones((2, 3, 1)), masked(np.zeros((2, 3, 1)), np.zeros((2, 3)))) == 0


class Naive(losses.Loss):
    def call(self, y_true, y_pred):
        return ops.square(y_true - y_pred)


class Careful(losses.Loss):
    def call(self, y_true, y_pred):
        return ops.square(y_true - y_pred[:, 0])


@pytest.mark.parametrize(
    ("loss", "true_shape", "pred_shape"),
    [
        (losses.MeanSquaredError(), (6,), (6, 1)),
        (losses.MeanSquaredError(), (6, 1), (6,)),
        (Naive(), (6,), (6, 1)),
        (Naive(), (6, 1), (6,)),
        (Careful(), (6,), (6, 1)),
    ],
)
def test_a_column_never_broadcasts_against_a_row(rng, loss, true_shape, pred_shape):
    y, p = rng.normal(size=(2, 6)).astype("float32")
    result = compiled(loss, y.reshape(true_shape), p.reshape(pred_shape))
    assert_allclose(result, np.mean((y - p) ** 2), rtol=1e-5)


def test_half_precision_is_widened():
    loss = losses.MeanSquaredError(dtype="float16")(np.zeros((2, 1)), np.full((2, 1), 1000, "float16"))
    assert (loss.dtype, float(loss)) == ("float32", 1e6)


def test_saturated_activations_keep_their_logits():
    logits = np.array([[40, 0]], "float16")
    assert_allclose(losses.SparseCategoricalCrossentropy()([1], ops.softmax(logits)), 40)
    assert_allclose(losses.CategoricalCrossentropy()([[0, 1]], ops.softmax(logits)), 40)
    assert_allclose(losses.BinaryCrossentropy()([[0]], ops.sigmoid(logits[:, 0])), 40)


def test_ignored_labels_count_as_masked(rng, backend):
    logits, labels = rng.normal(size=(6, 3)).astype("float32"), np.array([0, -1, 2, -1, 1, 1], "int32")
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    expected = losses.SparseCategoricalCrossentropy(from_logits=True)(labels[labels >= 0], logits[labels >= 0])
    assert_allclose(compiled(loss, labels, logits, backend=backend, count=2), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "targets", "message"),
    [
        ("sparse_categorical_crossentropy", np.eye(3)[[0, 1]], "use 'categorical_crossentropy'"),
        ("categorical_crossentropy", [0, 1], "use 'sparse_categorical_crossentropy'"),
        ("categorical_crossentropy", [[0], [1]], "use 'sparse_categorical_crossentropy'"),
        ("binary_crossentropy", [[0], [1]], "one unit"),
        ("sparse_categorical_crossentropy", [0, 3], "Label 3"),
        ("mse", [0, 1], r"\(2, 3\), but got \(2,\)"),
        ("msee", [0, 1], "Unknown loss 'msee'"),
    ],
)
def test_errors_name_the_fix(name, targets, message):
    with pytest.raises(ValueError, match=message):
        losses.get(name)(targets, np.full((2, 3), 1 / 3))


def test_weights_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"sample_weight has shape \(3,\)"):
        losses.MeanSquaredError()(np.ones((2, 3)), np.ones((2, 3)), np.ones(3))


def test_configs_round_trip():
    loss = losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1, reduction="sum")
    again = losses.deserialize(losses.serialize(loss))
    assert (again.from_logits, again.label_smoothing, again.reduction) == (True, 0.1, "sum")
    assert losses.deserialize(losses.serialize(Naive(name="n")), {"Naive": Naive}).name == "n"
    keras_2 = {"class_name": "MeanSquaredError", "config": {"reduction": "auto", "fn": "mean_squared_error"}}
    assert losses.get(keras_2).reduction == "sum_over_batch_size"
