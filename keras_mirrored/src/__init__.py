"""What Keras reads from a back end. These names become those of `keras.src.backend`."""

from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.name_scope import name_scope

from keras_mirrored.src import ops, random, rnn
from keras_mirrored.src.devices import device_scope
from keras_mirrored.src.output_spec import compute_output_spec
from keras_mirrored.src.variable import Variable

IS_THREAD_SAFE = False  # or Keras would read a batch's logs on another thread, while the next step overwrites them
SUPPORTS_COMPLEX_DTYPES = False
SUPPORTS_GRADIENT = True
SUPPORTS_RAGGED_TENSORS = False
SUPPORTS_SPARSE_TENSORS = False

distribution_lib = None

__all__ = [
    "IS_THREAD_SAFE",
    "SUPPORTS_COMPLEX_DTYPES",
    "SUPPORTS_GRADIENT",
    "SUPPORTS_RAGGED_TENSORS",
    "SUPPORTS_SPARSE_TENSORS",
    "Variable",
    "compute_output_spec",
    "device_scope",
    "distribution_lib",
    "get_keras_mask",  # KerasHub 0.32 imports this and `set_keras_mask` from the back end
    "name_scope",
    "ops",
    "random",
    "rnn",
    "set_keras_mask",
]
