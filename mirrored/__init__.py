"""Keras-style training that gives the same answer on any number of GPUs."""

from mirrored import (
    activations,
    callbacks,
    config,
    constraints,
    datasets,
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
    random,
    regularizers,
    saving,
    utils,
)
from mirrored.backends import release_memory
from mirrored.devices.claims import claim_devices
from mirrored.devices.device import Device
from mirrored.devices.discovery import device, list_devices, set_visible_devices, synchronize
from mirrored.devices.memory import set_memory_limit
from mirrored.distribute import MirroredStrategy
from mirrored.initializers import Initializer
from mirrored.layers import Input, InputSpec, Layer
from mirrored.layers.symbolic import KerasTensor
from mirrored.losses import Loss
from mirrored.metrics import Metric
from mirrored.models import Model, Sequential, load_model, multi_gpu_model
from mirrored.optimizers import Optimizer
from mirrored.regularizers import Regularizer
from mirrored.tape import GradientTape
from mirrored.variables import Variable
from mirrored.version import __version__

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
    "Optimizer",
    "Regularizer",
    "Sequential",
    "Variable",
    "__version__",
    "activations",
    "callbacks",
    "claim_devices",
    "config",
    "constraints",
    "datasets",
    "device",
    "distribute",
    "experiments",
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
    "random",
    "regularizers",
    "release_memory",
    "saving",
    "set_memory_limit",
    "set_visible_devices",
    "synchronize",
    "utils",
]
