"""Bringing the configs of Keras 2, and of early Keras 3, into today's dialect with their meaning unchanged."""

from typing import Any

from mirrored.saving.keras2 import graphs, layers, training
from mirrored.saving.keras2.activations import warn_of_changed_activations
from mirrored.saving.keras2.origin import Origin, spells_as_keras_2

__all__ = ["Origin", "spells_as_keras_2", "upgraded_compile_config", "upgraded_model", "warn_of_changed_activations"]


def upgraded_model(value: Any, origin: Origin) -> Any:
    """Upgrade a model's config to Keras 3's dialect. One that is already in it keeps its meaning."""
    if isinstance(value, list):
        return [upgraded_model(item, origin) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("class_name") == "__tuple__" and "items" in value:
        return upgraded_model(value["items"], origin)
    if value.keys() == {"type", "value"} and value["type"] == "ndarray":  # as Keras 2.2 wrote ReLU's options
        return value["value"]
    if not isinstance(value.get("class_name"), str) or not isinstance(value.get("config"), dict | list):
        return {key: upgraded_model(item, origin) for key, item in value.items()}
    kind, config = "Functional" if value["class_name"] == "Model" else value["class_name"], value["config"]
    if kind == "Sequential":
        config = graphs.with_input({"layers": config} if isinstance(config, list) else config)
    config = upgraded_model(config, origin)
    if isinstance(config, dict) and "output_layers" in config:
        config = graphs.upgraded(layers.with_policy(config))
    elif isinstance(config, dict):
        return layers.upgraded({**value, "class_name": kind, "config": config}, origin)
    return {**value, "class_name": kind, "config": config}


def upgraded_compile_config(config: dict[str, Any], origin: Origin, outputs: int) -> dict[str, Any]:
    return training.upgraded(upgraded_model(config, origin), origin, outputs)
