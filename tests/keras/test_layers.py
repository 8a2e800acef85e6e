"""Each model is written once and built with both libraries: shapes, configs, outputs and a step must agree."""

import inspect
import json

import numpy as np
import pytest

import mirrored
from mirrored import layers

keras = pytest.importorskip("keras")
pytestmark = pytest.mark.filterwarnings("ignore")


def convolutions_1d(K, L, x):
    return [
        L.DepthwiseConv1D(3, 2, "same", 2, activation="tanh", depthwise_regularizer="l2")(x),
        L.DepthwiseConv1D(2, dilation_rate=2, use_bias=False)(x),
        L.SeparableConv1D(3, 2, 2, depth_multiplier=2, pointwise_constraint="unit_norm")(x),
        L.Conv1DTranspose(2, 3, 2, "same")(x),
        L.Conv1DTranspose(2, 2, 3, output_padding=(1,))(x),
        L.UpSampling1D(3)(x),
        L.ZeroPadding1D((2, 0))(x),
        L.Cropping1D((1, 0))(x),
    ]


def convolutions_2d(K, L, x):
    return [
        L.DepthwiseConv2D((2, 3), padding="same", dilation_rate=2, depth_multiplier=2)(x),
        L.SeparableConv2D(3, 3, 2, "same", use_bias=False)(x),
        L.Conv2DTranspose(2, 3, 2, "same", output_padding=(1, 0))(x),
        L.Conv2DTranspose(2, 2, dilation_rate=2, activation="relu")(x),
        L.ZeroPadding2D((1, 2))(x),
        L.Cropping2D(((1, 0), (1, 2)))(x),
    ]


def volumes(K, L, x):
    x = L.Reshape((5, 3, 4, 2))(x)
    return [
        L.Conv3D(4, (3, 2, 2), (2, 1, 2), "same", groups=2, activation="tanh")(x),
        L.Conv3DTranspose(2, (2, 3, 1), 2, "same")(x),
        L.MaxPooling3D(2, padding="same")(L.ZeroPadding3D(((1, 0), (0, 1), (2, 2)))(x)),
        L.AveragePooling3D((3, 2, 2), 2, "same")(L.UpSampling3D((1, 2, 1))(x)),
        L.GlobalMaxPooling3D()(L.Cropping3D((1, 0, 1))(x)),
        L.GlobalAveragePooling3D(keepdims=True)(L.SpatialDropout3D(0.0)(x)),
    ]


def channels_first(K, L, x):
    first = {"data_format": "channels_first"}
    row, volume = L.Reshape((5, -1))(x), L.Reshape((5, 3, 4, 2))(x)
    return [
        L.Conv1D(3, 2, padding="causal", activation="softmax", **first)(L.ZeroPadding1D(**first)(row)),
        L.GlobalAveragePooling1D(**first)(L.MaxPooling1D(2, **first)(L.DepthwiseConv1D(2, **first)(row))),
        L.Flatten(**first)(L.SeparableConv2D(3, 2, **first)(L.UpSampling2D((1, 2), **first)(x))),
        L.Cropping2D((1, 0), **first)(L.Conv2DTranspose(2, 3, 2, **first)(L.AveragePooling2D(2, **first)(x))),
        L.GlobalMaxPooling3D(**first)(L.Conv3D(2, 2, **first)(L.ZeroPadding3D(**first)(volume))),
        L.CenterCrop(2, 3, **first)(L.Resizing(3, 8, **first)(x)),
    ]


def resizing(K, L, x):
    return [
        L.UpSampling2D((1, 3))(x),
        L.UpSampling2D(2, interpolation="bicubic")(x),
        L.Resizing(3, 8)(x),
        L.Resizing(8, 4, "nearest")(x),
        L.Resizing(2, 3, "lanczos3", antialias=True)(x),
        L.Resizing(7, 4, crop_to_aspect_ratio=True)(x),
        L.Resizing(7, 4, "lanczos5", pad_to_aspect_ratio=True, fill_value=0.5)(x),
        L.CenterCrop(2, 3)(x),
        L.CenterCrop(8, 4)(x),
    ]


