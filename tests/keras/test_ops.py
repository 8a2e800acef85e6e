"""The same calls on our ops, activations, initializers, regularizers and constraints, and on Keras's."""

import inspect

import numpy as np
import pytest

from mirrored import activations, constraints, initializers, ops, random, regularizers
from tests.keras.arrays import CHANCES, IMAGE, SEQUENCE, TABLE, TIED, assert_same, normal
from tests.keras.quick import keras_on_numpy

keras = keras_on_numpy()


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in listed if p.kind is not p.VAR_KEYWORD]


@pytest.mark.parametrize(
    "module", [ops, ops.nn, ops.image, ops.linalg, activations, random, initializers, regularizers, constraints]
)
def test_names_and_signatures(module):
    theirs = keras
    for part in module.__name__.split(".")[1:]:
        theirs = getattr(theirs, part)
    for name in set(module.__all__) - {"nn", "image", "linalg", "Initializer", "Regularizer", "Constraint"}:
        if parameters(getattr(theirs, name)):
            assert parameters(getattr(module, name)) == parameters(getattr(theirs, name)), name


@pytest.mark.parametrize("name", sorted(set(activations.__all__) - {"get", "serialize", "deserialize", "threshold"}))
def test_activations(name):
    x = 4 * normal(5, 8)
    assert_same(activations.get(name)(x), getattr(keras.activations, name)(x))
    assert activations.serialize(activations.get(name)) == keras.activations.serialize(keras.activations.get(name))


@pytest.mark.parametrize("options", [(0.1, None, 0), (0.1, 2.0, 0.5), (0, 6.0, 0), (0.2, 1.0, -1.0), (0, None, -1)])
def test_relu_options(options):
    x = 4 * normal(5, 8)
    assert_same(activations.relu(x, *options), keras.activations.relu(x, *options))


