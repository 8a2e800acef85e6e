"""What the comparisons with Keras cannot show: replicas, randomness, open sizes, and refusals."""

import json

import numpy as np
import pandas as pd
import pytest

import mirrored
from mirrored import layers as L
from mirrored import mixed_precision, ops, random, seeds
from tests.helpers import compiled, program_of, replicas


def augmentation():
    return [
        L.RandomFlip(),
        L.RandomRotation(0.1),
        L.RandomTranslation(0.2, 0.2, "constant", "nearest"),
        L.RandomZoom(0.2, fill_mode="wrap"),
        L.RandomContrast(0.2, (-9, 9)),
        L.RandomBrightness(0.02, (-9, 9)),
        L.RandomCrop(6, 6),
        L.Resizing(5, 4, antialias=True),
    ]


def images(x):
    stack = [
        *augmentation(),
        L.SeparableConv2D(4, 3, padding="same", depth_multiplier=2),
        L.GroupNormalization(2),
        L.PReLU(shared_axes=(1, 2)),
        L.SpatialDropout2D(0.2),
        L.UpSampling2D(interpolation="bilinear"),
        L.Cropping2D(3),
        L.Conv2DTranspose(2, 3, 2),
        L.UpSampling2D((1, 2)),
        L.GaussianNoise(0.1),
    ]
    for layer in stack:
        x = layer(x)
    return L.GlobalAveragePooling2D()(x)


def sequences(x):
    x = L.MultiHeadAttention(2, 2, attention_axes=1)(x, x)
    y = L.Dense(4)(L.Masking()(L.Reshape((7, -1))(L.Lambda(lambda x: ops.image.extract_patches(x, (1, 4)))(x))))
    y = L.GaussianDropout(0.1)(L.Attention()([y, y], use_causal_mask=True))
    y = L.EinsumDense("abc,cd->abd", (None, 3), bias_axes="d")(L.MultiHeadAttention(2, 2)(y, y))
    return ops.top_k(L.Flatten()(L.Dot(1, normalize=True)([y, L.AlphaDropout(0.1)(y)])[:, 0, 1:]), 2)[0]


def model_of(make, shape=(7, 8, 3)):
    seeds.set_random_seed(1)
    x = L.Input(shape)
    model = mirrored.Model(x, make(x))
    model.compile(mirrored.optimizers.SGD(0.002), "mse")  # larger steps are unstable here, and magnify rounding
    return model


@pytest.mark.parametrize("make", [images, sequences])
def test_one_answer(make, backend, rng):
    x, y = rng.normal(size=(10, 7, 8, 3)).astype("float32"), rng.normal(size=(10, 2)).astype("float32")
    results = []
    for strategy in (replicas("cpu"), replicas(backend, 3)):
        with strategy:
            model = model_of(make)
            model.fit(x, y, batch_size=5, epochs=2, verbose=0)
            results.append([*model.get_weights(), model.predict(x, verbose=0)])
    for one, three in zip(*results, strict=True):
        np.testing.assert_allclose(three, one, atol=1e-5)


@pytest.mark.parametrize("make", [images, sequences])
def test_rows_stay_on_their_replicas(make):
    model = model_of(make)
    program = program_of(lambda x: model(x, training=True), np.zeros((5, 7, 8, 3), "float32"), count=3)
    assert program.split_outputs
    for instruction in program.instructions:
        assert len({buffer.replica for buffer, _ in instruction.accesses()}) <= 1, instruction


@pytest.mark.parametrize("make", [images, sequences])
def test_half_precision_stays_close(make, rng):
    x = rng.normal(size=(2, 7, 8, 3)).astype("float32")
    expected = model_of(make)(x, training=True)
    mixed_precision.set_global_policy("mixed_float16")
    got = model_of(make)(x, training=True)
    assert got.dtype == "float16"
    np.testing.assert_allclose(got, expected, atol=2e-2)


def test_sorting_and_scattering_compile(backend, rng):
    x, ids = rng.integers(0, 9, (5, 11)).astype("float32"), np.array([1, 0, 1, 2, 1], "int32")

    def function(x, ids):
        return ops.argsort(x), ops.sort(x, 0), ops.segment_sum(x, ids, 3), random.shuffle(x, seed=1)

    order, columns, sums, shuffled = compiled(function, x, ids, backend=backend, count=3)
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(columns, np.sort(x, 0))
    np.testing.assert_array_equal(sums, [x[ids == i].sum(0) for i in range(3)])
    np.testing.assert_array_equal(shuffled, random.shuffle(x, seed=1))


