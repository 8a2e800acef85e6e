"""Whole models, exported and run by onnxruntime."""

import os
import random
from pathlib import Path

import numpy as np
import pytest

import mirrored
from mirrored import Input, Model, Sequential, layers, ops, tree
from tests.exporting.running import Function, assert_agree, exported, op_types
from tests.test_random_models import any_rank, images, sequences, vectors

REFERENCES = sorted((Path(__file__).parents[1] / "keras_reference").glob("*/model.h5"))
CASES = int(os.environ.get("MIRRORED_TEST_CASES", "12"))


def data_for(model, rng, rows, *lengths):
    """Tokens include 0, which is padding."""

    def array(x):
        sizes = iter(lengths)
        shape = (rows, *(size or next(sizes) for size in x.shape[1:]))
        return rng.integers(0, 5, shape).astype(x.dtype) if "int" in x.dtype else rng.normal(size=shape).astype(x.dtype)

    return tree.map_structure(array, model.input)


@pytest.mark.parametrize("path", REFERENCES, ids=lambda path: path.parent.name)
def test_the_reference_models(path, rng, tmp_path):
    model = mirrored.load_model(path, compile=False)
    run = exported(model, tmp_path)
    for rows in (1, 6):
        assert_agree(run, model, data_for(model, rng, rows, 11, 14))


@pytest.mark.parametrize("seed", range(CASES))
def test_random_models_of_open_size(seed, rng, tmp_path):
    pick = random.Random(seed).choice
    x = inputs = Input(pick([(None, 3), (None, None, 2), (None, 5, 3), (4,)]))
    for _ in range(5):
        layer = pick(pick([any_rank, [vectors, sequences, images][x.ndim - 2]])(pick, x))
        x = x if isinstance(layer, layers.Permute) and None in x.shape[1:] else layer(x)
    model = Model(inputs, x)
    model.set_weights([rng.uniform(0.2 if "variance" in w.name else -1, 1, w.shape) for w in model.weights])
    run = exported(model, tmp_path)
    for sizes in ((1, 1, 2), (3, 7, 10), (2, 16, 5)):
        assert_agree(run, model, data_for(model, rng, *sizes))


def u_net():
    x = Input((None, None, None, 2))
    skip = layers.GroupNormalization(2)(layers.Conv3D(4, 3, padding="same")(x))
    y = layers.AveragePooling3D(2)(layers.Conv3D(4, 2, padding="same", groups=2)(layers.MaxPooling3D(2)(skip)))
    return Model(x, layers.concatenate([layers.Conv3DTranspose(2, 3, 2, "same")(layers.UpSampling3D()(y)), skip]))


def strided():
    x, first = Input((3, None, None)), {"data_format": "channels_first"}
    y = layers.MaxPooling2D(3, 2, "same", **first)(layers.Conv2D(4, (4, 2), (2, 3), "same", **first)(x))
    up = layers.UpSampling2D((2, 3), interpolation="bilinear", **first)(
        layers.AveragePooling2D(3, 2, "same", **first)(y)
    )
    return Model(x, [up, layers.Resizing(5, 9, "nearest", **first)(x), layers.Conv2DTranspose(2, 2, 3, **first)(y)])


class Positions(layers.Layer):
    def build(self, input_shape):
        self.table = self.add_weight((40, input_shape[-1]))

    def call(self, x):
        return x + self.table[: x.shape[1]]


def translator():
    source, target = Input((None,), dtype="int32"), Input((None,), dtype="int64")
    embed = layers.Embedding(5, 4, mask_zero=True)
    memory = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(embed(source))
    y = Positions()(layers.GRU(4, return_sequences=True)(embed(target)))
    y = layers.GroupQueryAttention(2, 4, 2)(y, y, use_causal_mask=True)
    return Model([source, target], layers.MultiHeadAttention(2, 3)(y, memory))


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(u_net, [(1, 4, 4, 4), (2, 8, 12, 4)]), (strided, [(1, 1, 2), (2, 13, 18), (2, 16, 23)])],
)
def test_images_and_volumes_of_any_size(make, sizes, rng, tmp_path):
    run = exported(model := make(), tmp_path)
    for each in sizes:
        assert_agree(run, model, data_for(model, rng, *each))


