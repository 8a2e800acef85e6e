"""The names, shapes and dtypes of an exported model's inputs and outputs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from mirrored import tree
from mirrored.graph import dtypes
from mirrored.layers.strings import holds_text, is_string_dtype
from mirrored.layers.symbolic import KerasTensor, map_shapes

_ASK = "Pass `input_signature=[layers.InputSpec(shape=(None, ...), dtype=...)]`."


class Inputs(NamedTuple):
    nest: Any  # the model's argument, with a KerasTensor for each tensor
    names: list[str]

    @property
    def tensors(self) -> list[KerasTensor]:
        return tree.flatten(self.nest)


def inputs_of(model: Any, signature: Any) -> Inputs:
    if signature is None:
        given = _declared(model)
    else:  # as in Keras, the list has an entry for each argument, but that of a list of inputs may be left out
        given = signature[0] if isinstance(signature, list | tuple) and len(signature) == 1 else signature
    labels = [getattr(x, "name", None) for x in tree.flatten(given)]
    if len(declared := getattr(model, "inputs", None) or ()) == len(labels):
        labels = [label or x.name for label, x in zip(labels, declared, strict=True)]
    names = names_in(given, labels, "input")
    return Inputs(tree.pack_like(given, map(_symbol, tree.flatten(given), names)), names)


def _declared(model: Any) -> Any:
    if getattr(model, "inputs", None):
        if (nest := getattr(model, "_inputs_struct", None)) is not None:  # Keras's, which may be a bare tensor
            return nest
        return model.input if len(model.inputs) > 1 else _only_input(model)
    shapes = getattr(model, "_build_shapes", None) or getattr(model, "_build_shapes_dict", None)
    if not shapes or (first := next(iter(shapes.values()))) is None:
        raise ValueError(f"it has no `Input`, and has not been called yet. {_ASK}")
    known = iter(getattr(model, "_first_dtypes", ()))
    return map_shapes(lambda shape: _unnamed(KerasTensor((None, *shape[1:]), next(known, "float32"))), first)


def _only_input(model: Any) -> Any:
    declared = getattr(model, "input", None)
    return declared if isinstance(declared, dict) else model.inputs[0]


def _unnamed(x: KerasTensor) -> KerasTensor:
    x.name = ""
    return x


def _symbol(spec: Any, name: str) -> KerasTensor:
    if getattr(spec, "shape", None) is None:
        raise ValueError(f"`input_signature` needs a shape for each input, but has {spec!r:.80}. {_ASK}")
    dtype = getattr(spec, "dtype", None) or "float32"
    if is_string_dtype(dtype) or holds_text(spec):
        raise ValueError(
            f"input {name!r} holds strings, which only layers on the host can read. "
            "Export a model that starts after those layers, and call them on the data that you serve."
        )
    is_array = hasattr(spec, "__array_interface__")  # then it is a sample of the data, which travel as in `predict`
    dtype = "float32" if is_array and dtype == "float64" else dtypes.widened(dtypes.standardize(dtype))
    return KerasTensor((None, *spec.shape[1:]) if is_array else spec.shape, dtype, name)


def names_in(nest: Any, labels: list[Any], role: str, taken: list[str] | None = None) -> list[str]:
    """A distinct name for each leaf: its keys in the nest, or else its label, or else its role and number."""
    names = list(taken or ())
    for number, (keys, label) in enumerate(zip(_keys(nest), labels, strict=True)):
        name = "_".join(keys) or label or (role if len(labels) == 1 else f"{role}_{number}")
        while name in names:
            name += f"_{number}"
        names.append(name)
    return names[len(taken or ()) :]


def _keys(nest: Any) -> Iterator[tuple[str, ...]]:
    if isinstance(nest, dict):
        yield from ((str(key), *inner) for key in sorted(nest) for inner in _keys(nest[key]))
    elif isinstance(nest, list | tuple):
        yield from (inner for item in nest for inner in _keys(item))
    else:
        yield ()
