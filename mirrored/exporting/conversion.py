"""From a model to the bytes of an ONNX file."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx
from onnx import helper

from mirrored import tree
from mirrored.exporting import constants
from mirrored.exporting.builder import Builder, NoFormulaError
from mirrored.exporting.formulas import is_constant
from mirrored.exporting.rules import RULES, control
from mirrored.exporting.sampling import FIX, Sampler
from mirrored.exporting.signature import Inputs, names_in
from mirrored.exporting.tracing import ExportError, Sample, trace_model
from mirrored.graph import dtypes
from mirrored.graph.subgraph import Subgraph
from mirrored.graph.tensor import Node, Tensor
from mirrored.version import __version__

OPSET = 18

_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_LONGEST_SWEEP = 64


def to_onnx(model: Any, inputs: Inputs, opset: int | None, current_layer: Callable[[], str]) -> bytes:
    opset = OPSET if opset is None else opset
    if not isinstance(opset, int) or not OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise ValueError(f"`opset_version` must be from {OPSET} to {onnx.defs.onnx_opset_version()}, not {opset!r}.")
    _check_size(sum(math.prod(w.shape) * dtypes.ITEMSIZE[dtypes.widened(str(w.dtype))] for w in model.weights))
    supported = {*RULES, *control.RULES}
    sampler = Sampler(inputs, partial(trace_model, model, inputs.nest, supported, current_layer))
    converter = _Converter(model, inputs, sampler)
    if (period := max(converter.builder.periods)) > 1:
        sampler.sweep(min(period, _LONGEST_SWEEP))
        converter = _Converter(model, inputs, sampler)
    _check_size(converter.builder.bytes_used())
    opsets = [helper.make_opsetid("", opset)]
    how = {"ir_version": helper.find_min_ir_version_for(opsets), "producer_version": __version__}
    proto = helper.make_model(converter.graph(model.name), opset_imports=opsets, producer_name="mirrored", **how)
    content = proto.SerializeToString()
    onnx.checker.check_model(content)
    return content


def _check_size(nbytes: int) -> None:
    if nbytes > _LARGEST_FILE:
        raise ValueError(
            f"its weights take {nbytes / 2**30:.1f} GiB, and an ONNX file holds under 2. Export it in parts."
        )


class _Converter:
    def __init__(self, model: Any, inputs: Inputs, sampler: Sampler) -> None:
        self._sample: Sample = sampler.samples[0]
        self._variables = {x: storage for sample in sampler.samples for x, storage in sample.variables.items()}
        self._symbols, self._inputs = sampler.symbols, inputs.names
        self._outputs = _output_names(model, self._sample.outputs, inputs.names)
        self.builder = b = Builder(sampler.twins(), [*self._inputs, *self._outputs])
        results = self.convert(b, self._sample.graph, self._inputs)
        results[0] = self._checked(results[0], results[len(self._outputs) :])
        b.nodes += [helper.make_node("Identity", [y], [name]) for y, name in zip(results, self._outputs, strict=False)]

    def graph(self, name: str) -> Any:
        b, traced = self.builder, self._sample.graph
        axes = (zip(b.series(x), row, strict=True) for x, row in zip(traced.inputs, self._symbols, strict=True))
        symbols = {series: symbol for pairs in axes for series, symbol in pairs if isinstance(symbol, str)}
        inputs = [b.value_info(*pair, symbols) for pair in zip(self._inputs, traced.inputs, strict=True)]
        outputs = [b.value_info(*pair, symbols) for pair in zip(self._outputs, traced.results, strict=False)]
        return helper.make_graph(b.nodes, name, inputs, outputs, list(b.initializers(b.nodes)))

    def convert(self, b: Builder, graph: Subgraph, inputs: list[str]) -> list[str]:
        """Add the graph's nodes, on the values of these names. Returns the names of its results."""
        for x, name in zip(graph.inputs, inputs, strict=True):
            b.define(x, name)
        node = None
        try:
            for node in _needed(b, graph):
                for y, name in zip(node.outputs, self._results(b, node), strict=False):
                    b.define(y, name)
            return [self._name(b, y) for y in graph.results]
        except NoFormulaError as error:
            raise ExportError(
                f"{self._sample.origin(self._user(graph, node))} works out {error} from the size of its input, in a "
                f"way that cannot be written in ONNX. Compute it with `ops`, from `ops.arange` and the size. Or: {FIX}"
            ) from None

    def _user(self, graph: Subgraph, node: Node | None) -> Node | None:
        """The first node from this one on whose layer is known, for error messages. Constants have no layer."""
        later = graph.nodes[graph.nodes.index(node) :] if node else ()
        return next((each for each in later if each in self._sample.layers), None)

    def _results(self, b: Builder, node: Node) -> list[str]:
        operands = [self._name(b, x) for x in node.inputs]
        for x, name in reversed(list(zip(node.inputs, operands, strict=True))):
            b.define(x, name)
        if node.op.is_control_flow:
            return control.RULES[node.op.name](b, node, operands, self.convert)
        if _can_fold(b, node, operands):
            values = node.op.run([b.arrays[x] for x in operands], [dtypes.widened(node.output.dtype)], node.attrs)
            return [b.constant(values[0], node.output.dtype)]
        return [RULES[node.op.name](b, node, *operands)]

    def _name(self, b: Builder, x: Tensor) -> str:
        if x not in b.names:
            if x in self._variables:
                if any(self._variables.get(twin) is not self._variables[x] for twin in b.twins[x]):
                    raise NoFormulaError("a choice of weights")
                b.names[x] = b.constant(self._variables[x].get(), x.dtype)
            else:
                value = constants.fixed_value(b, x)
                b.names[x] = constants.varying(b, x) if value is None else b.constant(value, x.dtype)
        return b.names[x]

    def _checked(self, y: str, worst_values: list[str]) -> str:
        """`y`, once the model's checks of its data have passed.

        ONNX has no way to raise, so a failed check reads past the end of a table, in a node named by the message.
        """
        b = self.builder
        pairs = zip(worst_values, self._sample.messages, strict=True)
        if not (checks := [(worst, message) for worst, message in pairs if b.arrays.get(worst) != -math.inf]):
            return y
        shape = b.add("Shape", y)
        for number, (worst, message) in enumerate(checks):
            failed = b.cast(b.add("Greater", worst, b.constant(-math.inf, "float64")), "bool", "int64")
            name = f"Check {number}: {message.replace('{value}', '(a value)')}"
            shape = b.add("Add", shape, b.add("Gather", b.constant([0]), failed, name=name))
        return b.add("Reshape", y, shape, allowzero=1)


def _needed(b: Builder, graph: Subgraph) -> list[Node]:
    """The nodes to export: all but those that only compute constants which are the same at every size."""
    wanted, nodes = set(graph.results), []
    for node in reversed(graph.nodes):
        if any(y in wanted and constants.fixed_value(b, y) is None for y in node.outputs):
            wanted.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def _can_fold(b: Builder, node: Node, operands: list[str]) -> bool:
    """Whether it works on weights and fixed constants alone, and its result is no larger than they are."""
    if node.op.evaluate is None or len(node.outputs) > 1 or not all(name in b.arrays for name in operands):
        return False
    is_fixed = is_constant([repr(twin.attrs) for twin in b.twins[node]])
    return is_fixed and node.output.size <= sum(x.size for x in node.inputs)


def _output_names(model: Any, returned: Any, taken: list[str]) -> list[str]:
    leaves, labels = tree.flatten(returned), getattr(model, "output_names", None) or ()
    names = names_in(returned, list(labels) if len(labels) == len(leaves) else [None] * len(leaves), "output", taken)
    return [name for name, y in zip(names, leaves, strict=True) if y is not None]
