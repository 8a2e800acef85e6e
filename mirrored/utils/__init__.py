"""Helpers, under the names that they have in Keras."""

from mirrored.callbacks.console import (
    disable_interactive_logging,
    enable_interactive_logging,
    is_interactive_logging_enabled,
)
from mirrored.models import multi_gpu_model
from mirrored.omitted import explain_omitted
from mirrored.seeds import set_random_seed
from mirrored.serialization import (
    custom_object_scope,
    deserialize_keras_object,
    get_custom_objects,
    get_registered_name,
    get_registered_object,
    register_keras_serializable,
    serialize_keras_object,
)
from mirrored.training.data.arrays import pack_x_y_sample_weight
from mirrored.training.py_dataset import PyDataset
from mirrored.training.steps import unpack_x_y_sample_weight
from mirrored.utils.arrays import normalize, pad_sequences, to_categorical
from mirrored.utils.diagrams import plot_model
from mirrored.utils.dot import model_to_dot
from mirrored.utils.files import get_file
from mirrored.utils.images import image_dataset_from_directory
from mirrored.utils.pictures import array_to_img, img_to_array, load_img, save_img
from mirrored.utils.progbar import Progbar
from mirrored.utils.session import clear_session
from mirrored.utils.splitting import split_dataset
from mirrored.utils.tensors import get_source_inputs, is_keras_tensor, standardize_dtype
from mirrored.utils.texts import text_dataset_from_directory
from mirrored.utils.timeseries import timeseries_dataset_from_array

CustomObjectScope, Sequence = custom_object_scope, PyDataset

__all__ = [
    "CustomObjectScope",
    "Progbar",
    "PyDataset",
    "Sequence",
    "array_to_img",
    "clear_session",
    "custom_object_scope",
    "deserialize_keras_object",
    "disable_interactive_logging",
    "enable_interactive_logging",
    "get_custom_objects",
    "get_file",
    "get_registered_name",
    "get_registered_object",
    "get_source_inputs",
    "image_dataset_from_directory",
    "img_to_array",
    "is_interactive_logging_enabled",
    "is_keras_tensor",
    "load_img",
    "model_to_dot",
    "multi_gpu_model",
    "normalize",
    "pack_x_y_sample_weight",
    "pad_sequences",
    "plot_model",
    "register_keras_serializable",
    "save_img",
    "serialize_keras_object",
    "set_random_seed",
    "split_dataset",
    "standardize_dtype",
    "text_dataset_from_directory",
    "timeseries_dataset_from_array",
    "to_categorical",
    "unpack_x_y_sample_weight",
]

# What to do instead of the utilities of Keras that are left out.
_INSTEAD = {
    "audio_dataset_from_directory": "Turn the files into numbers in a `utils.PyDataset`.",
    "FeatureSpace": "Give each column an `Input`, then `Normalization`, `IntegerLookup` or `Discretization`.",
    "Config": "Use a dict or a dataclass.",
    "bounding_boxes": "Write the arithmetic on boxes with `mirrored.ops`.",
    "legacy": "Use the names in `mirrored.utils` itself.",
}

__getattr__ = explain_omitted(__name__, _INSTEAD)
