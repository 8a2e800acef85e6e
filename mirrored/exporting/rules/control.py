"""Loops and branches, as ONNX's Scan, Loop and If. A body reads the operands that never change from outside."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto, helper

from mirrored.exporting.builder import Builder
from mirrored.graph.subgraph import Subgraph
from mirrored.graph.tensor import Node, Tensor

# Adds a subgraph's nodes to a builder, on the values of these names, and returns the names of its results.
Convert = Callable[[Builder, Subgraph, list[str]], list[str]]


def _graph(inner: Builder, inputs: Sequence[Any], results: Sequence[str], like: Sequence[Tensor]) -> Any:
    """Make an ONNX body. Each result passes through an Identity, as it may be an input or an outer value."""
    outputs = [inner.value_info(inner.add("Identity", name), y) for name, y in zip(results, like, strict=True)]
    return helper.make_graph(inner.nodes, inner.new_name(), inputs, outputs)


def _body(b: Builder, body: Subgraph, fixed: list[str], convert: Convert, first: Any = None, last: Any = None) -> Any:
    """Convert a body. It reads `fixed` from the outer graph. `first` and `last` are extra inputs that ONNX requires."""
    inner = b.nested()
    own = {inner.new_name(): x for x in body.inputs[: len(body.inputs) - len(fixed)]}
    inputs = [first, *(inner.value_info(name, x) for name, x in own.items()), last]
    results = convert(inner, body, [*own, *fixed])
    return _graph(inner, [info for info in inputs if info is not None], results, body.results)


def _counter(b: Builder) -> Any:
    return helper.make_tensor_value_info(b.new_name(), TensorProto.INT64, [])


def _scan(b: Builder, node: Node, operands: list[str], convert: Convert) -> list[str]:
    carries, sequences, backwards = (int(node.attrs[name]) for name in ("carries", "sequences", "reverse"))
    changing, fixed = operands[: carries + sequences], operands[carries + sequences :]
    if not sequences:  # ONNX takes the length from a sequence
        length = b.add("Squeeze", b.size(b.attribute(node, "length")))
        changing.append(b.add("Range", b.constant(0), length, b.constant(1)))
    body = _body(b, node.attrs["bodies"][0], fixed, convert, last=None if sequences else _counter(b))
    counts = {"scan_input_directions": sequences or 1, "scan_output_directions": len(node.outputs) - carries}
    directions = {name: [backwards] * count for name, count in counts.items() if count}
    return b.add_many("Scan", changing, len(node.outputs), body=body, num_scan_inputs=sequences or 1, **directions)


def _while(b: Builder, node: Node, operands: list[str], convert: Convert) -> list[str]:
    carries = node.attrs["carries"]
    body = _body(b, node.attrs["bodies"][0], operands[carries:], convert, first=_counter(b))
    return [b.constant(False, "bool"), *b.add_many("Loop", ["", *operands[:carries]], carries - 1, body=body)]


def _switch(b: Builder, node: Node, operands: list[str], convert: Convert, number: int = 0) -> list[str]:
    """Branch `number`, or else the choice among those after it."""
    bodies = node.attrs["bodies"]
    if number == len(bodies) - 1:
        return convert(b, bodies[number], operands)
    inner = b.nested()
    others = _graph(inner, [], _switch(inner, node, operands, convert, number + 1), node.outputs)
    is_taken = b.add("Equal", operands[0], b.constant(number, "int32"))
    own = _body(b, bodies[number], operands, convert)
    return b.add_many("If", [is_taken], len(node.outputs), then_branch=own, else_branch=others)


RULES: dict[str, Callable[..., list[str]]] = {"scan": _scan, "while": _while, "switch": _switch}
