"""What the ops of neural networks promise beyond Keras's numbers, and control over gradients and branches."""

import numpy as np
import pytest

from mirrored import activations, ops
from mirrored.tape import GradientTape
from mirrored.variables import Variable
from tests.helpers import compiled

SMOOTH = ["elu", "selu", "celu", "gelu", "silu", "softplus", "log_sigmoid", "mish", "softsign", "hard_silu"]
FUNCTIONS = [ops.gelu, *map(activations.get, SMOOTH)]


def with_slope(function, x):
    with GradientTape() as tape:
        y = function(x)
    return y, tape.gradient(y, x)


def test_activations_stay_finite_far_out(backend):
    x = np.array([-1e30, -1e4, -100, 0, 100, 1e4, 1e30], "float32")
    assert np.isfinite(compiled(lambda x: [with_slope(f, x) for f in FUNCTIONS], x, backend=backend)).all()


def test_activations_round_once(rng):
    x = rng.normal(size=500).astype("float16")
    for function in FUNCTIONS:
        expected = function(x.astype("float32")).numpy().astype("float16")
        np.testing.assert_array_equal(function(x), expected, strict=True)


def test_cross_entropies_use_the_logits_behind_saturated_halves(backend):
    def losses(x):
        chances = ops.cast(ops.softmax(x), "float32")
        return (
            ops.sparse_categorical_crossentropy([1], chances),
            ops.categorical_crossentropy([[0, 1]], chances),
            ops.binary_crossentropy([[1]], ops.sigmoid(x[:, 1:] * 2))[0],
        )

    found = compiled(losses, np.array([[20, -20]], "float16"), backend=backend)
    np.testing.assert_allclose(found, np.full((3, 1), 40, "float32"), rtol=1e-6, strict=True)


@pytest.mark.parametrize("label", [3, -1, np.nan])
def test_a_label_out_of_range_is_named(label, backend):
    arrays = np.array([0, label, 2], "float32"), np.ones((3, 3), "float32")
    message = rf"Label {'NaN' if np.isnan(label) else label}.* \[0, 3\)"
    with pytest.raises(ValueError, match=message):
        ops.sparse_categorical_crossentropy(*arrays)
    with pytest.raises(ValueError, match=message):
        compiled(ops.sparse_categorical_crossentropy, *arrays, backend=backend, count=2)


def test_custom_gradient(rng):
    @ops.custom_gradient
    def rounded(x):
        return ops.round(x), lambda upstream: upstream * x

    x = rng.normal(size=6).astype("float32")
    found = compiled(lambda x: with_slope(lambda x: 3 * rounded(x), x), x)
    np.testing.assert_allclose(found, [3 * np.round(x), 3 * x])


@pytest.mark.parametrize(("value", "result", "count"), [(1, 20, 1), (5, -5, -10)])
def test_cond_keeps_the_effects_of_one_branch(value, result, count):
    counter = Variable(0)

    def inside(index):
        counter.assign_add(1)
        return ops.take([10, 20], index)

    def outside(index):
        counter.assign_sub(10)
        return -index

    found = compiled(lambda i: ops.cond(i < 2, lambda: inside(i), lambda: outside(i)), np.array([value], "int32"))
    assert (found[0], int(counter)) == (result, count)