def features(K, L, x):
    return [
        L.PReLU()(x),
        L.PReLU(shared_axes=[1, 2], alpha_constraint="non_neg")(x),
        L.LeakyReLU(0.2)(L.Identity()(L.ELU(0.7)(x))),
        L.GroupNormalization(2)(x),
        L.GroupNormalization(-1, center=False)(x),
        L.GroupNormalization(3, axis=2, epsilon=0.1)(x),
        L.UnitNormalization((1, 3))(x),
        L.RMSNormalization()(x),
        L.Normalization((1, 3))(x),
        L.Normalization(None, 1.0, 4.0, invert=True)(x),
        L.ActivityRegularization(0.01, 0.02)(L.Permute((3, 1, 2))(x)),
        L.Lambda(K.ops.square)(x),
        L.Activation("sparsemax")(x),
    ]


def products(K, L, x):
    row, vector = L.GlobalMaxPooling1D()(L.Reshape((5, -1))(x)), L.GlobalAveragePooling2D()(x)
    return [
        L.Dot(1, normalize=True)([vector, L.Dense(4)(row)]),
        L.Dot((3, 1))([x, vector]),
        L.dot([vector, x], -1),
        L.Dot((1, 2))([x, L.Permute((2, 1, 3))(x)]),
        L.concatenate([L.RepeatVector(2)(vector), L.RepeatVector(3)(L.add([vector, vector]))], 1),
        L.EinsumDense("abcd,de->abce", (None, 6, 3), "tanh", "ce")(x),
        L.EinsumDense("...x,yxz->...yz", (2, 3), bias_axes="y")(x),
        L.EinsumDense("ab...,bc->ac...", 3, bias_axes="c")(x),
    ]


def attention_axes(K, L, x):
    pairs = K.ops.greater(L.Dense(6)(K.ops.mean(x, 1)), 0)
    return [
        *L.MultiHeadAttention(2, 3, attention_axes=1)(x, x[:, :3], return_attention_scores=True),
        L.MultiHeadAttention(2, 3, attention_axes=-2, output_shape=(2, 3))(x, x, attention_mask=pairs),
        *L.MultiHeadAttention(2, 3)(x, x[:, :2, 1:], return_attention_scores=True),
    ]


def masked_sequences(K, L, x):
    y = L.Dense(4)(L.Masking()(x))
    other, pool = L.Dense(4)(L.Masking()(L.Cropping1D((0, 1))(x))), L.GlobalAveragePooling1D
    passing = L.Lambda(K.ops.tanh, mask=lambda inputs, mask: mask)
    return [
        pool()(L.SpatialDropout1D(0.0)(L.GaussianNoise(0.0)(L.PReLU()(L.UnitNormalization()(passing(y)))))),
        pool()(L.Lambda(K.ops.tanh)(y)),
        pool()(L.EinsumDense("abc,cd->abd", (None, 2), bias_axes="d")(y)),
        pool()(L.Attention(use_scale=True)([y, other], use_causal_mask=True)),
        *L.Attention(True, "concat")([y, other, L.Dense(4)(other)], return_attention_scores=True),
        L.AdditiveAttention()([other, y]),
    ]


def transformers(K, L, x):
    """Padded steps reach these outputs, so it matters where each mask ends and what padding attends to."""

    def block(y, add, **options):
        return add([y, L.MultiHeadAttention(2, 3, **options)(y, y, use_causal_mask=True)])

    def embedded():
        return L.Dense(4)(L.Masking()(x))

    memory, pool = embedded(), L.GlobalAveragePooling1D
    return [
        pool()(block(L.LayerNormalization()(block(embedded(), L.add)), L.add)),
        pool()(block(embedded(), lambda pair: pair[0] + pair[1])),
        pool()(block(embedded(), L.add, dropout=1e-12)),
        pool()(block(embedded(), L.add, sliding_window=2)),
        pool()(L.MultiHeadAttention(2, 3, sliding_window=2)(L.Dense(4)(x), L.Dense(4)(x[:, :2]))),
        pool()(L.MultiHeadAttention(2, 3)(L.MultiHeadAttention(1, 2)(embedded(), memory), memory)),
    ]


