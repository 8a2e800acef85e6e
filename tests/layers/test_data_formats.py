""" "channels_first" gives what "channels_last" does on transposed data, at the cost of transposing only that data."""

import numpy as np
import pytest

import mirrored
from mirrored import GradientTape, config, layers, ops, utils
from tests.helpers import compiled, program_of


def first(x):
    return np.moveaxis(np.asarray(x), -1, -3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.RandomFlip("horizontal", seed=1),
        lambda: layers.RandomCrop(3, 4, seed=1),
        lambda: layers.RandomCrop(6, 4, seed=1),
        lambda: layers.RandomRotation(0.2, seed=1),
        lambda: layers.RandomContrast(0.5, (-9, 9), seed=1),
        lambda: layers.CenterCrop(8, 4),
        lambda: layers.Resizing(7, 4, pad_to_aspect_ratio=True),
        lambda: lambda x, training: ops.image.extract_patches(x, (2, 3), 1),
        lambda: lambda x, training: ops.image.rgb_to_grayscale(x),
        lambda: lambda x, training: ops.image.affine_transform(x, [1, 0.2, 0, 0, 1, 1, 0, 0]),
    ],
)
@pytest.mark.parametrize("shape", [(2, 5, 6, 3), (5, 6, 3)])
def test_the_default_format_reaches_layers_and_ops(make, shape, rng):
    x = rng.normal(size=shape).astype("float32")
    wanted = make()(x, training=True)
    config.set_image_data_format("channels_first")
    np.testing.assert_allclose(make()(first(x), training=True), first(wanted), atol=1e-6)


def test_a_layer_keeps_the_format_that_it_was_made_with(rng):
    x = rng.normal(size=(2, 5, 6, 3)).astype("float32")
    parts = [layers.SeparableConv2D(2, 2), layers.UpSampling2D(interpolation="bilinear"), layers.CenterCrop(9, 12)]
    model = mirrored.Sequential([*parts, layers.MaxPooling2D(), layers.Flatten()])
    wanted = model(x)
    config.set_image_data_format("channels_first")
    np.testing.assert_array_equal(model(x), wanted)


def test_spatial_dropout_drops_channels():
    kept = np.asarray(layers.SpatialDropout3D(0.5, "channels_first")(np.ones((4, 8, 2, 3, 2)), training=True))
    assert not kept.std((2, 3, 4)).any()
    assert kept.std(1).all()


def test_pictures(rng):
    pytest.importorskip("PIL")
    pixels = rng.integers(0, 256, (3, 5, 6)).astype("float32")
    image = utils.array_to_img(pixels, "channels_first", scale=False)
    assert image.size == (6, 5)
    np.testing.assert_array_equal(utils.img_to_array(image, "channels_first"), pixels)


def u_net(data_format):
    """A model, and a function that gives its output and gradients in training."""
    mirrored.utils.set_random_seed(0)
    config.set_image_data_format(data_format)
    axis = 1 if data_format == "channels_first" else -1
    x = mirrored.Input((4, 6, 8) if axis == 1 else (6, 8, 4))
    skip = layers.ReLU()(layers.BatchNormalization(axis)(layers.Conv2D(8, 3, padding="same")(x)))
    y = layers.Conv2D(8, 3, padding="same", activation="gelu")(layers.MaxPooling2D()(layers.Dropout(1e-9)(skip)))
    y = layers.Concatenate(axis)([layers.Conv2DTranspose(4, 2, 2)(y), layers.UpSampling2D()(y) + skip])
    model = mirrored.Model(x, layers.GlobalAveragePooling2D()(layers.Conv2D(4, 3, activation="tanh")(y)))

    def step(x):
        with GradientTape() as tape:
            loss = ops.sum(model(x, training=True) ** 2)
        return loss, *tape.gradient(loss, model.trainable_weights)

    return step


def test_transposes_between_layers_cancel(backend, rng):
    x = rng.normal(size=(3, 6, 8, 4)).astype("float32")
    last, ours = u_net("channels_last"), u_net("channels_first")
    for got, wanted in zip(compiled(ours, first(x), backend=backend, count=2), compiled(last, x), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert len(program_of(ours, first(x)).instructions) <= len(program_of(last, x).instructions) + 1  # for the input


def test_a_transpose_is_not_sunk_where_another_operand_would_need_one(rng):
    def mixed(a, b):
        return ops.sum(ops.tanh(ops.transpose(a, (0, 2, 1))) * b, 1) + ops.transpose(a, (0, 2, 1))[:, 0]

    a, b = rng.normal(size=(2, 3, 4, 4)).astype("float32")
    np.testing.assert_allclose(compiled(mixed, a, b, count=2), mixed(a, b), atol=1e-6)
