"""Helpers, under the names that they have in Keras."""

from mirrored.seeds import set_random_seed
from mirrored.serialization import custom_object_scope, register_keras_serializable
from mirrored.training.steps import unpack_x_y_sample_weight

__all__ = ["custom_object_scope", "register_keras_serializable", "set_random_seed", "unpack_x_y_sample_weight"]