def test_loops_stay_loops_and_lengths_stay_apart(rng, tmp_path):
    run = exported(model := translator(), tmp_path)
    for first, second in ((1, 1), (77, 3), (5, 40)):
        assert_agree(run, model, [rng.integers(0, 5, (3, first), "int32"), rng.integers(0, 5, (3, second))])
    assert "Scan" in op_types(run.proto.graph)
    with pytest.raises(Exception, match="outside its range of 0 to 4"):
        run([np.array([[1, -1]]), np.array([[1]])])


def test_names_and_shapes(tmp_path):
    a, b = Input((None, 2), name="ignored"), Input((None, 2), dtype="uint8")
    run = exported(Model({"t0": a, "b": b}, {"sum": a + b, "b": a.mean(1)}), tmp_path, opset_version=20)
    graph = run.proto.graph
    shapes = {
        x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim]
        for x in (*graph.input, *graph.output)
    }
    assert shapes == {**{name: ["batch", "size_1", 2] for name in ("b", "t0", "sum")}, "b_0": ["batch", 2]}
    assert run.proto.opset_import[0].version == 20


def test_a_subclass_exports_for_what_it_was_called_with(rng, tmp_path):
    model, x = Function(lambda x: ops.take(np.arange(5, dtype="float32"), x)), rng.integers(0, 5, (2, 3))
    with pytest.raises(ValueError, match="input_signature"):
        model.export(tmp_path / "model.onnx")
    model.predict(x, verbose=0)
    assert_agree(exported(model, tmp_path), model, np.tile(x, (3, 1)))


def test_printing_is_left_out(tmp_path):
    model = Function(lambda x: mirrored.debug.print("{}", x) or -x)
    assert op_types(exported(model, tmp_path, input_signature=[np.ones((2, 3))]).proto.graph) == {"Neg", "Identity"}


def test_mixed_precision_exports_in_float32(rng, tmp_path):
    def make():
        x = Input((None, 8))
        return Model(x, layers.LayerNormalization()(layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True)))

    plain = make()
    mirrored.mixed_precision.set_global_policy("mixed_bfloat16")
    (mixed := make()).set_weights(plain.get_weights())
    assert_agree(exported(mixed, tmp_path), plain, data_for(plain, rng, 2, 7))


WEIGHTS = [mirrored.Variable(1.0), mirrored.Variable(2.0)]


def of(function):
    return lambda: Sequential([Input((None, 2)), layers.Lambda(function, name="odd")])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (of(lambda x: sum(x[:, t] for t in range(min(x.shape[1], 20)))), {}, "'odd' runs other operations"),
        (of(lambda x: x * 2 if x.shape[1] < 1000 else -x), {}, "'odd' runs other operations"),
        (of(lambda x: x * (2 if x.shape[1] < 1000 else 3)), {}, "'odd' works out a number"),
        (of(lambda x: x + np.sin(np.arange(x.shape[1]))[:, None]), {}, "'odd' works out a table"),
        (of(lambda x: x * WEIGHTS[x.shape[1] > 30]), {}, "'odd' works out a choice of weights"),
        (of(lambda x: ops.linalg.svd(x)[1]), {}, "'odd' uses `svd`"),
        (of(lambda x: mirrored.random.dropout(x, 0.5, seed=1)), {}, "'odd' draws random numbers"),
        (lambda: Sequential([Input((3, 2), 2), layers.GRU(2, stateful=True, name="odd")]), {}, "'odd' keeps state"),
        (lambda: Sequential([Input((), dtype=str, name="odd"), layers.Hashing(3)]), {}, "'odd' holds strings"),
        (lambda: Sequential([Input((1,)), layers.Hashing(3, name="odd")]), {}, "'odd'.* runs on the host"),
        (of(abs), {"format": "tf_saved_model"}, "`format`"),
        (of(abs), {"opset_version": 9}, "`opset_version`"),
        (of(abs), {"input_signature": [(None, 2)]}, "`input_signature`"),
        (of(abs), {"input_signature": [layers.InputSpec(shape=(None, 4, 3))]}, "must have shape"),
    ],
)
def test_what_cannot_be_exported_is_named_and_leaves_the_old_file(make, options, message, tmp_path):
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(ValueError, match=message):
        make().export(path, **options)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]
