"""Comparing the graphs of one model at two sizes, and pairing up their nodes and tensors."""

from collections.abc import Hashable, Iterator
from itertools import zip_longest
from typing import Any

from mirrored.graph.subgraph import Subgraph
from mirrored.graph.tensor import Node, Tensor

# The attributes that hold sizes. Rules make formulas of these, and all others must be the same at every size.
_SIZES = frozenset({"shape", "ranges", "places", "size", "length", "like", "limit", "bodies"})


def pairs(first: Subgraph, second: Subgraph) -> Iterator[tuple[Any, Any]]:
    """The tensors and nodes that correspond, in order. The last pair has None as its second if the graphs differ."""
    matched: dict[Tensor, Tensor] = dict(zip(first.inputs, second.inputs, strict=False))
    yield from matched.items()
    for a, b in zip_longest(first.nodes, second.nodes):
        if a is None or b is None or _form(a) != _form(b) or not _wired_alike(a.inputs, b.inputs, matched):
            yield a or next(reversed(first.nodes), None), None
            return
        for bodies in zip(a.attrs.get("bodies", ()), b.attrs.get("bodies", ()), strict=True):
            for inner, twin in pairs(*bodies):
                yield (inner, twin) if twin is not None else (a, None)
                if twin is None:
                    return
        matched.update(zip(a.outputs, b.outputs, strict=True))
        yield from [*zip(a.inputs, b.inputs, strict=True), (a, b), *zip(a.outputs, b.outputs, strict=True)]
    if len(first.results) != len(second.results) or not _wired_alike(first.results, second.results, matched):
        yield None, None
        return
    yield from zip(first.results, second.results, strict=True)


def _wired_alike(ours: Any, theirs: Any, matched: dict[Tensor, Tensor]) -> bool:
    """Whether the operands correspond. Constants and variables are paired at their first use."""
    return all(matched.setdefault(x, y) is y and _kind(x) == _kind(y) for x, y in zip(ours, theirs, strict=True))


def _kind(x: Tensor) -> Hashable:
    return x.ndim, x.dtype, x.node is None and x.data is None


def _form(node: Node) -> Hashable:
    attrs = {name: value for name, value in node.attrs.items() if name not in _SIZES}
    if window := attrs.get("window"):
        attrs["window"] = window.size, window.strides, window.dilation, window.padding
    results = tuple(map(_kind, node.outputs))
    return node.op, len(node.inputs), results, len(node.attrs.get("bodies", ())), repr(attrs)
