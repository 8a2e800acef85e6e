"""Optimizers. All take the arguments of `Optimizer` after their own.

In the formulas, `w` is a weight, `g` its gradient, `rate` the learning rate and `t` the step, counted from 1.
"""

from collections.abc import Mapping
from typing import Any

from mirrored import serialization
from mirrored.omitted import KERAS_BACKEND, explain_omitted
from mirrored.optimizers import keras2, schedules  # noqa: F401  (files name the classes in `keras2`)
from mirrored.optimizers.loss_scale import LossScale
from mirrored.optimizers.more_rules import Adadelta, Adagrad, Adamax, Lion, Nadam
from mirrored.optimizers.optimizer import Optimizer, catalog
from mirrored.optimizers.rules import SGD, Adam, AdamW, RMSprop

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "LossScaleOptimizer",
    "Nadam",
    "Optimizer",
    "RMSprop",
    "deserialize",
    "get",
    "schedules",
    "serialize",
]


@catalog.add()
class LossScaleOptimizer:
    """Turns on dynamic loss scaling in `inner_optimizer`, and returns that same optimizer.

    The scale starts at `initial_scale`, halves at each overflow, and doubles after `dynamic_growth_steps` steps without
    one. `compile` does this by itself for float16 models, so it is needed only for other settings or optimizers.
    """

    def __new__(
        cls,
        inner_optimizer: Any,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
    ) -> Any:
        optimizer = get(inner_optimizer)
        optimizer._loss_scale = LossScale(initial_scale, dynamic_growth_steps)
        optimizer._scaled_on_request = True
        return optimizer

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Make the inner optimizer that `config` describes, with loss scaling turned on."""
        # Keras also writes options of its base class here, which only the inner optimizer's config decides.
        keys = ("inner_optimizer", "initial_scale", "dynamic_growth_steps")
        return cls(**{key: config[key] for key in keys if config.get(key) is not None})


def get(identifier: Any) -> Any:
    """Look up an optimizer by config or case-insensitive name. An optimizer or None is returned as it is."""
    if isinstance(identifier, str) and not serialization.find_custom(identifier):
        identifier = identifier.lower()
    optimizer = catalog.get(identifier)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise ValueError(f"An optimizer must be a name or a `mirrored` optimizer, but got {identifier!r}.")
    return optimizer


def serialize(optimizer: Optimizer | None) -> Any:
    """An optimizer's class name and config, ready for JSON. Its state is not included."""
    config = serialization.serialize(optimizer)
    if optimizer is None or optimizer._loss_scale is None or not optimizer._scaled_on_request:
        return config
    scale = optimizer._loss_scale
    settings = {"initial_scale": scale.initial_scale, "dynamic_growth_steps": scale.growth_steps}
    config["module"] = "keras.optimizers"  # Keras cannot find a nested class without it
    return {"class_name": "LossScaleOptimizer", "config": {"inner_optimizer": config, **settings}}


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """The inverse of `serialize`. `custom_objects` maps names to your own classes."""
    with serialization.custom_object_scope(custom_objects):
        return get(config)


__getattr__ = explain_omitted(
    __name__,
    {
        "Adafactor Ftrl Lamb Muon ScheduleFreeAdamW": (
            f"{KERAS_BACKEND} Or subclass Optimizer and define `update_step`."
        ),
        "MultiOptimizer OptimizerMap": (
            "Override `train_step`, and let each optimizer apply the gradients of its own weights."
        ),
        "legacy": "Use the optimizer of the same name in `mirrored.optimizers`.",
    },
)
