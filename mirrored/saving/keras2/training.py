"""The arguments of `compile`: optimizers, losses and metrics."""

from collections.abc import Callable
from typing import Any

from mirrored.saving.contents import Config
from mirrored.saving.keras2 import variants
from mirrored.saving.keras2.origin import Origin
from mirrored.serialization import find_custom

_OLD_OPTIMIZERS = ("SGD", "Adam", "Adamax", "Adadelta", "RMSprop", "Adagrad", "Nadam")
_BINARY_LOSSES = ("binary_crossentropy", "BinaryCrossentropy")
_BINARY_METRICS = {
    **dict.fromkeys(("acc", "accuracy"), "binary_accuracy"),
    **dict.fromkeys(("ce", "crossentropy"), "binary_crossentropy"),
}
_RENAMED_METRICS = {"kullback_leibler_divergence": "kl_divergence"}
_COSINES = ("cosine", "cosine_proximity")


def upgraded(config: Config, origin: Origin, outputs: int) -> Config:
    """Upgrade the arguments of `compile`, for a model with this number of `outputs`."""
    changes = {"optimizer": _optimizer(config.get("optimizer"), origin)}
    if origin.is_keras_2:
        changes["loss"] = _map_names(lambda name: _loss(name, origin), config.get("loss"))
        loss = config.get("loss")
        is_shared = outputs > 1 and (isinstance(loss, str) or (isinstance(loss, dict) and "class_name" in loss))
        for key in ("metrics", "weighted_metrics"):
            is_listed = is_shared and isinstance(config.get(key), list)
            changes[key] = _metrics(config.get(key), [loss] * outputs if is_listed else loss, origin)
    return config | changes


def _map_names(function: Callable[[str], Any], spec: Any) -> Any:
    if isinstance(spec, list):
        return [_map_names(function, item) for item in spec]
    if isinstance(spec, dict) and "class_name" not in spec:
        return {key: _map_names(function, item) for key, item in spec.items()}
    return function(spec) if isinstance(spec, str) and not find_custom(spec) else spec


def _loss(name: str, origin: Origin) -> str:
    if name in ("hinge", "squared_hinge") and origin.standalone_before(2, 3):
        return variants.name(name)
    if name in _COSINES:
        return variants.name("mean_cosine_proximity") if origin.standalone_before(2, 0, 9) else "cosine_similarity"
    return name


def _metrics(spec: Any, loss: Any, origin: Origin) -> Any:
    """Each output's metrics, with that output's loss."""
    if isinstance(spec, dict) and isinstance(loss, dict) and "class_name" not in spec.keys() | loss.keys():
        return {key: _metrics(item, loss.get(key), origin) for key, item in spec.items()}
    if isinstance(loss, list) and isinstance(spec, list):
        rows = [spec] * len(loss) if _is_flat(spec) else spec  # a flat list served every output
        if len(rows) == len(loss):
            return [_metrics(row, own, origin) for row, own in zip(rows, loss, strict=True)]
    if isinstance(loss, dict) and "class_name" not in loss and isinstance(spec, list) and _is_flat(spec):
        return {key: _metrics(spec, own, origin) for key, own in loss.items()}
    return _map_names(lambda name: _metric(name, loss, origin), spec)


def _is_flat(spec: list[Any]) -> bool:
    return bool(spec) and not any(isinstance(item, list) for item in spec)


def _metric(name: str, loss: Any, origin: Origin) -> Any:
    """Upgrade a metric's name. If it now needs another function, wrap that so the logs keep the old name."""
    function = _loss(name, origin)  # as a metric, "cosine_similarity" is the cosine itself
    if function == "cosine_similarity" and name in _COSINES and origin.standalone_before(2, 3):
        function = variants.name("cosine_proximity")
    is_binary = (loss.get("class_name") if isinstance(loss, dict) else loss) in _BINARY_LOSSES
    if is_binary and (origin.is_standalone or origin.version < (2, 3)):  # the loss chose the kind, not the shapes
        function = _BINARY_METRICS.get(name, function)
    function = _RENAMED_METRICS.get(function, function)
    return name if function == name else {"class_name": "MeanMetricWrapper", "config": {"fn": function, "name": name}}


def _optimizer(entry: Any, origin: Origin) -> Any:
    if not isinstance(entry, dict) or find_custom(kind := entry["class_name"]):
        return entry
    config = dict(entry["config"])
    if kind.removeprefix("Custom>") in ("LossScaleOptimizer", "LossScaleOptimizerV3"):
        return _scaled(_optimizer(config.get("inner_optimizer") or config["optimizer"], origin), config)
    if origin.is_keras_2 and "use_ema" in config and (config.get("clipnorm") or config.get("global_clipnorm")):
        return entry | {"config": config | {"clipvalue": None}}  # it was accepted, and ignored
    # The optimizers that came with 2.11, and can all keep moving averages, are Keras 3's already.
    if kind not in _OLD_OPTIMIZERS or "use_ema" in config or not (origin.is_keras_2 or "lr" in config):
        return entry
    kind, config = _old_rule(kind, _old_rate(kind, config), origin)
    return {"class_name": kind, "config": config}


def _scaled(inner: Config, config: Config) -> Config:
    if config.get("dynamic") is False:
        return inner | {"config": inner["config"] | {"loss_scale_factor": config["initial_scale"]}}
    return {"class_name": "LossScaleOptimizer", "config": config | {"inner_optimizer": inner}}


def _old_rate(kind: str, config: Config) -> Config:
    """`decay` divided the rate by `1 + decay * step`, except in Nadam, where it paced the momentum."""
    if "lr" in config:
        config["learning_rate"] = config.pop("lr")
    decay = config.pop("decay", None)
    if kind == "Nadam":
        return config if decay is None else {"schedule_decay": decay} | config
    if not decay:
        return config
    if isinstance(rate := config["learning_rate"], dict):
        raise ValueError(f"its {kind} has both a learning rate schedule and `decay`, which is not supported.")
    schedule = {"initial_learning_rate": rate, "decay_steps": 1, "decay_rate": decay}
    return config | {"learning_rate": {"class_name": "InverseTimeDecay", "config": schedule}}


def _old_rule(kind: str, config: Config, origin: Origin) -> tuple[str, Config]:
    if config.get("epsilon", 0) is None:
        del config["epsilon"]
    if origin.is_standalone and "clipnorm" in config:  # it took one norm of all the gradients
        config["global_clipnorm"] = config.pop("clipnorm")
    if kind == "Adagrad":
        config.setdefault("initial_accumulator_value", 0.0)
    clips_twice = config.get("clipvalue") and (config.get("clipnorm") or config.get("global_clipnorm"))
    if clips_twice:
        config["clip_values_first"] = origin.version >= (2, 4)
    differs = clips_twice or kind in ("Adagrad", "Nadam") or (kind == "RMSprop" and not config.get("momentum"))
    return variants.name(kind) if differs else kind, config
