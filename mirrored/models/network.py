"""The graph of layer calls between a functional model's inputs and outputs."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from mirrored import tree
from mirrored.layers.inputs import InputLayer
from mirrored.layers.layer import Layer
from mirrored.layers.symbolic import KerasTensor, LayerCall, symbols
from mirrored.models.matching import conform, in_sorted_order


class Network:
    """A functional model's graph. `calls` and `layers` are in Keras's order, which its config preserves."""

    def __init__(self, inputs: Any, outputs: Any) -> None:
        for role, nest in (("inputs", inputs), ("outputs", outputs)):
            leaves = tree.flatten(nest)
            if not leaves or not all(isinstance(x, KerasTensor) and x.node for x in leaves):
                raise ValueError(f"A model's `{role}` must come from `Input` and layers, but got {nest!r}.")
        self.inputs, self.outputs = tree.map_structure(lambda x: x, (inputs, outputs))
        self.sources = {x: _source(x) for x in symbols(inputs)}
        if len(self.sources) < len(symbols(inputs)):
            raise ValueError(f"A model's `inputs` must all differ, but got {inputs!r}.")
        found = self._search()
        self.calls, self.layers = self._by_depth(found)
        check_names(self.layers)

    def producer(self, x: KerasTensor) -> LayerCall:
        call = self.sources.get(x, x.node)
        if call is None or (x not in self.sources and isinstance(call.layer, InputLayer)):
            raise ValueError(f"The outputs depend on {x!r}, which is not among the model's `inputs`.")
        return call

    def _search(self) -> list[LayerCall]:
        """The calls, as a depth-first search from the outputs meets them. Unused inputs come last."""
        found: dict[LayerCall, None] = {}
        pending = symbols((self.outputs, self.inputs))[::-1]
        while pending:
            if (call := self.producer(pending.pop())) not in found:
                found[call] = None
                pending += reversed(call.inputs)
        return list(found)

    def _by_depth(self, found: list[LayerCall]) -> tuple[list[LayerCall], list[Layer]]:
        """Order calls and layers as Keras does, deepest first.

        The order matters because files match weights by position, and attention layers clear their inputs' masks.
        """
        call_depths: Counter[LayerCall] = Counter()
        depths: Counter[Layer] = Counter()
        for call in sorted(found, key=lambda call: -call.time if call.inputs else 1):
            depth = call_depths[call] = depths[call.layer] = max(call_depths[call], depths[call.layer])
            for parent in map(self.producer, call.inputs):
                call_depths[parent] = max(call_depths[parent], depth + 1)
        layers = sorted(dict.fromkeys(call.layer for call in found), key=lambda layer: -depths[layer])
        return sorted(found, key=lambda call: (bool(call.inputs), -call_depths[call])), layers

    def run(self, inputs: Any, mask: Any = None) -> Any:
        return self.replay(conform(self.inputs, inputs, mask), lambda layer, args, kwargs: layer(*args, **kwargs))

    def replay(self, inputs: list[Any], apply: Callable[[Layer, Any, dict[str, Any]], Any]) -> Any:
        """The outputs, if each call is made by `apply(layer, args, kwargs)`."""
        values = dict(zip(self.sources, inputs, strict=True))

        def value_of(leaf: Any) -> Any:
            return values[leaf] if isinstance(leaf, KerasTensor) else leaf

        for call in self.calls:
            if call.inputs:
                args, kwargs = tree.map_structure(value_of, (call.args, call.kwargs))
                results = tree.flatten(apply(call.layer, in_sorted_order(call.layer, args), kwargs))
                for symbol, result in zip(tree.flatten(call.outputs), results, strict=True):
                    if isinstance(symbol, KerasTensor):
                        values.setdefault(symbol, result)
        return tree.map_structure(value_of, self.outputs)


def history(tensors: Any) -> list[LayerCall]:
    """Every call that led to these symbolic tensors, earliest first."""
    found: set[LayerCall] = set()
    pending = symbols(tensors)
    while pending:
        if (call := pending.pop().node) is not None and call not in found:
            found.add(call)
            pending += call.inputs
    return sorted(found, key=lambda call: call.time)


def _source(x: KerasTensor) -> LayerCall:
    """The call that produces a model's input. An intermediate tensor of another graph gets a new input layer."""
    if x.node is not None and isinstance(x.node.layer, InputLayer):
        return x.node
    return InputLayer(batch_shape=x.shape, dtype=x.dtype)._first_node()


def check_names(layers: list[Layer]) -> None:
    for name, count in Counter(layer.name for layer in dict.fromkeys(layers)).items():
        if count > 1:
            raise ValueError(f"The layers of a model need names of their own, but {count} are called {name!r}.")