def language_models(K, L, x):
    y, pool = L.Dense(4)(L.Masking()(x)), L.GlobalAveragePooling1D
    tokens = K.ops.argmax(x, -1)
    tied, untied = L.ReversibleEmbedding(5, 4, mask_zero=True), L.ReversibleEmbedding(4, 4, False, logit_soft_cap=0.5)
    return [
        pool()(L.add([y, L.GroupQueryAttention(3, 4, 2)(y, y, use_causal_mask=True)])),
        *L.GroupQueryAttention(2, 2, 1, use_bias=False)(x, L.Cropping1D((1, 0))(x), return_attention_scores=True),
        pool()(L.GroupQueryAttention(3, 4, 2, sliding_window=2)(y, y)),
        tied(pool()(tied(tokens)), reverse=True),
        untied(untied(tokens), reverse=True),
    ]


SEQUENCES = (convolutions_1d, masked_sequences, transformers, language_models)
IMAGES = (convolutions_2d, volumes, channels_first, resizing, features, products, attention_axes)


def model_of(K, make, shape):
    x = K.Input(shape)
    start = x if make in SEQUENCES[1:] else K.layers.Dense(4)(x)  # so that gradients pass through
    model = K.Model(x, make(K, K.layers, start))
    model.compile(K.optimizers.SGD(0.05), ["mse"] * len(model.outputs))
    return model


@pytest.mark.parametrize("make", SEQUENCES + IMAGES)
def test_outputs_and_one_step(make, rng):
    x = rng.normal(size=(3, 5, 4) if make in SEQUENCES else (3, 5, 6, 4)).astype("float32")
    x[0, 3:] = x[1, 1:2] = 0 if make in SEQUENCES else x[2, 0]
    ours, theirs = (model_of(K, make, x.shape[1:]) for K in (mirrored, keras))
    assert [w.name for w in ours.weights] == [w.name for w in theirs.weights]
    weights = [rng.uniform(0.2 if w.name == "variance" else -1, 1, w.shape) for w in ours.weights]
    ours.set_weights(weights)
    theirs.set_weights(weights)
    for layer in theirs.layers:
        getattr(layer, "finalize_state", list)()  # Keras's Normalization keeps a copy of its weights
    expected = theirs.predict_on_batch(x)
    for index, got in enumerate(ours.predict(x, verbose=0)):
        np.testing.assert_allclose(got, expected[index], rtol=1e-4, atol=2e-5, err_msg=f"output {index}")
    assert [y.shape for y in ours.outputs] == [(None, *y.shape[1:]) for y in expected]
    targets = [rng.normal(size=y.shape).astype("float32") for y in expected]
    for model in (ours, theirs):
        model.fit(x, targets, shuffle=False, verbose=0)
    for got, wanted in zip(ours.weights, theirs.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5, err_msg=got.path)


def random_layers(K, L, x):
    L.SpatialDropout1D(0.1, 3)(L.Reshape((-1, 4))(x))
    return [
        layer(x)
        for layer in (
            L.SpatialDropout2D(0.2, seed=1),
            L.AlphaDropout(0.2),
            L.GaussianNoise(0.3),
            L.GaussianDropout(0.1, 4),
            L.RandomFlip("vertical", 2),
            L.RandomCrop(3, 4, 5),
            L.RandomTranslation(0.1, (-0.2, 0.3), "wrap", "nearest", 6),
            L.RandomRotation(0.2, "constant", fill_value=1.0),
            L.RandomZoom((0.1, 0.2), 0.3, "nearest"),
            L.RandomContrast((0.1, 0.3), (0, 1)),
            L.RandomBrightness(0.2, (0, 1), 7),
        )
    ]


