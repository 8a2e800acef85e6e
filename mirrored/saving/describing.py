"""A model's configs as JSON, with a warning for each part that could not be loaded again."""

import inspect
import json
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from mirrored.layers.layer import Layer
from mirrored.saving import structure
from mirrored.saving.contents import Config
from mirrored.saving.vetting import UNSAVED, check_work
from mirrored.serialization import serialize, with_shared_layers

_NAMED = "Use a named function with `register_keras_serializable` or `custom_objects`"
_TEXT = ("name", "vocabulary", "mask_token", "oov_token", "mask_value")  # keys where a value such as "<pad>" is text


def model_config(model: Any) -> Config:
    def whole() -> Config:
        build_config = structure.build_config(model)
        return serialize(model) | ({"build_config": build_config} if build_config else {})

    config = _described("the model", lambda: with_shared_layers(whole))
    for layer in model._flatten_layers():
        if hasattr(layer, "save_own_variables"):
            _warn(f"{layer.name!r} has `save_own_variables`, which is never called. Keep state in `add_weight`")
    if config["class_name"] != UNSAVED and (missing := _missing_arguments(model)):
        _warn(missing)
    return config


def compile_config(model: Any) -> Config:
    return _described("`compile`", model.get_compile_config)


def _described(whole: str, get_config: Callable[[], Config]) -> Config:
    """Make a config as JSON. Problems are only warnings, since the weights are still worth saving."""

    def stand_in(value: Any) -> Config:
        _warn(f"a config holds a {type(value).__name__}, which JSON cannot express. Convert it in `get_config`")
        return {"class_name": UNSAVED, "config": f"a {type(value).__name__} that a config held"}

    try:
        config = json.loads(json.dumps(get_config(), default=stand_in))
    except (ValueError, TypeError, AttributeError, NotImplementedError, RecursionError) as error:
        _warn(f"the config of {whole} could not be made: {error!r}")
        return {"class_name": UNSAVED, "config": f"the config of {whole}"}
    try:
        check_work(config)
    except ValueError as error:
        _warn(str(error).removesuffix("."))
        return config
    for owner in dict.fromkeys(_anonymous(config, whole)):
        _warn(f"{owner} uses an anonymous function, and files hold no code. {_NAMED}")
    return config


def _anonymous(value: Any, owner: str) -> Iterator[str]:
    if isinstance(value, str) and re.fullmatch(r"<\w+>", value):
        yield owner
    elif isinstance(value, list):
        for item in value:
            yield from _anonymous(item, owner)
    elif isinstance(value, dict):
        if "class_name" in value and isinstance(value.get("config"), dict) and "name" in value["config"]:
            owner = f"{value['class_name']} {value['config']['name']!r}"
        yield from _anonymous([item for key, item in value.items() if key not in _TEXT], owner)


def _missing_arguments(layer: Layer) -> str | None:
    """Why the constructor of a user's class would refuse its own config, if it would."""
    cls = type(layer)
    if cls.__module__.startswith("mirrored."):
        return next(filter(None, map(_missing_arguments, layer._sublayers())), None)
    if cls.from_config.__module__.startswith("mirrored.") and "layers" not in (config := layer.get_config()):
        try:
            inspect.signature(cls.__init__).bind(layer, **config)
        except TypeError as error:
            return f"{cls.__name__}'s constructor does not fit its `get_config`: {error}"
    return None


def _warn(problem: str) -> None:
    message = f"`load_model` will not be able to restore this model: {problem}. `load_weights` will still work."
    warnings.warn(message, stacklevel=2)
