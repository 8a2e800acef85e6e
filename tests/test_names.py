"""Scripts find Keras's names in their usual places, or learn what to use instead."""

import subprocess
import sys
from operator import attrgetter

import pytest

import mirrored as keras


def test_older_and_newer_names():
    from mirrored.preprocessing.sequence import pad_sequences

    assert pad_sequences([[1], [2, 3]]).tolist() == [[0, 1], [2, 3]]
    assert keras.utils.multi_gpu_model is keras.multi_gpu_model
    assert (keras.backend.epsilon(), keras.backend.image_data_format()) == (1e-7, "channels_last")
    keras.config.set_dtype_policy("mixed_float16")
    assert keras.layers.Dense(1).compute_dtype == "float16"
    keras.backend.clear_session()
    assert (keras.layers.Dense(1).name, keras.config.dtype_policy().name) == ("dense", "float32")


def test_a_model_tells_how_its_steps_run():
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    assert (model.jit_compile, model.run_eagerly, model.steps_per_execution) == (True, False, 1)


def test_mapping_over_several_nests():
    assert keras.tree.map_structure(pow, {"a": 2, "b": [3]}, {"b": [2], "a": 5}) == {"a": 32, "b": [9]}
    with pytest.raises(ValueError, match="same form"):
        keras.tree.map_structure(pow, {"a": 2}, {"b": 2})


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("applications", "load_model"),
        ("backend.mean", "mirrored.ops"),
        ("config.enable_unsafe_deserialization", "custom_objects"),
        ("losses.MSE", "mean_squared_error"),
        ("mixed_precision.LossScaleOptimizer", "optimizers"),
        ("ops.select", "switch"),
        ("ops.image.pad_images", "ops.pad"),
        ("preprocessing.text", "TextVectorization"),
        ("ops.linalg.eig", "eigh"),
        ("ops.nn.polar", "compose it"),
        ("ops.vander", "compose it"),
        ("MirroredStrategy.run", "mirrored.function"),
        ("MultiWorkerMirroredStrategy.experimental_distribute_dataset", "whole batches"),
        ("distribute.NcclAllReduce", "all_reduce="),
        ("Layer.stateless_call", "train_step"),
        ("Layer.path", "`name`"),
        ("Layer.compute_output_spec", "compute_output_shape"),
        ("Model.make_predict_function", "first call"),
        ("initializers.OrthogonalInitializer", "`Orthogonal`"),
        ("saving.CustomObjectScope", "custom_object_scope"),
        ("tree.traverse", "map_structure"),
        ("export", "ONNX"),
        ("wrappers", "set_as_keras_backend"),
        ("Optimizer.stateless_apply", "train_step"),
        ("Metric.stateless_update_state", "train_step"),
        ("Variable.transpose", "ops.transpose"),
        ("layers.ConvLSTM3D", "set_as_keras_backend"),
        ("layers.AdaptiveMaxPooling2D", "set_as_keras_backend"),
        ("losses.CTC", "set_as_keras_backend"),
        ("metrics.PrecisionAtRecall", "set_as_keras_backend"),
        ("ops.nanmean", "set_as_keras_backend"),
        ("optimizers.Lamb", "set_as_keras_backend"),
        ("layers.Dence", "no attribute"),
    ],
)
def test_what_is_left_out(name, advice):
    with pytest.raises(AttributeError, match=advice):
        attrgetter(name)(keras)


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("import mirrored.applications", "load_model"),
        ("from mirrored import applications", "load_model"),
        ("from mirrored.datasets import mnist, reuters", "get_file"),
        ("from mirrored import distribution", "MirroredStrategy"),
        ("from mirrored.applications.resnet import ResNet50", "load_model"),
        ("from mirrored.layers import Dense, HashedCrossing", "Hashing"),
        ("from mirrored.preprocessing.text import Tokenizer", "TextVectorization"),
        ("from mirrored.preprocessing.image import ImageDataGenerator", "RandomFlip"),
        ("from mirrored.backend import mean", "mirrored.ops"),
        ("from mirrored.layers import Dence", "cannot import name"),
    ],
)
def test_importing_what_is_left_out(statement, advice):
    with pytest.raises(ImportError, match=advice):
        exec(statement, {})


def test_what_is_left_out_can_be_tested_for():
    assert not hasattr(keras, "applications")
    assert getattr(keras.backend, "mean", None) is None


def test_importing_adds_no_import_hook():
    script = """
import sys, numpy
before = list(sys.meta_path), list(sys.path_hooks)
import mirrored
assert (sys.meta_path, sys.path_hooks) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_version_by_each_of_its_names():
    import mirrored.version
    from mirrored.version import __version__

    assert keras.version() == keras.__version__ == mirrored.version.__version__ == __version__


def test_a_layer_may_use_a_name_that_is_left_out():
    layer = keras.layers.Dense(1)
    assert not hasattr(layer, "quantize")
    layer.quantize = True
    assert layer.quantize
