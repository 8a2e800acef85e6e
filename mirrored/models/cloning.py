"""A model like another, with weights of its own."""

from collections.abc import Callable
from typing import Any

from mirrored import tree
from mirrored.layers.inputs import Input
from mirrored.layers.layer import Layer
from mirrored.layers.operation import Operation
from mirrored.layers.symbolic import KerasTensor, symbols
from mirrored.models.matching import matched
from mirrored.models.model import Model
from mirrored.models.sequential import Sequential
from mirrored.serialization import copy_from_config


def clone_model(
    model: Model,
    input_tensors: Any = None,
    clone_function: Callable[[Layer], Layer] | None = None,
    call_function: Callable[..., Any] | None = None,
    recursive: bool = False,
) -> Any:
    """Copy a model's architecture, with new layers and fresh weights. The copy is not compiled.

    - `input_tensors`: `Input`s to build the copy on, instead of copies of the model's own.
    - `clone_function(layer)`: returns each new layer. Shared layers stay shared.
    - `call_function(layer, *args, **kwargs)`: makes each call of a functional model.
    - `recursive`: apply those two functions inside nested models too.
    """
    if not isinstance(model, Model):
        raise ValueError(f"`clone_model` needs a model, but got {model!r}.")
    if not _is_plain(model):
        if input_tensors is not None or clone_function or call_function:
            raise ValueError(f"{type(model).__name__} is a subclass with no graph, so `clone_model` takes no options.")
        return copy_from_config(model)
    if call_function and isinstance(model, Sequential):
        raise ValueError("`call_function` is for functional models. For a Sequential, pass `clone_function`.")
    return _Cloner(clone_function, call_function, recursive).model(model, input_tensors)


def _is_plain(layer: Layer) -> bool:
    """Whether it is a Sequential or functional model that does not override `call`."""
    has_layers = isinstance(layer, Sequential) or (isinstance(layer, Model) and layer._network is not None)
    return has_layers and type(layer).call in (Model.call, Sequential.call)


class _Cloner:
    def __init__(self, clone: Callable[[Layer], Layer] | None, call: Callable[..., Any] | None, recursive: bool):
        self._clone, self._call, self._recursive = clone, call, recursive
        self._clones: dict[Layer, Layer] = {}

    def layer(self, layer: Any) -> Layer:
        if layer not in self._clones:
            if _is_plain(layer) and (self._recursive or not (self._clone or self._call)):
                self._clones[layer] = self.model(layer)
            elif self._clone and not isinstance(layer, Operation):
                self._clones[layer] = self._clone(layer)
            else:
                self._clones[layer] = copy_from_config(layer)
        return self._clones[layer]

    def model(self, model: Any, inputs: Any = None) -> Model:
        if inputs is not None and not all(isinstance(x, KerasTensor) for x in tree.flatten(inputs)):
            raise ValueError(f"`input_tensors` must come from `Input`, but got {inputs!r}.")
        if isinstance(model, Sequential):
            start = symbols(tree.map_structure(_like, model._symbols[:1]) if inputs is None else inputs)
            return Sequential([*start, *map(self.layer, model._stack)], model.trainable, model.name)
        network = model._network
        inputs = tree.map_structure(_like, network.inputs) if inputs is None else inputs
        if len(symbols(inputs)) != len(network.sources):
            raise ValueError(f"`input_tensors` must hold {len(network.sources)} tensor(s), but got {inputs!r}.")
        outputs = network.replay(matched(network.inputs, inputs), self._apply)
        return Model(inputs, outputs, name=model.name, trainable=model.trainable)

    def _apply(self, layer: Layer, args: Any, kwargs: dict[str, Any]) -> Any:
        clone = self.layer(layer)
        return self._call(clone, *args, **kwargs) if self._call else clone(*args, **kwargs)


def _like(x: KerasTensor) -> KerasTensor:
    return Input(batch_shape=x.shape, dtype=x.dtype, name=x.name)