@pytest.mark.parametrize("make", [convolutions_1d, masked_sequences, language_models, random_layers, *IMAGES])
def test_configs_cross_over(make):
    def through_json(config):
        return json.loads(json.dumps(config))

    for layer in model_of(mirrored, make, (5, 4) if make in SEQUENCES else (5, 6, 4)).layers:
        if not callable(getattr(layer, "mask", None)):
            theirs = getattr(keras.layers, type(layer).__name__).from_config(through_json(layer.get_config()))
            back = type(layer).from_config(through_json(theirs.get_config()))
            assert back.get_config() == layer.get_config()


def test_files_of_language_models_cross_over(rng, tmp_path):
    x, ours = rng.normal(size=(3, 5, 4)).astype("float32"), model_of(mirrored, language_models, (5, 4))
    ours.save(tmp_path / "ours.keras", include_optimizer=False)
    theirs = keras.saving.load_model(tmp_path / "ours.keras")
    theirs.save(tmp_path / "theirs.keras")
    for got, wanted in zip(mirrored.load_model(tmp_path / "theirs.keras")(x), ours(x), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", [name for name in layers.__all__ if name[0].isupper()])
def test_arguments_come_in_the_same_order(name):
    ours, theirs = (list(inspect.signature(getattr(L, name)).parameters.values()) for L in (layers, keras.layers))
    for a, b in zip(ours, theirs, strict=False):
        if a.kind is b.kind is a.POSITIONAL_OR_KEYWORD:
            assert a.name == b.name


def test_every_layer_that_is_left_out_has_advice():
    for name in {name for name in dir(keras.layers) if name[0].isupper()} - set(layers.__all__):
        with pytest.raises(AttributeError, match=f"{name} is not supported"):
            getattr(layers, name)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomTranslation", [(0.3, 0.3), (-0.45, -0.45)]),
        ("RandomRotation", [(0.1, 0.1), "constant", "bilinear", None, 0.5]),
        ("RandomZoom", [(0.7, 0.7), (-0.3, -0.3), "wrap", "nearest"]),
        ("RandomBrightness", [(0.2, 0.2), (-1, 1)]),
    ],
)
def test_augmentation_with_nothing_left_to_chance(name, arguments, rng):
    x = rng.normal(size=(2, 5, 6, 3)).astype("float32")
    ours, theirs = (getattr(L, name)(*arguments)(x) for L in (layers, keras.layers))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_resizing_keeps_integers(rng):
    x = rng.integers(0, 256, (2, 5, 6, 3), dtype="uint8")
    got, exact = layers.Resizing(7, 11, "bicubic")(x), keras.layers.Resizing(7, 11, "bicubic")(x.astype("float32"))
    assert got.dtype == "uint8"
    np.testing.assert_allclose(got, np.clip(exact, 0, 255), atol=0.501)


@pytest.mark.parametrize("mode", ["one_hot", "multi_hot", "count"])
@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 4)])
def test_categories(mode, shape, rng):
    x = rng.integers(0, 5, shape)
    for layer in (layers.CategoryEncoding(5, mode), layers.Discretization([1, 2.5], output_mode=mode)):
        theirs = getattr(keras.layers, type(layer).__name__).from_config(layer.get_config())
        np.testing.assert_array_equal(layer(x), theirs(x), strict=True)
        np.testing.assert_array_equal(type(layer).from_config(theirs.get_config())(x), layer(x))


def test_string_layers_feed_a_model_of_keras():
    vectorize, texts = layers.TextVectorization(vocabulary=["a", "b"]), ["b a", "c"]
    model = keras.Sequential([keras.layers.Embedding(4, 2)])
    np.testing.assert_array_equal(model.predict(vectorize(texts), verbose=0), model(np.array([[3, 2], [1, 0]])))
