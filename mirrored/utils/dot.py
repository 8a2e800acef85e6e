"""A model as a graph in Graphviz's language, DOT."""

import html
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from mirrored import tree
from mirrored.layers.operation import Operation
from mirrored.layers.symbolic import KerasTensor, LayerCall, symbols
from mirrored.models import Model
from mirrored.models.network import Network
from mirrored.models.summary import shapes_of
from mirrored.ops.checks import one_of

_SPLINES = ("ortho", "curved", "spline", "polyline", "line", "none")


def model_to_dot(
    model: Model,
    show_shapes: bool = False,
    show_dtype: bool = False,
    show_layer_names: bool = True,
    rankdir: str = "TB",
    expand_nested: bool = False,
    dpi: int = 200,
    subgraph: bool = False,
    show_layer_activations: bool = False,
    show_trainable: bool = False,
    splines: str = "ortho",
) -> Any:
    """Return the graph that `plot_model` draws, as a `pydot.Dot`, or with `subgraph` as a `pydot.Cluster`.

    The other arguments are those of `plot_model`. This needs the extra `plot`.
    """
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be a Model, but got {model!r}.")
    if not model.built:
        raise ValueError(f"Model {model.name!r} is not built. Start it with an `Input`, or call it on a batch first.")
    one_of("rankdir", rankdir, ("TB", "LR", "BT", "RL"))
    one_of("splines", splines, _SPLINES)
    if isinstance(dpi, str) or not dpi > 0:
        raise ValueError(f"`dpi` must be a number above zero, but got {dpi!r}.")
    labels = _Labels(show_shapes, show_dtype, show_layer_names, show_layer_activations, show_trainable)
    drawing = _Drawing(labels, expand_nested)
    graph = drawing.cluster(model) if subgraph else _pydot().Dot(rankdir=rankdir, dpi=dpi, splines=splines)
    drawing.add_model(graph, model)
    return graph


class _Labels(NamedTuple):
    """Which details each layer's box shows."""

    shapes: bool
    dtype: bool
    names: bool
    activations: bool
    trainable: bool

    def of(self, layer: Any, calls: list[LayerCall]) -> str:
        """A table in Graphviz's HTML."""
        kind = layer.function if isinstance(layer, Operation) else type(layer).__name__
        title = _escaped(f"{layer.name} ({kind})" if self.names else kind)
        rows = [f'<tr><td bgcolor="#dde6f2"><b>{title}</b></td></tr>']
        rows += [f"<tr><td>{_escaped(line)}</td></tr>" for line in self._details(layer, calls)]
        return f'<<table border="0" cellborder="1" cellspacing="0" cellpadding="6">{"".join(rows)}</table>>'

    def _details(self, layer: Any, calls: list[LayerCall]) -> list[str]:
        lines = []
        if self.activations and (activation := getattr(layer, "activation", None)) is not None:
            lines.append(f"Activation: {getattr(activation, '__name__', type(activation).__name__)}")
        if self.shapes:
            lines += [f"Input shape: {shapes_of(call.inputs)}" for call in calls if call.inputs]
            lines += [f"Output shape: {shapes_of(call.outputs)}" for call in calls]
        if self.dtype:
            lines += [f"Output dtype: {x.dtype}" for call in calls for x in symbols(call.outputs)]
        if self.trainable and layer.weights:
            lines.append("Trainable" if layer.trainable else "Not trainable")
        return list(dict.fromkeys(lines))


class _Ports(NamedTuple):
    """The nodes at which a nested model's inputs arrive, and those from which its outputs leave."""

    inputs: Any  # in the form of the model's inputs
    input_names: list[str]
    outputs: list[str]


@dataclass
class _Drawing:
    """Builds the graph. Nodes and clusters are named by number, so that users' text appears only in escaped labels."""

    labels: _Labels
    expand_nested: bool
    _numbers: "count[int]" = field(default_factory=count)

    def cluster(self, model: Model) -> Any:
        label = f"<{_escaped(model.name)} >"
        return _pydot().Cluster(
            str(next(self._numbers)), label=label, style="dashed", labeljust="l", fontname="Helvetica"
        )

    def add_model(self, graph: Any, model: Model) -> None:
        if network := model._graph():
            self._add_network(graph, network)
        else:  # only its `call` knows how the layers connect
            for layer in model.layers or [model]:
                self._add_node(graph, layer, [])

    def _add_node(self, graph: Any, layer: Any, calls: list[LayerCall]) -> str:
        name = f"layer{next(self._numbers)}"
        graph.add_node(_pydot().Node(name, label=self.labels.of(layer, calls), shape="plain", fontname="Helvetica"))
        return name

    def _add_layer(self, graph: Any, layer: Any, calls: list[LayerCall]) -> str | _Ports:
        if not (self.expand_nested and isinstance(layer, Model) and (network := layer._graph())):
            return self._add_node(graph, layer, calls)
        cluster = self.cluster(layer)
        ports = self._add_network(cluster, network)
        graph.add_subgraph(cluster)
        return ports

    def _add_network(self, graph: Any, network: Network) -> _Ports:
        calls: dict[Any, list[LayerCall]] = {layer: [] for layer in network.layers}
        for call in network.calls:
            calls[call.layer].append(call)
        drawn = {layer: self._add_layer(graph, layer, its_calls) for layer, its_calls in calls.items()}

        def source(x: KerasTensor) -> str:
            call = network.producer(x)
            ends = drawn[call.layer]
            if isinstance(ends, str):
                return ends
            return next(end for y, end in zip(symbols(call.outputs), ends.outputs, strict=True) if y is x)

        edges = [(source(x), target) for call in network.calls for x, target in _targets(call, drawn[call.layer])]
        for edge in dict.fromkeys(edges):
            graph.add_edge(_pydot().Edge(*edge))
        names = [x.name for x in symbols(network.inputs)]
        return _Ports(tree.map_structure(source, network.inputs), names, list(map(source, symbols(network.outputs))))


def _targets(call: LayerCall, drawn: str | _Ports) -> list[tuple[KerasTensor, str]]:
    """The node at which each of a call's inputs arrives. A nested model's masks go to its first input."""
    if isinstance(drawn, str):
        return [(x, drawn) for x in call.inputs]
    given, nodes = call.args[0] if call.args else call.kwargs["inputs"], tree.flatten(drawn.inputs)
    if isinstance(given, dict):
        given = [
            given.get(key) for key in (sorted(drawn.inputs) if isinstance(drawn.inputs, dict) else drawn.input_names)
        ]
    pairs = [(x, node) for x, node in zip(tree.flatten(given), nodes, strict=False) if isinstance(x, KerasTensor)]
    matched = {x for x, _ in pairs}
    return pairs + [(x, nodes[0]) for x in call.inputs if x not in matched]


def _escaped(text: str) -> str:
    """Graphviz reads markup, entities and backslashes in a label, and refuses control characters."""
    printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return html.escape(printable).replace("\\", "\\\\").replace("]", "&#93;")


def _pydot() -> Any:
    try:
        import pydot
    except ImportError as error:
        raise ImportError("Drawing a model needs pydot: pip install 'mirrored[plot]'.") from error
    return pydot
