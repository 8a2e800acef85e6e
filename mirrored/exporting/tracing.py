"""One trace of a model, as a graph that holds only what its results need, and only primitives with an ONNX rule."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mirrored import tree
from mirrored.exporting.lowering import LOWERINGS, SUBSTITUTES
from mirrored.graph.control.unrolling import with_unrolling_fallback
from mirrored.graph.operators import Operators
from mirrored.graph.primitive import Kind
from mirrored.graph.subgraph import Subgraph
from mirrored.graph.tensor import Node, Shape, Tensor, as_tensor
from mirrored.graph.trace import GENERAL, ScratchTrace, Trace, tracing
from mirrored.layers.context import setting
from mirrored.ops.dispatch import substitutes

_MEANINGS = {
    "uniform": "draws random numbers outside training",
    "conv_filter_grad": "takes the gradient of a convolution's kernel",
    "max_unpool": "takes the gradient of a pool",
    "average_unpool": "takes the gradient of a pool",
}


class ExportError(ValueError):
    """What the model does cannot be exported, at whatever sizes."""


@dataclass
class Sample:
    """The model at one size. The graph's results are its outputs, and then the worst value of each check."""

    graph: Subgraph
    outputs: Any  # the nest that the model returned
    messages: list[str]  # of the checks
    variables: dict[Tensor, Any]  # the storage that each tensor is read from
    layers: dict[Node, str] = field(default_factory=dict)  # the name of the layer that made each node, where known

    def origin(self, node: Node | None) -> str:
        """The layer that made a node, as the subject of an error message."""
        return f"layer {self.layers[node]!r}" if node in self.layers else "it"


@dataclass
class _Trace(Trace):
    """Notes which layer records each node."""

    current_layer: Callable[[], str] = str

    def record(self, *args: Any, **attrs: Any) -> Node:
        node = super().record(*args, **attrs)
        if name := self.current_layer():
            self.notes[GENERAL][node] = name
        return node


def trace_model(
    model: Any, nest: Any, supported: Collection[str], current_layer: Callable[[], str], shapes: Sequence[Shape]
) -> Sample:
    """`nest` gives the form of the inputs and their dtypes, and `supported` the primitives that may stay."""

    def run(trace: Trace) -> Sample:
        inputs = [trace.placeholder(shape, x.dtype) for shape, x in zip(shapes, tree.flatten(nest), strict=True)]
        with tracing(trace), setting(substitutes, SUBSTITUTES):
            returned = model(tree.pack_like(nest, inputs), training=False)
            results = [as_tensor(y) for y in tree.flatten(returned) if isinstance(y, Operators)]
        if not results or len(results) < len([y for y in tree.flatten(returned) if y is not None]):
            raise ExportError(f"its outputs must be tensors, but it returns {returned!r:.100}.")
        variables = {values[0]: storage for storage, values in trace.versions.items()}
        sample = Sample(Subgraph(inputs, [], []), returned, [message for _, message in trace.checks], variables)
        sample.layers = trace.notes[GENERAL]
        sample.graph = _Pruner(sample, supported, inputs).graph([*results, *(worst for worst, _ in trace.checks)])
        _refuse_state(sample, trace)
        return sample

    return with_unrolling_fallback(lambda: _Trace(notes={GENERAL: {}}, current_layer=current_layer), run)


def _refuse_state(sample: Sample, trace: Trace) -> None:
    changing = {trace.versions[storage][0] for storage in trace.assigned()}
    for node in sample.graph.nodes:
        if not changing.isdisjoint(node.inputs):
            raise ExportError(
                f"{sample.origin(node)} keeps state from one call to the next, which an ONNX model cannot. "
                "Pass the state in and out, as with `initial_state` and `return_state`."
            )


class _Pruner:
    """Walks back from the results. Unlike a trace's list of nodes, that also reaches what made its constants."""

    def __init__(self, sample: Sample, supported: Collection[str], inputs: Sequence[Tensor]) -> None:
        self._sample, self._supported, self._inputs = sample, supported, inputs
        self._done: dict[Tensor, Tensor] = {x: x for x in inputs}  # what stands for each tensor in the new graph
        self._replaced: dict[Node, Sequence[Tensor]] = {}
        self._nodes: list[Node] = []

    def graph(self, results: Sequence[Tensor]) -> Subgraph:
        pending = list(reversed(results))
        while pending:  # not recursive, since models can be deeper than Python's stack
            if missing := [x for x in self._needs(pending[-1]) if x not in self._done]:
                pending += reversed(missing)
            else:
                self._finish(pending.pop())
        return Subgraph(self._inputs, self._nodes, [self._done[y] for y in results])

    def _needs(self, y: Tensor) -> Sequence[Tensor]:
        if y in self._done or y.node is None:
            return ()
        equivalent = self._equivalent(y, y.node)
        return y.node.inputs if equivalent is None else [equivalent]

    def _finish(self, y: Tensor) -> None:
        if y in self._done or (node := y.node) is None:
            self._done.setdefault(y, y)
        elif (equivalent := self._equivalent(y, node)) is not None:
            self._done[y] = self._done[equivalent]
        else:
            attrs = node.attrs
            if node.op.is_control_flow:
                with self._blaming(node):
                    attrs = attrs | {"bodies": tuple(map(self._pruned, attrs["bodies"]))}
            self._nodes.append(Node(node.op, tuple(self._done[x] for x in node.inputs), node.outputs, attrs))
            self._done.update({output: output for output in node.outputs})
            if node in self._sample.layers:
                self._sample.layers[self._nodes[-1]] = self._sample.layers[node]

    def _pruned(self, body: Subgraph) -> Subgraph:
        return _Pruner(self._sample, self._supported, body.inputs).graph(body.results)

    @contextmanager
    def _blaming(self, node: Node) -> Iterator[None]:
        try:
            yield
        except ExportError as error:
            if str(error).startswith("it "):
                raise ExportError(self._sample.origin(node) + str(error).removeprefix("it")) from None
            raise

    def _equivalent(self, y: Tensor, node: Node) -> Tensor | None:
        """A tensor with the same values, unless the node can stay."""
        if node not in self._replaced:
            self._replaced[node] = self._replacements(node)
        pairs = zip(node.outputs, self._replaced[node], strict=False)
        return next((equivalent for output, equivalent in pairs if output is y), None)

    def _replacements(self, node: Node) -> Sequence[Tensor]:
        name = node.op.name
        if node.op.kind is Kind.ALIAS:
            return node.inputs
        rule = LOWERINGS.get(name) or (None if name in self._supported else node.op.decomposition)
        trace = ScratchTrace(notes={GENERAL: {}})
        try:
            with tracing(trace):
                results = rule(*node.inputs, **node.attrs) if rule else None
        except NotImplementedError:
            results = None
        if results is None and name not in self._supported:
            meaning = _MEANINGS.get(name, f"uses `{node.attrs.get('call', name)}`")
            raise ExportError(f"{self._sample.origin(node)} {meaning}, which cannot be written in ONNX.")
        if node in self._sample.layers:
            self._sample.layers.update(dict.fromkeys(trace.nodes, self._sample.layers[node]))
        return results or ()