@pytest.mark.parametrize("size", [1, 2, 7, 16, 300])
def test_sorting_and_shuffling_any_size(size, rng):
    x = rng.integers(0, 50, (3, size), dtype="uint8")
    np.testing.assert_array_equal(ops.argsort(x), np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(ops.top_k(x, size)[1], np.argsort(-x.astype(int), kind="stable"))
    shuffled = np.array(random.shuffle(np.arange(size)))
    assert sorted(shuffled) == list(range(size))
    assert size < 16 or list(shuffled) != list(range(size))


def test_open_sizes(rng):
    stack = [L.ZeroPadding2D(), L.DepthwiseConv2D(3, 2), L.Conv2DTranspose(4, 2, 2), L.GroupNormalization(2)]
    model = mirrored.Sequential(
        [L.Input((None, None, 3)), *stack, L.UpSampling2D(2, None, "bilinear"), L.Cropping2D(1)]
    )
    assert model.output_shape == (None, None, None, 4)
    assert model.predict(rng.normal(size=(2, 6, 9, 3)), verbose=0).shape == (2, 10, 18, 4)
    assert mirrored.Sequential([model, *augmentation()])(L.Input((None, None, 3))).shape == (None, 5, 4, 4)


def test_flips_are_drawn_for_each_image_and_axis():
    corners = np.tile(np.arange(4.0).reshape(2, 2, 1), (2000, 1, 1, 1))
    shares = np.bincount(np.array(L.RandomFlip()(corners))[:, 0, 0, 0].astype(int)) / 2000
    np.testing.assert_allclose(shares, [0.25] * 4, atol=0.04)
    assert set(np.array(L.RandomFlip("horizontal")(corners))[:, 0, 0, 0]) == {0, 1}
    np.testing.assert_array_equal(L.RandomFlip()(corners, training=False), corners)


def test_random_crop_reaches_every_place_and_keeps_its_size():
    image, layer = np.arange(12.0).reshape(3, 4, 1), L.RandomCrop(2, 2)
    assert {int(layer(image)[0, 0, 0]) for _ in range(60)} == {0, 1, 2, 4, 5, 6}
    np.testing.assert_allclose(layer(image, training=False), L.Resizing(2, 2, crop_to_aspect_ratio=True)(image))
    assert L.RandomCrop(5, 2)(image).shape == (5, 2, 1)


def test_contrast_goes_both_ways():
    gains = np.array(L.RandomContrast(0.5, (-9, 9))(np.tile([[[-1.0], [1.0]]], (999, 1, 1, 1))))[:, 0, 1, 0]
    np.testing.assert_allclose([gains.min(), gains.max()], [0.5, 1.5], atol=0.02)


@pytest.mark.parametrize(
    ("make", "variance"),
    [
        (lambda: L.GaussianNoise(2.0), 5),
        (lambda: L.GaussianDropout(0.2), 1.25),
        (lambda: L.AlphaDropout(0.3), 1),
        (lambda: L.SpatialDropout1D(0.2), 1.25),
    ],
)
def test_noise_has_its_variance(make, variance, rng):
    x = rng.normal(size=(500, 4, 30)).astype("float32")
    y = np.array(make()(x, training=True))
    np.testing.assert_allclose([y.mean(), y.var() / variance], [0, 1], atol=0.03)
    assert np.abs(y - x).mean() > 0.1
    np.testing.assert_array_equal(make()(x), x)


def test_spatial_dropout_drops_whole_channels():
    y = np.array(L.SpatialDropout2D(0.5)(np.ones((9, 3, 4, 5)), training=True))
    assert set(y.mean((1, 2)).ravel()) == {0, 2}


@pytest.mark.parametrize(
    "form",
    [np.array, pd.DataFrame, np.ndarray.tolist, lambda x: [x[:7], x[7:]], lambda x: ((b, 0) for b in np.split(x, 4))],
)
def test_adapt(form, rng):
    x, layer = rng.normal(1e4, 3, (20, 3)), L.Normalization()
    layer.adapt(form(x))
    np.testing.assert_allclose(layer.get_weights()[:2], [x.mean(0), x.var(0)], rtol=1e-6)
    inverse = L.Normalization(mean=layer.mean[0], variance=layer.variance[0], invert=True)
    np.testing.assert_allclose(inverse(layer(x)), x, rtol=1e-6)


def test_adapt_reaches_a_compiled_model(rng):
    x, layer = rng.normal(5, 3, 20), L.Normalization(axis=None)
    model = mirrored.Sequential([L.Input((1,)), layer])
    model.predict(x[:, None], verbose=0)
    layer.adapt(x)
    np.testing.assert_allclose(model.predict(x[:, None], verbose=0)[:, 0], (x - x.mean()) / x.std(), atol=1e-5)


def square(x, times=1, training=False):
    return x * times + bool(training)


def test_a_lambda_config_names_its_function():
    config = json.loads(json.dumps(L.serialize(L.Lambda(square, arguments={"times": 3}))))
    assert float(L.deserialize(config, {"square": square})(np.array([2.0]), training=True)[0]) == 7
    with pytest.raises(ValueError, match="needs the function 'square'"):  # not to be taken for `ops.square`
        L.deserialize(config)


def test_an_anonymous_function_can_be_cloned_but_not_loaded():
    config = L.serialize(L.Lambda(lambda x: x + 1))
    assert float(L.deserialize(config)(np.array([2.0]))[0]) == 3
    for function in (config["config"]["function"], {"class_name": "__lambda__", "config": {"code": ""}}, ["", None]):
        with pytest.raises(ValueError, match="anonymous"):
            L.Lambda.from_config(json.loads(json.dumps({"function": function})))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: L.Cropping2D(2)(x), "leave something"),
        (lambda x: L.ZeroPadding2D((1, -1)), "0 or more"),
        (lambda x: L.Permute((0, 1)), "counting from 1"),
        (lambda x: L.GroupNormalization()(x), "must divide"),
        (lambda x: L.Dot((1, 3))([x, x]), "equal sizes"),
        (lambda x: L.EinsumDense("abcd,de->abce", (4, 5, None))(x), "size of axis 'e'"),
        (lambda x: L.Normalization(mean=[1, 2], variance=[1, 2])(x), "must broadcast"),
        (lambda x: L.Normalization().adapt(x[:0]), "no rows"),
        (lambda x: L.RandomZoom(2), "from -1 to 1"),
        (lambda x: L.RandomFlip()(x[0, 0]), "at least 3 axes"),
        (lambda x: L.RandomFlip()({"images": x}), "not a dict"),
        (lambda x: L.Attention()(x), "expected a list"),
        (lambda x: L.MultiHeadAttention(1, 2, attention_axes=3)(x, x), "between batch and features"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(np.zeros((2, 4, 5, 3), "float32"))


def test_a_layer_that_is_left_out_names_what_to_do():
    with pytest.raises(AttributeError, match="Hashing"):
        L.HashedCrossing()
    assert not hasattr(L, "Dence")
