"""Graphs as text, for debugging the compiler and for its error messages."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from mirrored.graph.tensor import Node, Tensor


class Printable(Protocol):
    """A graph, or the body of a loop or a branch."""

    @property
    def inputs(self) -> Sequence[Tensor]: ...
    @property
    def nodes(self) -> Sequence[Node]: ...
    @property
    def results(self) -> Sequence[Tensor]: ...


def format_graph(graph: Printable) -> str:
    """One line for each node, with the bodies of loops and branches indented below it."""
    numbers: dict[Tensor, int] = {}

    def name(x: Tensor) -> str:
        if x.data is not None:
            return str(x.data.item()) if x.size == 1 else f"constant{list(x.shape)}"
        return f"%{numbers.setdefault(x, len(numbers))}"

    return "\n".join(_lines(graph, name))


def _lines(graph: Printable, name: Callable[[Tensor], str]) -> Iterator[str]:
    layouts = getattr(graph, "layouts", {})  # which a partitioned graph has

    def declared(tensors: Sequence[Tensor]) -> str:
        return ", ".join(f"{name(x)}: {x.dtype}{list(x.shape)} {layouts.get(x) or ''}".rstrip() for x in tensors)

    yield f"graph({declared(graph.inputs)}):"
    for node in graph.nodes:
        shown = (f"{key}={_attribute(value, name)}" for key, value in node.attrs.items() if key != "bodies")
        yield f"  {declared(node.outputs)} = {node.op.name}({', '.join([*map(name, node.inputs), *shown])})"
        yield from (f"    {line}" for body in node.attrs.get("bodies", ()) for line in _lines(body, name))
    yield f"  return {', '.join(map(name, graph.results))}".rstrip()


def _attribute(value: Any, name: Callable[[Tensor], str]) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_attribute(key, name)}: {item}" for key, item in value.items()) + "}"
    return name(value) if isinstance(value, Tensor) else getattr(value, "__name__", None) or str(value)
