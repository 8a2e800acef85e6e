"""Scripts find Keras's names in their usual places, or learn what to use instead."""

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


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("applications", "load_model"),
        ("backend.mean", "mirrored.ops"),
        ("config.enable_unsafe_deserialization", "custom_objects"),
        ("losses.MSE", "mean_squared_error"),
        ("mixed_precision.LossScaleOptimizer", "optimizers"),
        ("ops.while_loop", "fori_loop"),
        ("ops.image.pad_images", "ops.pad"),
        ("preprocessing.text", "pad_sequences"),
        ("random.beta", "NumPy"),
        ("layers.Dence", "no attribute"),
    ],
)
def test_what_is_left_out(name, advice):
    with pytest.raises(AttributeError, match=advice):
        attrgetter(name)(keras)
