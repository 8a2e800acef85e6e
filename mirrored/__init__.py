"""Keras-style training that gives the same answer on any number of GPUs."""

from typing import TYPE_CHECKING

from mirrored import (
    activations,
    backend,
    callbacks,
    config,
    constraints,
    datasets,
    debug,
    distribute,
    experiments,
    initializers,
    layers,
    losses,
    metrics,
    mixed_precision,
    models,
    ops,
    optimizers,
    preprocessing,
    random,
    regularizers,
    saving,
    utils,
)
from mirrored.backends import release_memory
from mirrored.devices.claims import claim_devices
from mirrored.devices.copying import copy
from mirrored.devices.device import Device
from mirrored.devices.discovery import device, list_devices, set_visible_devices, synchronize
from mirrored.devices.links import enable_peer_access, topology
from mirrored.devices.memory import set_memory_limit
from mirrored.distribute import MirroredStrategy, MultiWorkerMirroredStrategy
from mirrored.initializers import Initializer
from mirrored.keras_backend import set_as_keras_backend
from mirrored.layers import Input, InputSpec, Layer
from mirrored.layers.symbolic import KerasTensor
from mirrored.losses import Loss
from mirrored.metrics import Metric
from mirrored.models import Model, Sequential, load_model, multi_gpu_model
from mirrored.omitted import explain_omitted
from mirrored.ops.control import remat
from mirrored.optimizers import Optimizer
from mirrored.regularizers import Regularizer
from mirrored.runtime.device_tensor import from_dlpack
from mirrored.speedup import scaling
from mirrored.tape import GradientTape
from mirrored.training.functions.decorator import function
from mirrored.variables import Variable
from mirrored.version import __version__, version

__all__ = [
    "Device",
    "GradientTape",
    "Initializer",
    "Input",
    "InputSpec",
    "KerasTensor",
    "Layer",
    "Loss",
    "Metric",
    "MirroredStrategy",
    "Model",
    "MultiWorkerMirroredStrategy",
    "Optimizer",
    "Regularizer",
    "Sequential",
    "Variable",
    "__version__",
    "activations",
    "backend",
    "callbacks",
    "claim_devices",
    "config",
    "constraints",
    "copy",
    "datasets",
    "debug",
    "device",
    "distribute",
    "enable_peer_access",
    "experiments",
    "from_dlpack",
    "function",
    "initializers",
    "layers",
    "list_devices",
    "load_model",
    "losses",
    "metrics",
    "mixed_precision",
    "models",
    "multi_gpu_model",
    "ops",
    "optimizers",
    "preprocessing",
    "random",
    "regularizers",
    "release_memory",
    "remat",
    "saving",
    "scaling",
    "set_as_keras_backend",
    "set_memory_limit",
    "set_visible_devices",
    "synchronize",
    "topology",
    "utils",
    "version",
]

_INSTEAD = {
    "applications": (
        "Call `set_as_keras_backend` and use Keras's own, or save one from Keras and open it with `load_model`. "
        "In place of `preprocess_input`, use `layers.Rescaling` or `layers.Normalization`."
    ),
    "distribution": "Use `MirroredStrategy`, which shares out each batch, and shards the weights if it must.",
    "DTypePolicy FloatDTypePolicy dtype_policies": "Use `mixed_precision.Policy`.",
    "export": "Use `model.export(path)`, which writes ONNX.",
    "quantizers Quantizer distillation": "Save the model as `.keras`, and do this in Keras.",
    "wrappers": "For scikit-learn, call `set_as_keras_backend` and use `keras.wrappers`.",
    "Function Operation": "Use `function`, a `Model`, or a subclass of `Layer`.",
    r"\w+Scope name_scope": "Call the layers directly: every step is traced and compiled.",
    "visualization": "Use matplotlib.",
    "legacy src": "Use the names in `mirrored` itself.",
}

if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists
    __getattr__ = explain_omitted(__name__, _INSTEAD)
