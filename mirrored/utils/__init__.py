"""Helpers, under the names that they have in Keras."""

from mirrored.seeds import set_random_seed
from mirrored.serialization import custom_object_scope, register_keras_serializable
from mirrored.training.data import pack_x_y_sample_weight
from mirrored.training.steps import unpack_x_y_sample_weight
from mirrored.utils.arrays import normalize, pad_sequences, to_categorical
from mirrored.utils.session import clear_session

__all__ = [
    "clear_session",
    "custom_object_scope",
    "normalize",
    "pack_x_y_sample_weight",
    "pad_sequences",
    "register_keras_serializable",
    "set_random_seed",
    "to_categorical",
    "unpack_x_y_sample_weight",
]
