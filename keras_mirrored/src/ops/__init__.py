"""`mirrored.ops`, in the modules and with the dtypes that Keras expects."""

from keras_mirrored.src.ops import core, image, linalg, math, nn, numpy
from keras_mirrored.src.ops.core import *  # noqa: F403

__all__ = ["core", "image", "linalg", "math", "nn", "numpy"]
