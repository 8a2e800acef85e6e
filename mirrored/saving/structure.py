"""What a config leaves out: each part's path in Keras's files, how layers were built, and what is frozen."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from mirrored.layers.layer import Layer
from mirrored.layers.symbolic import map_shapes
from mirrored.naming import snake_case
from mirrored.optimizers.optimizer import Optimizer
from mirrored.random import SeedGenerator
from mirrored.saving.contents import Config
from mirrored.serialization import serialize
from mirrored.variables import Variable

_BOOKKEEPING = ("_arguments", "_nodes")


def parts(model: Layer) -> dict[str, Any]:
    """Each layer and optimizer, under the first path by which Keras's walk over attributes reaches it."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    pending: list[tuple[str, Any]] = [("", model)]  # a recursive closure would be a cycle that keeps the model alive
    while pending:
        path, part = pending.pop()
        if id(part) not in seen:
            seen.add(id(part))
            found[path] = part
            children = list(_children(part)) if isinstance(part, Layer) else []
            pending += [(f"{path}/{name}" if path else name, child) for name, child in reversed(children)]
    return found


def _children(layer: Any) -> Iterator[tuple[str, Any]]:
    """A layer's children in Keras's order: a Functional's or Sequential's layers, then by name, private ones last."""
    attributes = {name: value for name, value in vars(layer).items() if name not in _BOOKKEEPING}
    if hasattr(layer, "_graph"):
        attributes["layers"] = layer.layers
    first = "layers" if "_network" in attributes or "_stack" in attributes else None
    for name in sorted(attributes, key=lambda name: (name != first, name.startswith("_"), name)):
        yield from _entries(name, attributes[name])


def _entries(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The paths under one attribute. Members of a list or dict are keyed by class, since their names vary by run."""
    if isinstance(value, Layer | Optimizer):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        counts: Counter[str] = Counter()
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, Layer | Optimizer | list | tuple | dict):
                key = snake_case(type(item).__name__) if isinstance(item, Layer | Optimizer) else "container"
                yield from _entries(f"{name}/{key}_{counts[key]}" if counts[key] else f"{name}/{key}", item)
                counts[key] += 1


def own_weights_by_path(model: Layer) -> dict[str, list[Variable]]:
    return {path: part._own_weights() for path, part in parts(model).items() if isinstance(part, Layer)}


def names_by_path(model: Layer) -> dict[str, str]:
    return {path: part.name for path, part in parts(model).items() if isinstance(part, Layer)}


def optimizers(model: Layer) -> dict[str, Optimizer]:
    return {path: part for path, part in parts(model).items() if isinstance(part, Optimizer)}


def declared_trainable(model: Layer) -> dict[Variable, bool]:
    """For each weight, whether it was created trainable, whatever has been frozen since."""
    return {weight: trainable for layer in model._flatten_layers() for weight, trainable in layer._declared.items()}


def seeds(model: Layer) -> list[Variable]:
    return [generator.state for generator in model._flatten_attributes(SeedGenerator)]


def describe(layer: Layer, seen: set[Layer] | None = None) -> Config:
    """What configs leave out: the shapes that each layer was built for, and what is frozen."""
    seen = set() if seen is None else seen
    seen.add(layer)
    return {
        "shapes": serialize(layer._build_shapes),
        "trainable": layer.trainable,
        "trainable_weights": [bool(weight.trainable) for weight in layer._own_weights()],
        "layers": [None if child in seen else describe(child, seen) for child in layer._sublayers()],
    }


def restore(layer: Layer, structure: Config, freeze: bool = True) -> None:
    """Build what is not built yet, and with `freeze` set what is trainable."""
    if not layer.built and structure["shapes"] is not None:
        layer._build_with(structure["shapes"])
    weights, children = layer._own_weights(), layer._sublayers()
    if (len(weights), len(children)) != (len(structure["trainable_weights"]), len(structure["layers"])):
        raise ValueError(
            f"layer {layer.name!r} has {len(weights)} weights and {len(children)} layers, but was saved with "
            f"{len(structure['trainable_weights'])} and {len(structure['layers'])}. Has its class changed?"
        )
    if freeze:
        layer._trainable = bool(structure["trainable"])
        for weight, trainable in zip(weights, structure["trainable_weights"], strict=True):
            weight.trainable = bool(trainable)
    for child, saved in zip(children, structure["layers"], strict=True):
        if saved is not None:
            restore(child, saved, freeze)


def build_config(model: Layer) -> Config | None:
    """Keras's record of the shapes that a model was built for."""
    if hasattr(model, "get_build_config"):
        return serialize(model.get_build_config())
    shapes = serialize(model._build_shapes or {})
    if len(shapes) == 1:
        return {"input_shape": next(iter(shapes.values()))}
    return {"shapes_dict": shapes} if shapes else None


def build_from_config(model: Layer, config: Config | None) -> None:
    if not config or (model.built and not hasattr(model, "build_from_config")):
        return
    if hasattr(model, "build_from_config"):
        model.build_from_config(config)
    elif "shapes_dict" in config:
        model._build_with(config["shapes_dict"])
    else:
        shape = map_shapes(tuple, config["input_shape"])
        model.build(shape)
        if not all(layer.built for layer in model._flatten_layers()):
            model.compute_output_shape(shape)
