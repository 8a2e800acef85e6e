"""A function as a layer."""

import inspect
from collections.abc import Callable
from typing import Any, Self

from mirrored import activations, tree
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.symbolic import map_shapes
from mirrored.ops.dispatch import OPERATIONS
from mirrored.serialization import find_custom, name_of

_FUNCTIONS = ("function", "output_shape", "mask")


@catalog.add()
class Lambda(Layer):
    """Wraps `function(inputs, **arguments)`, written with `mirrored.ops`, as a layer.

    The function also gets `mask` and `training` if it has those parameters. The argument `mask` is a function `(inputs,
    mask)` that returns the output's mask. `output_shape` is needed only if tracing cannot infer it.

    A file stores the function's name, never its code. To load one, register the function or pass it in
    `custom_objects`.
    """

    _not_in_config = _FUNCTIONS

    def __init__(
        self,
        function: Callable[..., Any],
        output_shape: Any = None,
        mask: Any = None,
        arguments: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not callable(function):
            raise ValueError(f"Lambda needs a function, but got {function!r}.")
        self.function, self.output_shape, self.mask = function, output_shape, mask
        self.arguments = dict(arguments or {})
        self.supports_masking = mask is not None

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        taken = inspect.signature(self.function).parameters
        context = {name: value for name, value in (("mask", mask), ("training", training)) if name in taken}
        return self.function(inputs, **(context | self.arguments))

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return self.mask(inputs, mask) if callable(self.mask) else self.mask

    def _declares_shape(self) -> bool:
        return self.output_shape is not None

    def compute_output_shape(self, input_shape: Any, *other_shapes: Any) -> Any:
        if self.output_shape is None:
            return super().compute_output_shape(input_shape)
        if callable(self.output_shape):
            return self.output_shape(input_shape)
        return map_shapes(lambda shape: (tree.flatten(input_shape)[0], *shape), self.output_shape)

    def get_config(self) -> dict[str, Any]:
        given = {key: getattr(self, key) for key in _FUNCTIONS if getattr(self, key) is not None}
        return super().get_config() | {key: _reference(x) if callable(x) else x for key, x in given.items()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # Keras 2 also says what kind of function each one is, and where it was defined.
        kept = {key: value for key, value in config.items() if not key.endswith(("_type", "module"))}
        return cls(**{key: _referent(value) if key in _FUNCTIONS else value for key, value in kept.items()})


class _Name(str):
    """A function's name that also holds the function, so that a config can be cloned without registering it."""

    function: Callable[..., Any]


def _reference(function: Callable[..., Any]) -> dict[str, Any]:
    name = _Name(name_of(function))
    name.function = function
    homes = {"keras.ops": OPERATIONS.get(name), "keras.activations": _activation(name)}
    module = next((home for home, found in homes.items() if found is function), "builtins")
    return {"module": module, "class_name": "function", "config": name, "registered_name": "function"}


def _activation(name: str) -> Any:
    return getattr(activations, name) if name in {*activations.__all__} - {"get", "serialize", "deserialize"} else None


def _referent(value: Any) -> Any:
    """The function that a config names. Built-ins are searched only if the config names a Keras module."""
    match value:
        case {"class_name": "function", "config": _Name(function=function)}:
            return function
        case {"class_name": "function", "config": str(name)} | str(name) if name != "<lambda>":
            module = str(value.get("module")).split(".") if isinstance(value, dict) else [""]
            ours = _activation(name) if "activations" in module else OPERATIONS.get(name)
            if found := find_custom(name) or (ours if module[0] == "keras" else None):
                return found
            raise ValueError(
                f"A Lambda layer needs the function {name!r}. Pass it in `custom_objects`, "
                "or decorate it with `register_keras_serializable`."
            )
        case {"class_name": "__tuple__", "config": {"value": shape}}:
            return shape
        case {"class_name": "function" | "__lambda__"} | str() | [str(), *_]:
            raise ValueError(
                "A Lambda layer has an anonymous function, and code is never loaded from a file. Build the model "
                "in your script and call `load_weights`, or save it with a named and registered function."
            )
    return value