CALLS = [
    ("gelu", TABLE),
    ("conv", IMAGE, normal(3, 2, 4, 5), (2, 3), "same"),
    ("conv", IMAGE, normal(3, 2, 2, 6), 1, "valid", None, (2, 3)),
    ("conv", SEQUENCE, normal(4, 4, 3), 2, "same"),
    ("depthwise_conv", IMAGE, normal(3, 3, 4, 2), 2, "same"),
    ("separable_conv", SEQUENCE, normal(3, 4, 2), normal(1, 8, 5), 2),
    ("conv_transpose", IMAGE, normal(3, 4, 5, 4), 2, "same"),
    ("conv_transpose", IMAGE, normal(1, 2, 5, 4), 3, "same"),
    ("conv_transpose", IMAGE, normal(2, 4, 5, 4), 3, "valid"),
    ("conv_transpose", IMAGE, normal(3, 4, 5, 4), 3, "same", (2, 1)),
    ("conv_transpose", IMAGE, normal(2, 5, 5, 4), 2, "same", (0, 0)),
    ("conv_transpose", IMAGE, normal(3, 2, 5, 4), 1, "same", None, None, 3),
    ("conv_transpose", SEQUENCE, normal(3, 5, 4), 2, "valid", 1),
    ("max_pool", IMAGE, (3, 2), 2, "same"),
    ("max_pool", SEQUENCE, 2, 2),
    ("average_pool", IMAGE, 3, 2, "same"),
    ("average_pool", SEQUENCE, 3, 2),
    ("normalize", TABLE),
    ("normalize", TABLE, 0, 3),
    ("batch_normalization", SEQUENCE, normal(9), normal(9) ** 2, 1, normal(9)[::-1], normal(9) + 1),
    ("categorical_crossentropy", CHANCES[::-1], CHANCES),
    ("categorical_crossentropy", CHANCES[::-1], TABLE, True, 0),
    ("sparse_categorical_crossentropy", np.array([7, 0, 3, 3, 1]), CHANCES),
    ("sparse_categorical_crossentropy", np.array([[7], [0], [3], [3], [1]]), TABLE, True),
    ("binary_crossentropy", CHANCES[::-1], CHANCES),
    ("one_hot", np.array([[0, 2], [-1, 3]]), 3, 1),
    ("moments", IMAGE, [0, 1]),
    ("logsumexp", 100 * TABLE, 1),
    ("divide_no_nan", TABLE, np.round(TABLE)),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_ops(call):
    name, *arguments = call
    assert_same(getattr(ops, name)(*arguments), getattr(keras.ops, name)(*arguments))


@pytest.mark.parametrize(
    "theirs",
    [
        keras.regularizers.L1(0.3),
        keras.regularizers.L2(0.3),
        keras.regularizers.L1L2(0.3, 0.1),
        keras.regularizers.OrthogonalRegularizer(0.5),
        keras.regularizers.OrthogonalRegularizer(0.5, "columns"),
        keras.constraints.NonNeg(),
        keras.constraints.MaxNorm(2),
        keras.constraints.UnitNorm([0, 1]),
        keras.constraints.MinMaxNorm(2.0, 3.0, 0.5, 1),
    ],
    ids=lambda item: type(item).__name__,
)
def test_regularizers_and_constraints(theirs):
    module = regularizers if isinstance(theirs, keras.Regularizer) else constraints
    ours = module.deserialize(keras.saving.serialize_keras_object(theirs))
    assert_same(ours(TABLE), theirs(TABLE))
    assert ours.get_config() == theirs.get_config()


@pytest.mark.parametrize("name", [n for n in initializers.__all__ if n[0].isupper() and n != "Initializer"])
def test_initializers_have_the_same_distribution(name):
    shape = (200, 120) if name == "Identity" else (2, 100, 120)
    ours = initializers.deserialize(keras.initializers.serialize(getattr(keras.initializers, name)()))
    keras.utils.set_random_seed(0)
    theirs = keras.initializers.deserialize(initializers.serialize(ours))
    a, b = np.array(ours(shape)), np.array(theirs(shape))
    levels = [0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99]
    np.testing.assert_allclose(np.quantile(a, levels), np.quantile(b, levels), atol=0.12 * b.std())
    np.testing.assert_allclose(a.std(), b.std(), rtol=0.02)


WARPS = np.array([[0.9, 0.4, -3.3, -0.3, 1.2, 9.4, 0, 0], [-1.1, 0.2, 0.7, 0.1, 2.7, -4.2, 0, 0]], "float32")
RARER_CALLS = {
    "sort": lambda o: [o.sort(TIED), o.argsort(TIED), o.sort(IMAGE, 1), o.argsort(TABLE, None)],
    "in_top_k": lambda o: [o.in_top_k(np.arange(5), TABLE.round(), 3)],
    "patches": lambda o: [o.image.extract_patches(IMAGE, 3), o.image.extract_patches(IMAGE[0], (2, 3), 2, 1, "same")],
    "dilated patches": lambda o: [o.image.extract_patches(IMAGE, 2, 1, (2, 3))],
    "resize": lambda o: [o.image.resize(IMAGE[0], (3, 11), antialias=True), o.image.rgb_to_grayscale(IMAGE[..., :3])],
    "warps": lambda o: [
        o.image.affine_transform(IMAGE, WARPS, fill_mode=mode, fill_value=2)
        for mode in ("constant", "nearest", "wrap", "reflect", "mirror")
    ],
    "norms": lambda o: [
        o.layer_normalization(IMAGE, IMAGE[0, 0], IMAGE[1, 1], (2, 3)),
        o.rms_normalization(TABLE, TABLE[0]),
    ],
    "functions": lambda o: [f(2 * CHANCES - 1) for f in (o.arcsin, o.arccos, o.arctanh, o.sinh, o.cosh, o.exp2)],
    "cuts": lambda o: [o.trunc(TABLE), o.nan_to_num(TIED, 5.0, neginf=-9.0), o.threshold(TABLE, 0.3, -2.0)],
    "diagonals": lambda o: [o.diag(TABLE[0], -2), o.diag(TABLE[0], 1), o.diag(TABLE, 1), o.trace(IMAGE, -1, 3, 1)],
    "lines": lambda o: [o.diff(IMAGE, 2, 1), o.append(TABLE, IMAGE), o.average(TABLE, 0, CHANCES[:, 0])],
    "scatter": lambda o: [
        o.multi_hot(np.array([[0, 3, 3], [1, 2, 0]]), 5),
        o.fori_loop(1, 4, lambda i, x: x * i + 1, o.array(TABLE)),
    ],
}


@pytest.mark.parametrize("name", RARER_CALLS)
def test_rarer_ops(name):
    for ours, theirs in zip(RARER_CALLS[name](ops), RARER_CALLS[name](keras.ops), strict=True):
        assert_same(ours, theirs)
