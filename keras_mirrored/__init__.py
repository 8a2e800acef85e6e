"""The Keras 3 back end named "mirrored". Keras imports it by this name: see `mirrored.set_as_keras_backend`."""

from keras.src.version import __version__ as _keras_version

from mirrored.keras_backend import check_keras_version

check_keras_version(_keras_version)
