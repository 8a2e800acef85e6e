"""What a model file holds, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

FORMAT_VERSION = 3
KERAS_VERSION = "3.0.0"  # the dialect of the configs

Config = dict[str, Any]
# Variables when saving and `hdf5.Dataset`s when loading, so that files are handled one array at a time.
Arrays = Sequence[Any]


@dataclass
class OptimizerState:
    variables: Arrays
    loss_scale: Arrays = ()
    covers: list[int] | None = None  # the positions in `model.weights` that it has slots for, if known


@dataclass
class Contents:
    # If `keyed`, each layer's own weights by its path from the model. Otherwise the weights of the model's
    # layers by name, in order, and within each the trainable ones first.
    layers: dict[str, Arrays]
    keyed: bool
    own_weights: Arrays = ()  # the model's, unless `keyed`
    model_config: Config | None = None  # None in a file of weights alone
    compile_config: Config = field(default_factory=dict)  # empty if the model is not compiled
    optimizers: dict[str, OptimizerState] = field(default_factory=dict)  # by path from the model
    vocabularies: dict[str, bytes] = field(default_factory=dict)  # that Keras adapted, by path from the model
    idf_weights: dict[str, Any] = field(default_factory=dict)  # that go with those
    names: dict[str, str] = field(default_factory=dict)  # of the layers by path, if `keyed` and the file has them
    keras_version: str | None = None  # that wrote the file, if it says
    backend: str | None = None
    # The remaining fields are ours, and are not in Keras's files.
    seeds: Arrays = ()
    structure: Config | None = None  # how each nested layer was built, and what is frozen
    weight_names: dict[Any, str] = field(default_factory=dict)  # to write in place of an ambiguous `path`
    positions: dict[str, list[int]] = field(default_factory=dict)  # of a layer's arrays in its `weights`
