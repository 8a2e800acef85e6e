"""The table that `Model.summary` prints."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from mirrored import tree
from mirrored.graph.dtypes import ITEMSIZE
from mirrored.variables import Variable

_LAYER, _SHAPE, _COUNT, _INPUTS, _TRAINABLE = (
    "Layer (type)",
    "Output shape",
    "Params",
    "Connected to",
    "Trainable",
)


def shapes_of(nest: Any) -> Any:
    shapes = tree.map_structure(lambda x: getattr(x, "shape", None), nest)
    return shapes[0] if isinstance(shapes, list) and len(shapes) == 1 else shapes


def describe(model: Any, expand_nested: bool, show_trainable: bool, layer_range: Sequence[str] | None) -> str:
    layers = model.layers
    if layer_range is not None:
        first, last = sorted(layers.index(model.get_layer(name)) for name in layer_range)
        layers = layers[first : last + 1]
    rows = list(_rows(model, layers, expand_nested))
    branches = model._network is not None and any(len(call.inputs) > 1 for call in model._network.calls)
    columns = [_LAYER, _SHAPE, _COUNT, *[_INPUTS] * branches, *[_TRAINABLE] * show_trainable]
    widths = {column: max([len(column), *(len(row[column]) for row in rows)]) for column in columns}

    def line(row: dict[str, str]) -> str:
        cells = (row[c].rjust(widths[c]) if c == _COUNT else row[c].ljust(widths[c]) for c in columns)
        return "   ".join(cells).rstrip()

    rule = "-" * (sum(widths.values()) + 3 * (len(columns) - 1))
    totals = [
        _total("Total", model.weights),
        _total("Trainable", model.trainable_weights),
        _total("Non-trainable", model.non_trainable_weights),
    ]
    header = line({column: column for column in columns})
    return "\n".join([f'Model: "{model.name}"', rule, header, rule, *map(line, rows), rule, *totals])


def _rows(model: Any, layers: list[Any], expand_nested: bool, indent: str = "") -> Iterator[dict[str, str]]:
    network = model._graph()
    own_calls = set(network.calls) if network else set()
    for layer in layers:
        calls = [call for call in layer._nodes if call in own_calls]
        shapes = dict.fromkeys(str(shapes_of(call.outputs)) for call in calls)
        yield {
            _LAYER: f"{indent}{layer.name} ({type(layer).__name__})",
            _SHAPE: ", ".join(shapes) or "?",
            _COUNT: f"{_count(layer.weights):,}" + ("" if layer.built else " (unbuilt)"),
            _INPUTS: ", ".join(x.name for call in calls for x in call.inputs),
            _TRAINABLE: ("yes" if layer.trainable else "no") if layer.weights else "-",
        }
        if expand_nested and hasattr(layer, "_graph"):
            yield from _rows(layer, layer.layers, expand_nested, indent + "  ")


def _count(weights: list[Variable]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def _total(kind: str, weights: list[Variable]) -> str:
    size = sum(math.prod(weight.shape) * ITEMSIZE[weight.dtype] for weight in weights)
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{kind} params: {_count(weights):,} ({size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]})"
